"""Small questions about a model, a node or a tensor."""

import math

from onnx import ModelProto, NodeProto, TensorProto

from engine_service.graph.walk import all_graphs, subgraphs

STANDARD_DOMAINS = ("", "ai.onnx")
REDUCTIONS = [
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
]
LARGEST_CONSTANT_ELEMENTS = 4096


def is_weight(tensor: TensorProto) -> bool:
    """Returns whether a tensor is too large to be a shape, axes or scales, whose values tools need to see."""
    return math.prod(tensor.dims) > LARGEST_CONSTANT_ELEMENTS


def is_standard(node: NodeProto) -> bool:
    return node.domain in STANDARD_DOMAINS


def opset_of(model: ModelProto) -> int:
    return next((int(opset.version) for opset in model.opset_import if opset.domain in STANDARD_DOMAINS), 1)


def int_attribute(node: NodeProto, name: str, default: int = 0) -> int:
    return next((int(attribute.i) for attribute in node.attribute if attribute.name == name), default)


def tensors_read(node: NodeProto) -> set[str]:
    """Returns a node's inputs, and what its subgraphs take from the graphs around them."""
    names = set(node.input)
    for graph in subgraphs(node):
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        names |= {value.name for value in graph.output}.union(*map(tensors_read, graph.node)) - own
    return names - {""}


def constants_of(model: ModelProto) -> dict[str, TensorProto]:
    return {tensor.name: tensor for graph in all_graphs(model) for tensor in graph.initializer}
