"""Turns faults of single nodes into findings, one for each kind of fault however many nodes share it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from engine_service.errors import Evidence, Finding, Severity
from engine_service.findings.wording import some
from engine_service.graph.preflight.sites import Site

_MOST_EVIDENCE = 50
_BUILDER_DECIDES = " That may not hold for this model on this target, so the builder will decide."


@dataclass(frozen=True)
class Fault:
    site: Site
    code: str
    severity: Severity
    cause: str
    hint: str


def as_findings(faults: Iterable[Fault]) -> Iterator[Finding]:
    groups: dict[tuple[str, Severity, str, str], list[Site]] = defaultdict(list)
    for fault in faults:
        groups[fault.code, fault.severity, fault.cause, fault.hint].append(fault.site)
    for (code, severity, cause, hint), sites in groups.items():
        message = f"{some([site.title for site in sites], 3)}: {cause}."
        evidence = [Evidence(f"{site.title}: {cause}", subject=site.label) for site in sites[:_MOST_EVIDENCE]]
        yield Finding(code, severity, message + ("" if severity == "error" else _BUILDER_DECIDES), hint, evidence)
