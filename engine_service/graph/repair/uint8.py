"""TensorRT takes UINT8 only at the model's edge, next to a Cast. Inside, the same values are carried as FP32."""

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from engine_service.findings.wording import some
from engine_service.graph.contracts import Repair
from engine_service.graph.repair.constants import Evaluator
from engine_service.graph.repair.editor import GraphEditor, Node, Tensor, node_name

# Their result is UINT8 again, and is the same number when computed in FP32.
_EXACT = {
    *("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Concat", "Expand", "Tile", "Pad"),
    *("Gather", "GatherElements", "GatherND", "Identity", "Where", "Min", "Max", "Clip", "ReduceMin", "ReduceMax"),
    *("MaxPool", "Resize", "DepthToSpace", "SpaceToDepth"),
}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}
# Their result is of another type.
_READERS = {"Cast", "Shape", "Size", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "ArgMax", "ArgMin"}
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)


def _makes_uint8(node: Node) -> bool:
    return bool(node.op == "Cast" and node.attrs.get("to") == TensorProto.UINT8)


def _can_widen(node: Node) -> bool:
    if node.op == "Resize":
        return bool(node.attrs.get("mode", "nearest") == "nearest")
    return node.op in _EXACT | _ARITHMETIC | _READERS and not (node.op == "MaxPool" and len(node.outputs) > 1)


def repair(editor: GraphEditor) -> Repair | None:
    graph = editor.graph
    inputs = [tensor for tensor in graph.inputs if editor.dtype(tensor) == np.uint8]
    narrow = {tensor.name for tensor in inputs}
    affected = []
    for node in graph.nodes:
        reads_narrow = any(tensor.name in narrow for tensor in node.inputs)
        if reads_narrow and not _can_widen(node):
            return None
        if reads_narrow or _makes_uint8(node):
            affected.append(node)
            if _makes_uint8(node) or node.op not in _READERS:
                narrow |= {tensor.name for tensor in node.outputs}
    culprits = [node_name(node) for node in affected if not _is_at_edge(editor, node)]
    if not culprits:
        return None
    _widen(editor, affected, narrow)
    message = (
        f"Moved the UINT8 casts to the model's edges; the same values now pass as FP32 through {some(culprits, 8)}."
    )
    return Repair(code="uint8-widened", message=message, nodes=culprits)


def _is_at_edge(editor: GraphEditor, node: Node) -> bool:
    if _makes_uint8(node):
        return not node.outputs[0].outputs and editor.dtype(node.inputs[0]) in (np.float32, np.float16)
    return node.op == "Cast" and not node.inputs[0].inputs and node.attrs.get("to") in _FLOATS


def _widen(editor: GraphEditor, affected: list[Node], narrow: set[str]) -> None:
    evaluator = Evaluator(editor)
    wide: dict[str, Tensor] = {}

    def widened(tensor: Tensor) -> Tensor:
        if tensor.name not in wide and (tensor.name in narrow or editor.dtype(tensor) == np.uint8):
            value = evaluator.value(tensor)
            is_constant = value is not None
            wide[tensor.name] = (
                editor.constant(value, np.float32) if is_constant else editor.add("Cast", tensor, to=TensorProto.FLOAT)
            )
        return wide.get(tensor.name, tensor)

    for node in affected:
        editor.working_on(node.name or node.op)
        outputs = list(node.outputs)
        if _makes_uint8(node):
            wide[outputs[0].name] = _as_byte(editor, widened(node.inputs[0]))
            node.outputs.clear()
        else:
            node.inputs = [widened(tensor) for tensor in node.inputs]
            if node.op in _READERS:
                continue
            node.outputs = [gs.Variable(f"{tensor.name}/as_fp32") for tensor in outputs]
            for old, new in zip(outputs, node.outputs, strict=True):
                wide[old.name] = _as_byte(editor, new) if node.op in _ARITHMETIC else new
        for old in outputs:  # clean-up drops this again, unless the model's outputs or a subgraph need it
            editor.graph.nodes.append(gs.Node("Cast", "", {"to": TensorProto.UINT8}, [wide[old.name]], [old]))


def _as_byte(editor: GraphEditor, tensor: Tensor) -> Tensor:
    """Drops the fraction and wraps around at 256, as UINT8 does."""
    whole = editor.add("Cast", tensor, to=TensorProto.INT32)
    modulus = editor.constant(256, np.int32)
    remainder = editor.add("Sub", whole, editor.add("Mul", editor.add("Div", whole, modulus), modulus))
    signed, span = editor.add("Cast", remainder, to=TensorProto.FLOAT), editor.constant(256, np.float32)
    return editor.add("Sub", signed, editor.add("Mul", editor.add("Floor", editor.add("Div", signed, span)), span))
