"""Raises a model's opset where its operators would not take the new types."""

from onnx import ModelProto, checker, helper, inliner, shape_inference, version_converter

from engine_service.graph.model_files import copy_of
from engine_service.graph.queries import STANDARD_DOMAINS, opset_of
from engine_service.graph.structure import normalise

PER_CHANNEL_SCALES = 13
BF16_ARITHMETIC = 14
HALF_SCALES = 19
BF16_CONVOLUTION = 22

_CONVERTER_ERRORS = (
    RuntimeError,
    ValueError,
    IndexError,
    version_converter.ConvertError,
    shape_inference.InferenceError,
    checker.ValidationError,
)


def with_functions_inlined(model: ModelProto) -> ModelProto:
    """Returns the model with its functions inlined, so that each call's nodes can get types of their own."""
    if not model.functions:
        return model
    try:
        return inliner.inline_local_functions(model, convert_version=True)
    except _CONVERTER_ERRORS:
        return model  # the calls stay in FP32, and are reported like any operator without a schema


def with_opset(model: ModelProto, wanted: int) -> ModelProto:
    """Returns the model at `wanted`, or at the highest useful opset below it that ONNX's converter reaches."""
    for opset in (BF16_CONVOLUTION, HALF_SCALES, BF16_ARITHMETIC, PER_CHANNEL_SCALES):
        if not opset_of(model) < opset <= wanted or model.functions:
            continue
        try:
            converted = version_converter.convert_version(model, opset)
        except _CONVERTER_ERRORS:
            continue
        raised = copy_of(model)
        # The converter also rewrites the interface with the shapes it infers, so only the body is taken.
        for field in ("node", "initializer"):
            raised.graph.ClearField(field)
            getattr(raised.graph, field).extend(getattr(converted.graph, field))
        for entry in raised.opset_import:
            if entry.domain in STANDARD_DOMAINS:
                entry.version = opset
        raised.ir_version = max(raised.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
        normalise(raised)
        return raised
    return model
