"""Puts symmetric INT8 Q/DQ nodes before convolutions and weighted matrix products, the form that TensorRT fuses."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper

from engine_service.graph.model_files import WeightStore
from engine_service.graph.precision.element_types import FLOAT_NAMES, FP16
from engine_service.graph.queries import int_attribute, is_standard
from engine_service.graph.structure import Names, drop_unused, set_nodes

INT8_MAX = 127
_SMALLEST_SCALE = 2.0**-24  # FP16 holds nothing smaller, and TensorRT refuses a scale of zero


def quantizable_nodes(model: ModelProto) -> list[NodeProto]:
    weights = _weights(model)
    return [
        node
        for node in model.graph.node
        if is_standard(node)
        and node.op_type in ("Conv", "Gemm", "MatMul")
        and node.input[0] not in weights
        and node.input[1] in weights
        and (node.op_type == "Conv" or len(weights[node.input[1]].dims) == 2)
    ]


def quantize(
    model: ModelProto, chosen: Collection[str], limits: Mapping[str, float], scale_type: int, store: WeightStore
) -> None:
    """Puts Q/DQ nodes before the chosen nodes, from their inputs' `limits`, with scales exact in `scale_type`."""
    graph, names, weights = model.graph, Names.of(model), _weights(model)
    eligible = {node.output[0] for node in quantizable_nodes(model) if node.name in chosen}
    nodes: list[NodeProto] = []
    quantized_weights: dict[tuple[str, int], list[str]] = {}

    def constant(values: NDArray[Any], name: str) -> str:
        graph.initializer.append(store.tensor(values, names.new(name)))
        return str(graph.initializer[-1].name)

    def parameters(name: str, scale: NDArray[Any]) -> list[str]:
        return [constant(scale, f"{name}_scale"), constant(np.zeros(scale.shape, np.int8), f"{name}_zero_point")]

    def add(operator: str, inputs: list[str], name: str, **attributes: Any) -> str:
        output = names.new(name)
        nodes.append(helper.make_node(operator, inputs, [output], names.new(f"{name}_{operator}"), **attributes))
        return output

    for node in graph.node:
        if node.output and node.output[0] in eligible:
            activation, weight = node.input[0], weights[node.input[1]]
            dtype = helper.tensor_dtype_to_np_dtype(weight.data_type)
            # Each reader has a pair of its own, so that each can be fused with it.
            scaling = parameters(activation, _scale(np.array(limits[activation]), scale_type).astype(dtype))
            steps = add("QuantizeLinear", [activation, *scaling], f"{node.name}_input_int8")
            node.input[0] = add("DequantizeLinear", [steps, *scaling], f"{node.name}_input")
            axis = 0 if node.op_type == "Conv" or int_attribute(node, "transB") else 1
            if (weight.name, axis) not in quantized_weights:
                values, scale = _per_channel(store.read(weight), axis, scale_type)
                stored = constant(values, f"{weight.name}_int8")
                quantized_weights[weight.name, axis] = [stored, *parameters(weight.name, scale.astype(dtype))]
            node.input[1] = add(
                "DequantizeLinear", quantized_weights[weight.name, axis], f"{node.name}_weight", axis=axis
            )
        nodes.append(node)
    set_nodes(graph, nodes)
    drop_unused(graph)


def _weights(model: ModelProto) -> dict[str, TensorProto]:
    weights = {tensor.name: tensor for tensor in model.graph.initializer if tensor.data_type in FLOAT_NAMES}
    for node in model.graph.node:  # exporters share equal weights through Identity
        if node.op_type == "Identity" and node.input[0] in weights:
            weights[node.output[0]] = weights[node.input[0]]
    return weights


def _scale(limit: NDArray[Any], scale_type: int) -> NDArray[np.float32]:
    dtype = helper.tensor_dtype_to_np_dtype(scale_type)
    largest = np.finfo(np.float16).max if scale_type == FP16 else None
    return np.asarray(np.clip(limit / INT8_MAX, _SMALLEST_SCALE, largest)).astype(dtype).astype(np.float32)


def _per_channel(weight: NDArray[Any], axis: int, scale_type: int) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    values = weight.astype(np.float32, copy=False)
    other_axes = tuple(index for index in range(values.ndim) if index != axis)
    scale = _scale(np.abs(values).max(axis=other_axes, keepdims=True), scale_type)
    steps = values / scale
    return np.rint(steps, out=steps).clip(-INT8_MAX, INT8_MAX, out=steps).astype(np.int8), scale.reshape(-1)
