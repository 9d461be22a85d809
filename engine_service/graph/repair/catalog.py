"""Tries each repair in turn. One that cannot apply is ruled out before graphsurgeon is even imported."""

from collections.abc import Callable, Iterator
from importlib import import_module

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from engine_service.graph.contracts import Repair
from engine_service.graph.queries import REDUCTIONS

CONSTANT_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(REDUCTIONS, (1,)),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "CumSum", "TopK", "OneHot", "Split", "Trilu"), (1,)),
    **dict.fromkeys(("Resize", "Dropout", "QuantizeLinear", "DequantizeLinear", "InstanceNormalization"), (1, 2)),
    "Upsample": (1,),
    "Pad": (1, 2, 3),
    "Slice": (3, 4),
    "NonMaxSuppression": (2, 3, 4),
}
"""The inputs that some version of the parser needs as constants."""


def _is_fused(node: NodeProto) -> bool:
    return node.domain == "com.microsoft" or node.op_type == "SimplifiedLayerNormalization"


def _has_fused_operators(graph: GraphProto) -> bool:
    return any(map(_is_fused, graph.node))


def _has_sequences(graph: GraphProto) -> bool:
    return any("Sequence" in node.op_type for node in graph.node)


def _has_uint8(graph: GraphProto) -> bool:
    casts = (node for node in graph.node if node.op_type == "Cast")
    return any(value.type.tensor_type.elem_type == TensorProto.UINT8 for value in graph.input) or any(
        attribute.name == "to" and attribute.i == TensorProto.UINT8 for node in casts for attribute in node.attribute
    )


def _has_computed_constants(graph: GraphProto) -> bool:
    computed = {name for node in graph.node if node.op_type != "Constant" for name in node.output if name}
    return any(
        name in computed
        for node in graph.node
        for index, name in enumerate(node.input)
        if index in CONSTANT_INPUTS.get(node.op_type, ())
    )


# Folding comes last, since the others reveal shapes that it can use.
_REPAIRS: list[tuple[Callable[[GraphProto], bool], str]] = [
    (_has_fused_operators, "fused"),
    (_has_sequences, "sequences"),
    (_has_uint8, "uint8"),
    (_has_computed_constants, "constants"),
]


def repair_steps(model: ModelProto) -> Iterator[Repair]:
    """Changes the model's main graph in place, and yields after each repair."""
    for may_apply, module in _REPAIRS:
        if may_apply(model.graph):
            from engine_service.graph.repair.editor import GraphEditor

            editor = GraphEditor(model)
            if repair := import_module(f"{__package__}.{module}").repair(editor):
                editor.close()
                yield repair
