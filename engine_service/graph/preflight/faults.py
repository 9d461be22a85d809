"""Turns faults of single nodes into findings, one for each kind of fault however many nodes share it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from engine_service.errors import Evidence, Finding, Severity
from engine_service.findings.wording import some
from engine_service.graph.preflight.nodes import Node

_MOST_EVIDENCE = 50
_BUILDER_DECIDES = " That may not hold for this model on this target, so the builder will decide."


@dataclass(frozen=True)
class Fault:
    node: Node
    code: str
    severity: Severity
    cause: str
    hint: str


def as_findings(faults: Iterable[Fault]) -> Iterator[Finding]:
    groups: dict[tuple[str, Severity, str, str], list[Node]] = defaultdict(list)
    for fault in faults:
        groups[fault.code, fault.severity, fault.cause, fault.hint].append(fault.node)
    for (code, severity, cause, hint), nodes in groups.items():
        message = f"{some([node.title for node in nodes], 3)}: {cause}."
        evidence = [Evidence(f"{node.title}: {cause}", subject=node.label) for node in nodes[:_MOST_EVIDENCE]]
        yield Finding(code, severity, message + ("" if severity == "error" else _BUILDER_DECIDES), hint, evidence)
