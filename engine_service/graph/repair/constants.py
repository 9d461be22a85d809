"""Computes the tensors that the parser needs as constants.

graphsurgeon's own `fold_constants` is not used: it ignores the `start` of a Shape node.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from engine_service.findings.wording import some
from engine_service.graph.contracts import Repair
from engine_service.graph.queries import LARGEST_CONSTANT_ELEMENTS, STANDARD_DOMAINS
from engine_service.graph.repair.catalog import CONSTANT_INPUTS
from engine_service.graph.repair.editor import GraphEditor, Node, Tensor, node_name, optional_input

# These only move the elements of their first input, so which elements are known can be moved the same way.
_MOVERS = {"Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Identity", "Flatten"}
_NEVER_FOLDED = (
    "Random",
    "Multinomial",
    "Bernoulli",
    "Dropout",
    "QuantizeLinear",
    "DequantizeLinear",
    "If",
    "Loop",
    "Scan",
)


@dataclass
class _Partial:
    values: np.ndarray[Any, Any]
    known: np.ndarray[Any, Any]
    """A shape with dynamic axes is known only in part."""

    @classmethod
    def whole(cls, values: Any) -> "_Partial":
        return cls(np.asarray(values), np.ones(np.shape(values), bool))


class Evaluator:
    def __init__(self, editor: GraphEditor) -> None:
        self._surgery = editor
        self._computed: dict[str, _Partial] = {}
        for node in editor.graph.nodes:  # in order, so that no recursion is needed
            results = self._evaluate(node) if node.domain in (None, *STANDARD_DOMAINS) else []
            for output, result in zip(node.outputs, results, strict=False):
                if result.values.size <= LARGEST_CONSTANT_ELEMENTS:
                    self._computed[output.name] = result

    def value(self, tensor: Tensor) -> np.ndarray[Any, Any] | None:
        partial = self._partial(tensor)
        return partial.values if partial is not None and partial.known.all() else None

    def _partial(self, tensor: Tensor) -> _Partial | None:
        if not isinstance(tensor, gs.Constant):
            return self._computed.get(tensor.name)
        if tensor.data_location == TensorProto.EXTERNAL or math.prod(tensor.shape) > LARGEST_CONSTANT_ELEMENTS:
            return None
        return _Partial.whole(tensor.copy().values)

    def _evaluate(self, node: Node) -> list[_Partial]:
        if node.op in ("Shape", "Size") and node.inputs:
            return self._measure(node)
        if node.op == "Constant" and isinstance(node.attrs.get("value"), gs.Constant):
            return [partial] if (partial := self._partial(node.attrs["value"])) else []
        given = [self._partial(tensor) for tensor in node.inputs if tensor.name]
        inputs = [partial for partial in given if partial is not None]
        if len(inputs) < len(given) or node.op.startswith(_NEVER_FOLDED):
            return []
        values = [partial.values for partial in inputs]
        is_whole = [bool(partial.known.all()) for partial in inputs]
        if all(is_whole):
            is_huge = (
                node.op in ("ConstantOfShape", "Expand", "Tile")
                and np.prod(values[-1], dtype=float) > LARGEST_CONSTANT_ELEMENTS
            )
            return [] if is_huge else [_Partial.whole(result) for result in self._run(node, values)]
        if node.op == "Concat":
            masks = self._run(node, [partial.known for partial in inputs])
        elif node.op in _MOVERS and all(is_whole[1:]):
            masks = self._run(node, [inputs[0].known, *values[1:]])
        else:
            masks = [inputs[0].known] if node.op == "Cast" else []
        return [_Partial(*pair) for pair in zip(self._run(node, values), masks, strict=False)] if masks else []

    def _measure(self, node: Node) -> list[_Partial]:
        partial = self._partial(node.inputs[0])
        shape = list(partial.values.shape) if partial else self._surgery.shape(node.inputs[0])
        if shape is None:
            return []
        sizes, known = (
            np.array([size or 0 for size in shape], np.int64),
            np.array([size is not None for size in shape], bool),
        )
        if node.op == "Size":
            return [_Partial(np.asarray(sizes.prod()), np.asarray(known.all()))]
        wanted = slice(node.attrs.get("start", 0), node.attrs.get("end"))
        return [_Partial(sizes[wanted], known[wanted])]

    def _run(self, node: Node, values: list[np.ndarray[Any, Any]]) -> list[np.ndarray[Any, Any]]:
        inputs = [gs.Variable(f"in{index}" if tensor.name else "") for index, tensor in enumerate(node.inputs)]
        outputs = [gs.Variable(f"out{index}") for index in range(len(node.outputs))]
        named = [variable for variable in inputs if variable.name]
        alone = gs.Graph([gs.Node(node.op, "", node.attrs, inputs, outputs)], named, outputs, opset=self._surgery.opset)
        try:
            evaluator = ReferenceEvaluator(gs.export_onnx(alone, do_type_check=False))
            results = evaluator.run(None, {variable.name: value for variable, value in zip(named, values, strict=True)})
        except MemoryError:
            raise
        except Exception:  # noqa: BLE001 - whatever cannot be computed here simply stays unknown
            return []
        return [np.asarray(result) for result in results] if not any(isinstance(r, list) for r in results) else []


def repair(editor: GraphEditor) -> Repair | None:
    evaluator, folded = Evaluator(editor), {}
    for node in editor.graph.nodes:
        for index in CONSTANT_INPUTS.get(node.op, ()):
            tensor = optional_input(node, index)
            is_computed = tensor is not None and tensor.inputs and tensor.inputs[0].op != "Constant"
            if is_computed and (value := evaluator.value(tensor)) is not None:
                editor.working_on(node.name or node.op)
                node.inputs[index] = editor.constant(value)
                folded[node_name(node)] = f"{node_name(node)} ({node.op})"
    if not folded:
        return None
    message = f"Folded computed inputs that must be constant, for {some(list(folded.values()), 8)}."
    return Repair(code="constants-folded", message=message, nodes=list(folded))
