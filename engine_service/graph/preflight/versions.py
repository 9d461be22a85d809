"""Checks a model against what older releases of full TensorRT lack."""

from collections.abc import Iterator

from engine_service.errors import Evidence, Finding, Severity
from engine_service.findings.wording import some
from engine_service.graph.preflight.context import Context
from engine_service.graph.queries import STANDARD_DOMAINS

# (First release, newest opset). 24 is reported for 10.13 onward; releases before that may stop short of it.
_NEWEST_OPSET = (((8, 5), 17), ((10, 0), 20), ((10, 1), 24))
_SINCE_TENSORRT_10 = ("BFLOAT16", "INT4", "FLOAT4E2M1")


def check_version(context: Context) -> Iterator[Finding]:
    if context.is_rtx:
        return
    version, title = context.target.version_numbers, context.target.title
    newest = max((opset for first, opset in _NEWEST_OPSET if version >= first), default=None)
    used = max((entry.version for entry in context.model.opset_import if entry.domain in STANDARD_DOMAINS), default=0)
    if newest and used > newest:
        yield Finding(
            "newer-opset",
            "warning",
            f"The model uses opset {used}, and {title} is not known to support any above {newest}.",
            f"If the builder rejects an operator, export the model with opset {newest}.",
        )
    if version >= (10,):
        return
    for node in context.nodes:
        types = {info.type for name in (*node.proto.input, *node.proto.output) if (info := node.scope.info(name))}
        if lacked := sorted(types.intersection(_SINCE_TENSORRT_10)):
            message = f"{node.title} uses {lacked[0]}, which {title} lacks."
            hint = "Build with TensorRT 10 or later, or submit the model in FP32, FP16 or INT8."
            severity: Severity = "error" if node.is_built else "warning"
            yield Finding("unsupported-type", severity, message, hint, [Evidence(message, subject=node.label)])
            break
    if narrowed := [name for name, info in context.inputs.items() if info.type == "INT64"]:
        yield Finding(
            "int64-as-int32",
            "warning",
            f"{title} has no INT64 type and uses INT32 for input {some(narrowed)}.",
            "Feed the engine 32-bit integers there.",
            [Evidence(f"input {name}", subject=name) for name in narrowed],
        )
