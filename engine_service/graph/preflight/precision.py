"""Checks the precision that is asked for against the model and the target's hardware."""

from collections.abc import Iterator

from onnx import ModelProto

from engine_service.errors import Evidence, Finding, Severity
from engine_service.findings.wording import some
from engine_service.graph.describe import type_name
from engine_service.graph.model_files import copy_of
from engine_service.graph.preflight.sites import Site
from engine_service.graph.preflight.subject import Subject
from engine_service.graph.structure import name_nodes
from engine_service.graph.walk import all_nodes
from engine_service.options.layer_patterns import matches
from engine_service.options.suggestions import did_you_mean

_DEFAULT_RTX_CAPABILITIES = (80, 86, 89, 120, 121)
_LEAST_CAPABILITY = {"bf16": 80, "fp8": 89, "fp4": 100}
_PRECISION_OF_TYPE = {"BFLOAT16": "bf16", "FLOAT8E4M3FN": "fp8", "FLOAT4E2M1": "fp4", "INT4": "int4", "UINT4": "int4"}
_PRECISION_IN_OPERATOR_NAME = {"FP8": "fp8", "FP4": "fp4", "INT4": "int4", "MatMulNBits": "int4", "QMoE": "int4"}


def check_precision(subject: Subject) -> Iterator[Finding]:
    in_model = _precisions_in_model(subject)
    yield from _quantization_sources(subject, in_model)
    yield from _hardware(subject, in_model)
    yield from _turing_matrix_products(subject)


def _precisions_in_model(subject: Subject) -> dict[str, Site]:
    """With the first node that uses each."""
    found: dict[str, Site] = {}
    for site in subject.sites:
        if site.operator in ("Shape", "Size"):
            continue
        types = [info.type for name in (*site.node.input, *site.node.output) if (info := site.scope.info(name))]
        if "uantize" in site.operator and isinstance(output_type := site.attribute("output_dtype"), int):
            types.append(type_name(output_type))
        precisions = [_PRECISION_OF_TYPE[name] for name in types if name in _PRECISION_OF_TYPE]
        precisions += [name for word, name in _PRECISION_IN_OPERATOR_NAME.items() if word in site.operator]
        for precision in precisions:
            if precision not in found or (site.is_built and not found[precision].is_built):
                found[precision] = site
    return found


def _quantization_sources(subject: Subject, in_model: dict[str, Site]) -> Iterator[Finding]:
    options = subject.options
    has_scales = options.samples or options.calibration_cache or options.timing_only
    is_quantized = any(site.operator.endswith(("QuantizeLinear", "DequantizeLinear")) for site in subject.sites)
    if "int8" in options.precision and not has_scales and not is_quantized:
        yield _about_precision(
            "int8-needs-calibration",
            "error",
            "INT8 needs scales, but there are no samples, no calibration cache and no QuantizeLinear or "
            "DequantizeLinear nodes.",
            "Give real inputs with --samples (.npz or .npy), or quantize the model first. To measure speed alone, ask "
            "for a timing-only engine (--timing-only), whose outputs are meaningless.",
        )
    for precision in ("fp8", "int4", "fp4"):
        if precision in options.precision and precision not in in_model:
            name = precision.upper()
            yield _about_precision(
                "model-not-quantized",
                "error",
                f"{name} is asked for, but the model has no {name} tensors, so the engine would not use it.",
                f"Quantize the model to {name} first, as NVIDIA's Model Optimizer can, or drop --{precision}.",
            )


def _capabilities(subject: Subject) -> list[int]:
    if subject.is_rtx:
        return subject.options.compute_capabilities or list(_DEFAULT_RTX_CAPABILITIES)
    return [subject.target.compute_capability] if subject.target.compute_capability else []


def _hardware(subject: Subject, in_model: dict[str, Site]) -> Iterator[Finding]:
    capabilities = _capabilities(subject)
    for precision, least in _LEAST_CAPABILITY.items():
        lacking = [capability for capability in capabilities if capability < least]
        site = in_model.get(precision)
        is_asked = precision in (*subject.options.precision, *subject.options.layer_precisions.values())
        if not lacking or not (site or is_asked):
            continue
        name = precision.upper()
        use = f"{site.title} uses {name}" if site else f"{name} is asked for"
        gpus = ", ".join(f"SM{capability}" for capability in lacking)
        message = f"{use}, which needs compute capability {least / 10} or later; the engine is for {gpus}."
        hint = f"Build for a newer GPU, or use FP16 or INT8 in place of {name}."
        is_certain = is_asked and (precision == "bf16" or (precision == "fp8" and not subject.is_rtx))
        if subject.is_rtx:
            able = ",".join(str(capability) for capability in _DEFAULT_RTX_CAPABILITIES if capability >= least)
            hint = f"Build with --computeCapabilities={able}, or use FP16 or INT8 in place of {name}."
            if not subject.options.compute_capabilities:
                message = f"{use}, so the engine will build but not run on {gpus}, which are among its default targets."
            elif site and site.is_built and subject.is_measured:
                is_certain = True
        yield _about_precision("hardware-lacks-precision", "error" if is_certain else "warning", message, hint)


def _turing_matrix_products(subject: Subject) -> Iterator[Finding]:
    options = subject.options
    if not subject.is_rtx or 75 not in options.compute_capabilities or options.reduced_precisions:
        return
    sites = [site for site in subject.sites_of("MatMul", "Gemm") if site.is_built and site.input_type(0) == "FLOAT"]
    if sites:
        yield _about_precision(
            "hardware-lacks-precision",
            subject.severity(any(site.is_fed_at_run_time(0) for site in sites) and not options.layer_precisions),
            f"{some([site.title for site in sites], 3)}: TensorRT-RTX has no FP32 matrix product for SM75.",
            "Add --fp16, or leave 75 out of --computeCapabilities.",
        )


def check_layer_names(subject: Subject, models: list[ModelProto]) -> Iterator[Finding]:
    """With builder flags the names are those of layers, which only the parser knows."""
    if not subject.options.layer_precisions or not subject.target.is_strongly_typed(subject.options):
        return
    names: set[str] = set()
    for model in map(copy_of, models):
        name_nodes(model)  # as the rewrite does, whose findings then show these names
        names |= {str(node.name) for node in all_nodes(model)}
    for pattern in subject.options.layer_precisions:
        if not any(matches(pattern, name) for name in names):
            message = f"A precision is given for {pattern}, which matches no node.{did_you_mean(pattern, names)}"
            hint = "Use the names of the model's ONNX nodes; * matches any text and is the only wildcard."
            yield Finding("unknown-layer", "error", message, hint, [Evidence(message, subject=pattern)])


def _about_precision(code: str, severity: Severity, message: str, hint: str) -> Finding:
    return Finding(code, severity, message, hint, [Evidence(message, subject="precision")])
