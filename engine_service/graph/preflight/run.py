"""Runs every check on a model's outline."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from engine_service.errors import Evidence, Finding, ServiceError, most_severe_first
from engine_service.findings.wording import some
from engine_service.graph.accuracy.samples import check_samples
from engine_service.graph.contracts import Preflight, PreflightRequest, Repair
from engine_service.graph.describe import load_model
from engine_service.graph.model_files import copy_of
from engine_service.graph.preflight.context import Context
from engine_service.graph.preflight.data_types import check_casts, check_tensor_types, check_uint8_inputs
from engine_service.graph.preflight.dla import check_dla_nodes, check_dla_shapes
from engine_service.graph.preflight.external_data import check_external_data
from engine_service.graph.preflight.limits import check_constant_inputs, check_limits
from engine_service.graph.preflight.nodes import Fault, as_findings
from engine_service.graph.preflight.operators import check_operators, check_version
from engine_service.graph.preflight.precision import check_layer_names, check_precision, check_quantization
from engine_service.graph.preflight.profiles import normalise_profiles
from engine_service.graph.preflight.ranges import RangeCheck, axis_names
from engine_service.graph.preflight.shape_tensors import check_data_dependent_shapes, find_shape_tensors
from engine_service.graph.preflight.well_formed import check_malformed_nodes, check_wiring
from engine_service.graph.repair.catalog import repair_steps
from engine_service.graph.repair.edits import apply_edits

NODE_CHECKS: dict[str, Callable[[Context], Iterable[Fault]]] = {
    "malformed nodes": check_malformed_nodes,
    "operators": check_operators,
    "operator limits": check_limits,
    "constant inputs": check_constant_inputs,
    "data-dependent shapes": check_data_dependent_shapes,
    "casts": check_casts,
    "UINT8 inputs": check_uint8_inputs,
    "quantization": check_quantization,
    "DLA": check_dla_nodes,
}
MODEL_CHECKS: dict[str, Callable[[Context], Iterable[Finding]]] = {
    "wiring": check_wiring,
    "DLA shapes": check_dla_shapes,
    "tensor types": check_tensor_types,
    "the builder's version": check_version,
    "precision": check_precision,
}


def preflight(request: PreflightRequest) -> Preflight:
    options, target = request.options, request.target
    original = Context(load_model(request.outline_path), options, target)
    findings = _guarded("external data", lambda: check_external_data(original.model, request.file_sizes_bytes))

    edited = copy_of(original.model)
    if edit_findings := _guarded("cuts and fixed shapes", lambda: apply_edits(edited, options)):
        # The other checks would complain of the very nodes and inputs that the edits were meant to change.
        findings += edit_findings + _guarded("precision", lambda: check_precision(original))
        return Preflight(findings=findings, options=normalise_profiles(options, original.inputs, original.inputs, ()))

    repaired = copy_of(edited)
    repairs: list[Repair] = []
    if failure := _guarded("repairs", lambda: repairs.extend(repair_steps(repaired))):
        findings += [replace(finding, severity="warning") for finding in failure]
        repaired, repairs = edited, []
    context = Context(repaired if options.repair else edited, options, target)
    node_findings = _node_findings(context)
    if repairs and not options.repair:
        _mention_repair(node_findings, Context(repaired, options, target))
    findings += node_findings + ([_repair_notice(repairs, options.repair)] if repairs else [])

    findings += _guarded("shape ranges", lambda: _normalise_and_check_ranges(context, original))
    for name, check in MODEL_CHECKS.items():
        findings += _guarded(name, partial(check, context))
    findings += _guarded("layer names", lambda: check_layer_names(context, [original.model, context.model]))
    if request.samples_path:
        findings += _guarded(
            "samples", partial(check_samples, request.samples_path, list(context.inputs.values()), context.options)
        )
    findings = most_severe_first(findings)
    return Preflight(findings=findings, options=context.options, repairable=bool(repairs) and options.repair)


def _guarded(name: str, check: Callable[[], Iterable[object] | None]) -> list[Finding]:
    """Runs a check. Its refusal becomes a blocker, and a fault of ours stops neither the checks nor the build."""
    findings: list[Finding] = []
    try:
        findings.extend(each for each in check() or () if isinstance(each, Finding))
    except ServiceError as error:
        problem = error.problem
        findings.append(Finding(problem.code, "error", problem.message, problem.hint, problem.evidence))
    except Exception as error:  # noqa: BLE001
        message = f"The check of {name} could not finish on this model ({type(error).__name__}: {str(error)[:200]})."
        findings.append(Finding("check-skipped", "warning", message, "The builder will decide."))
    return findings


def _node_findings(context: Context) -> list[Finding]:
    def run(check: Callable[[Context], Iterable[Fault]]) -> Iterator[Finding]:
        return as_findings(check(context))

    return [finding for name, check in NODE_CHECKS.items() for finding in _guarded(name, partial(run, check))]


def _normalise_and_check_ranges(context: Context, original: Context) -> Iterator[Finding]:
    """Leaves the normalised options in `context`."""
    asked, inputs = context.options, context.inputs
    removed = {name: info for name, info in original.inputs.items() if name not in inputs}
    # The builder needs `dims` expanded even if the search for shape tensors fails.
    context.options = normalise_profiles(asked, inputs, inputs, removed)
    shape_tensors = find_shape_tensors(context)
    context.options = normalise_profiles(asked, inputs, shape_tensors, removed)
    yield from RangeCheck(context, shape_tensors, asked.dims, axis_names(removed)).findings()


def _repair_notice(repairs: list[Repair], is_allowed: bool) -> Finding:
    nodes = some(list(dict.fromkeys(node for repair in repairs for node in repair.nodes)))
    evidence = [Evidence(repair.message, subject=next(iter(repair.nodes), None)) for repair in repairs]
    if not is_allowed:
        message = f"The builder may reject {nodes}, and repair is turned off."
        return Finding("repair-off", "info", message, "If it does, drop --no-repair.", evidence)
    message = f"If the builder rejects the model as it is, it will be repaired at {nodes}."
    hint = "Any repair is compared with the original and recorded on the build. --no-repair forbids it."
    return Finding("repairable", "info", message, hint, evidence)


def _mention_repair(findings: list[Finding], repaired: Context) -> None:
    remaining = {(finding.code, finding.hint) for finding in _node_findings(repaired)}
    for finding in findings:
        if (finding.code, finding.hint) not in remaining:
            finding.hint = f"A repair would mend this, so drop --no-repair. Otherwise: {finding.hint}"
