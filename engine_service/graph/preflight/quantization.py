"""Checks QuantizeLinear and DequantizeLinear nodes: TensorRT takes only symmetric, static quantization."""

from collections.abc import Iterator

import numpy as np

from engine_service.graph.preflight.faults import Fault
from engine_service.graph.preflight.sites import Site
from engine_service.graph.preflight.subject import Subject

_SYMMETRIC = (
    "Quantize to symmetric INT8 with float biases (for ONNX Runtime: QInt8 types, ActivationSymmetric, "
    "WeightSymmetric and QuantizeBias=False), or submit the float model with --int8 and --samples."
)


def check_quantization(subject: Subject) -> Iterator[Fault]:
    if subject.options.dla_asymmetric_quantization:
        return
    for site in subject.sites:
        if site.operator in ("QuantizeLinear", "DequantizeLinear") and site.operator not in subject.overridden:
            for cause, is_certain in _causes(site):
                yield Fault(site, "unsupported-quantization", subject.severity(is_certain), cause, _SYMMETRIC)


def _causes(site: Site) -> Iterator[tuple[str, bool]]:
    scale, zero_point = site.constant(1), site.constant(2)
    if zero_point is not None and zero_point.astype(np.float32).any():
        # An unsigned 4-bit zero point of 8 is symmetric all the same.
        yield "its zero point is not 0", site.is_imported and site.input_type(2) in ("INT8", "UINT8")
    elif site.is_fed_at_run_time(2):
        yield "its zero point is not a constant", site.is_built and site.input_type(2) in ("INT8", "UINT8")
    # 4-bit weights may have any scale.
    is_int8 = site.input_type(2) == "INT8" or site.input_type(0) == "INT8"
    if is_int8 and scale is not None and site.input_type(1) == "FLOAT" and (scale <= 0).any():
        yield "it has a scale that is not positive", site.is_imported
    if site.operator == "DequantizeLinear":
        producer = site.scope.owner(site.input(0)).producers.get(site.input(0))
        is_stored = producer is None or producer.op_type == "Constant"
        if site.input_type(0) == "INT32":
            yield "it dequantizes INT32, as a quantized bias does", site.is_built
        elif site.input_type(0) == "UINT8" and is_stored:
            yield "it dequantizes UINT8", site.is_imported
