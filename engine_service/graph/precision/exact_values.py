"""Finds float arithmetic on sizes and indices. FP16 counts exactly only to 2048 and BF16 to 256, so it stays FP32."""

from onnx import ModelProto, TensorProto

from engine_service.graph.queries import constants_of, int_attribute, is_weight, tensors_read
from engine_service.graph.walk import all_graphs, nested_nodes, subgraphs

_EXACT_INPUTS = {"Resize": slice(1, None), "Upsample": slice(1, None), "Range": slice(None), "OneHot": slice(2)}
_INDEX_ARITHMETIC = frozenset(
    {"Add", "Sub", "Mul", "Div", "Neg", "Mod", "Floor", "Ceil", "Round", "Clip", "Min", "Max", "Reciprocal", "Where"}
    | {"Concat", "Gather", "Slice", "Reshape", "Squeeze", "Unsqueeze", "Identity", "CumSum", "ReduceSum"}
)
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")


def exact_nodes(model: ModelProto) -> set[str]:
    return _fed_only_by_shapes_and_constants(model) | _feeding_sizes_and_indices(model)


def _fed_only_by_shapes_and_constants(model: ModelProto) -> set[str]:
    data = {value.name for graph in all_graphs(model) for value in graph.input}
    data.update(name for name, tensor in constants_of(model).items() if is_weight(tensor))
    found = set()
    for node in nested_nodes(model.graph.node):
        if node.op_type in ("Shape", "Size"):
            continue
        if node.op_type in _QUANTIZERS or any(subgraphs(node)) or not data.isdisjoint(tensors_read(node)):
            data.update(node.output)
        else:
            found.add(node.name)
    return found


def _feeding_sizes_and_indices(model: ModelProto) -> set[str]:
    exact: set[str] = set()
    found = set()
    for node in reversed(list(nested_nodes(model.graph.node))):
        if node.op_type in _EXACT_INPUTS:
            exact.update(node.input[_EXACT_INPUTS[node.op_type]])
        elif node.op_type == "Cast" and int_attribute(node, "to") in (TensorProto.INT32, TensorProto.INT64):
            exact.update(node.input)
        elif node.op_type in _INDEX_ARITHMETIC and not exact.isdisjoint(node.output):
            exact.update(node.input)
            found.add(node.name)
    return found
