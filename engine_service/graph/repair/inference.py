"""Types and shapes of a model's tensors, as far as they can be known."""

import contextlib

import onnx
from onnx import GraphProto, ModelProto, ValueInfoProto, helper

from engine_service.graph.queries import is_weight


def inferred_values(model: ModelProto) -> dict[str, ValueInfoProto]:
    """Infers each tensor's type and shape. Stated ones are ignored: they go stale when an axis is made dynamic."""
    source, graph = model.graph, GraphProto(name="shapes")
    graph.node.extend(source.node)
    graph.input.extend(source.input)
    declared = {value.name for value in source.input}
    for tensor in source.initializer:  # without the weights, which would be copied twice and may pass 2 GB
        if not is_weight(tensor) and tensor.data_location != onnx.TensorProto.EXTERNAL:
            graph.initializer.append(tensor)
        elif tensor.name not in declared:
            graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    for value in (*source.value_info, *source.output):
        if value.type.tensor_type.elem_type:
            graph.value_info.append(helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, None))
    light = ModelProto(
        ir_version=max(model.ir_version, 4), opset_import=model.opset_import, functions=model.functions, graph=graph
    )
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        light = onnx.shape_inference.infer_shapes(light, data_prop=True)
    return {value.name: value for value in (*light.graph.value_info, *light.graph.input)}
