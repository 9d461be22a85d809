"""Runs every check on a model's outline."""

from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from functools import partial

from onnx import ModelProto

from engine_service.errors import Evidence, Finding, ServiceError
from engine_service.findings.wording import some
from engine_service.graph.contracts import Preflight, PreflightRequest, Repair
from engine_service.graph.describe import load_model
from engine_service.graph.preflight.crashes import check_malformed_nodes
from engine_service.graph.preflight.external_data import check_external_data
from engine_service.graph.preflight.faults import Fault, as_findings
from engine_service.graph.preflight.operators import check_operators
from engine_service.graph.preflight.precision import check_layer_names, check_precision
from engine_service.graph.preflight.profiles import normalise_profiles
from engine_service.graph.preflight.ranges import RangeCheck, axis_names
from engine_service.graph.preflight.shape_tensors import ShapeUse, find_shape_tensors
from engine_service.graph.preflight.subject import Subject
from engine_service.graph.repair.catalog import repair_steps
from engine_service.graph.repair.edits import apply_edits

NODE_CHECKS: dict[str, Callable[[Subject], Iterable[Fault]]] = {
    "malformed nodes": check_malformed_nodes,
    "operators": check_operators,
}
MODEL_CHECKS: dict[str, Callable[[Subject], Iterable[Finding]]] = {
    "precision": check_precision,
}
_SEVERITY_ORDER = ("error", "warning", "info")


def preflight(request: PreflightRequest) -> Preflight:
    options, target = request.options, request.target
    original = load_model(request.outline_path)
    findings = _guarded("external data", lambda: check_external_data(original, request.file_sizes_bytes))

    edited = deepcopy(original)
    edit_findings = _guarded("cuts and fixed shapes", lambda: _edit(edited, request))
    findings += edit_findings
    if edit_findings:
        # Without the edits, the other checks would judge a different model from the one that was asked for.
        return Preflight(findings=findings, options=options)

    repaired = deepcopy(edited)
    repairs: list[Repair] = []
    if failure := _guarded("repairs", lambda: _repair(repaired, repairs)):
        findings += [_skipped("repairs", finding.message) for finding in failure]
        repaired, repairs = edited, []
    subject = Subject(repaired if options.repair else edited, options, target)
    findings += _node_findings(subject)
    if repairs and options.repair:
        findings.append(_repair_notice(repairs))
    elif repairs:
        _mention_repair(findings, Subject(repaired, options, target))

    findings += _guarded("shape ranges", lambda: _normalise_and_check_ranges(subject, original))
    for name, check in MODEL_CHECKS.items():
        findings += _guarded(name, partial(check, subject))
    findings += _guarded("layer names", lambda: check_layer_names(subject, [original, subject.model]))
    findings.sort(key=lambda finding: _SEVERITY_ORDER.index(finding.severity))
    return Preflight(findings=findings, options=subject.options, repairable=bool(repairs) and options.repair)


def _guarded(name: str, check: Callable[[], Iterable[Finding]]) -> list[Finding]:
    """A refusal becomes a blocker. Any other exception is our fault, and must stop neither checks nor build."""
    findings: list[Finding] = []
    try:
        findings.extend(check())
    except ServiceError as error:
        problem = error.problem
        findings.append(Finding(problem.code, "error", problem.message, problem.hint, problem.evidence))
    except Exception as error:  # noqa: BLE001
        findings.append(_skipped(name, f"{type(error).__name__}: {error}"))
    return findings


def _skipped(name: str, reason: str) -> Finding:
    message = f"The check of {name} could not finish on this model ({reason[:200]})."
    return Finding("check-skipped", "warning", message, "The builder will decide.")


def _edit(model: ModelProto, request: PreflightRequest) -> list[Finding]:
    apply_edits(model, request.options)
    return []


def _repair(model: ModelProto, repairs: list[Repair]) -> list[Finding]:
    repairs.extend(repair_steps(model))
    return []


def _node_findings(subject: Subject) -> list[Finding]:
    def run(check: Callable[[Subject], Iterable[Fault]]) -> Iterator[Finding]:
        return as_findings(check(subject))

    return [finding for name, check in NODE_CHECKS.items() for finding in _guarded(name, partial(run, check))]


def _normalise_and_check_ranges(subject: Subject, original: ModelProto) -> Iterator[Finding]:
    """Leaves the normalised options in `subject`."""
    shape_tensors: dict[str, ShapeUse] = find_shape_tensors(subject)
    before = Subject(original, subject.options, subject.target).inputs
    dims = subject.options.dims
    subject.options = normalise_profiles(subject.options, subject.inputs, shape_tensors, removed=before)
    yield from RangeCheck(subject, shape_tensors, dims, removed_axes=axis_names(before)).findings()


def _repair_notice(repairs: list[Repair]) -> Finding:
    nodes = list(dict.fromkeys(node for repair in repairs for node in repair.nodes))
    return Finding(
        "repairable",
        "info",
        f"If the builder rejects the model as it is, it will be repaired at {some(nodes)}.",
        "Any repair is compared with the original and recorded on the build. --no-repair forbids it.",
        [Evidence(repair.message, subject=next(iter(repair.nodes), None)) for repair in repairs],
    )


def _mention_repair(findings: list[Finding], repaired: Subject) -> None:
    remaining = {(finding.code, item.subject) for finding in _node_findings(repaired) for item in finding.evidence}
    for finding in findings:
        is_about_nodes = finding.evidence and not finding.code.startswith("external-data")
        if is_about_nodes and any((finding.code, item.subject) not in remaining for item in finding.evidence):
            finding.hint = f"A repair would mend this, so drop --no-repair. Otherwise: {finding.hint}"
