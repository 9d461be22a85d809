"""Turns a graph with FP16 or BF16 tensors into an FP32 graph that rounds each of them.

ONNX Runtime's CPU provider lacks BF16 kernels and runs chains of FP16 nodes in FP32, which hides overflow.
"""

from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from engine_service.graph.precision.element_types import BF16, FP16, FP32, TensorTypes
from engine_service.graph.structure import Names, set_nodes
from engine_service.graph.walk import subgraphs

HALF_TYPES = (FP16, BF16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def emulate_half_types(model: ModelProto, types: TensorTypes) -> None:
    """Makes the model compute in FP32, inputs and outputs too, rounding those tensors that `types` has as half."""
    _emulate(model.graph, types, Names.of(model))


def _emulate(graph: GraphProto, types: TensorTypes, names: Names) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info):
        tensor_type = (
            value.type.sequence_type.elem_type if value.type.HasField("sequence_type") else value.type
        ).tensor_type
        if tensor_type.elem_type in HALF_TYPES:
            tensor_type.elem_type = FP32
    widenings = {}
    for tensor in graph.initializer:
        if tensor.data_type in HALF_TYPES:
            name, tensor.name = tensor.name, names.new(f"{tensor.name}_stored")
            widenings[name] = helper.make_node("Cast", [tensor.name], [name], to=FP32)
    nodes = []
    for node in graph.node:
        inner_graphs = list(subgraphs(node))
        for inner in inner_graphs:
            _emulate(inner, types, names)
        # Weights are widened just before their first use, so that they are not all in memory at once.
        nodes += [widenings.pop(name) for name in list(widenings if inner_graphs else node.input) if name in widenings]
        _widen_attributes(node)
        nodes.append(node)
        for index, name in enumerate(node.output):
            if types.get(name) in HALF_TYPES:
                node.output[index], rounded = names.new(f"{name}_unrounded"), names.new(f"{name}_rounded")
                nodes.append(helper.make_node("Cast", [node.output[index]], [rounded], to=types[name]))
                nodes.append(helper.make_node("Cast", [rounded], [name], to=FP32))
    set_nodes(graph, [*nodes, *widenings.values()])


def _widen_attributes(node: NodeProto) -> None:
    for attribute in node.attribute:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in HALF_TYPES:
            attribute.i = FP32
        elif node.op_type == "ConstantOfShape" and attribute.t.data_type in HALF_TYPES:
            attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype("float32")))
