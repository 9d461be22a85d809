"""Expands the fused operators that ONNX Runtime's optimiser writes into standard ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from engine_service.findings.wording import some
from engine_service.graph.contracts import Repair
from engine_service.graph.repair.editor import GraphEditor, Node, Tensor, node_name, optional_input

Results = list[Tensor | None] | None
"""A tensor for each output; None where this form of the operator cannot be expanded."""

_ACTIVATION_ATTRIBUTES = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


class _Expander:
    def __init__(self, editor: GraphEditor, node: Node, dtype: np.dtype[Any]) -> None:
        self.editor, self.node, self.dtype = editor, node, dtype
        self.add = editor.add

    def number(self, value: float) -> Tensor:
        return self.editor.constant(value, self.dtype)

    def plus_input(self, tensor: Tensor, index: int) -> Tensor:
        addend = optional_input(self.node, index)
        return tensor if addend is None else self.add("Add", tensor, addend)

    def own_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in self.node.attrs.items() if not name.startswith("activation")}

    def activated(self, tensor: Tensor, parameters: Sequence[float]) -> Results:
        activation = self.node.attrs.get("activation")
        if not activation:
            return [tensor]
        if activation == "Clip" and len(parameters) == 2:
            return [self.add("Min", self.add("Max", tensor, self.number(parameters[0])), self.number(parameters[1]))]
        if activation not in _ACTIVATION_ATTRIBUTES:
            return None
        return [self.add(activation, tensor, **dict(zip(_ACTIVATION_ATTRIBUTES[activation], parameters, strict=False)))]

    def fused_conv(self) -> Results:
        convolved = self.add(
            "Conv", *(tensor for tensor in self.node.inputs[:3] if tensor.name), **self.own_attributes()
        )
        return self.activated(self.plus_input(convolved, 3), self.node.attrs.get("activation_params", []))

    def fused_gemm(self) -> Results:
        attributes = self.node.attrs
        names = _ACTIVATION_ATTRIBUTES.get(attributes.get("activation"), ())
        if any(f"activation_{name}" not in attributes for name in names):
            return None
        product = self.add("Gemm", *self.node.inputs, **self.own_attributes())
        return self.activated(product, [attributes[f"activation_{name}"] for name in names])

    def fused_matmul(self) -> Results:
        factors = []
        for tensor, letter in zip(self.node.inputs, "AB", strict=True):
            swaps, moves_batch = (self.node.attrs.get(f"{kind}{letter}", 0) for kind in ("trans", "transBatch"))
            if swaps or moves_batch:
                if (shape := self.editor.shape(tensor)) is None:
                    return None
                order = list(range(len(shape)))
                order = [*order[1:-1], 0, order[-1]] if moves_batch else order
                tensor = self.add("Transpose", tensor, perm=[*order[:-2], *order[:-3:-1]] if swaps else order)
            factors.append(tensor)
        product, alpha = self.add("MatMul", *factors), self.node.attrs.get("alpha", 1.0)
        return [product if alpha == 1 else self.add("Mul", product, self.number(alpha))]

    def _gated(self, x: Tensor, signed_gate: Tensor) -> Results:
        return [self.add("Mul", self.add("Mul", x, self.number(0.5)), self.add("Add", signed_gate, self.number(1)))]

    def gelu(self) -> Results:
        x = self.plus_input(self.node.inputs[0], 1)
        return self._gated(x, self.add("Erf", self.add("Div", x, self.number(math.sqrt(2)))))

    def fast_gelu(self) -> Results:
        x = self.plus_input(self.node.inputs[0], 1)
        cubic = self.add("Mul", self.add("Mul", self.add("Mul", x, self.number(0.044715)), x), x)
        scaled = self.add("Mul", self.add("Add", x, cubic), self.number(math.sqrt(2 / math.pi)))
        return self._gated(x, self.add("Tanh", scaled))

    def quick_gelu(self) -> Results:
        x, alpha = self.node.inputs[0], self.node.attrs.get("alpha", 1.702)
        return [self.add("Mul", x, self.add("Sigmoid", self.add("Mul", x, self.number(alpha))))]

    def _normalized(self, x: Tensor, scale: Tensor, bias: Tensor | None, epsilon: float, *, centred: bool) -> Tensor:
        """Normalises over the last axis, in FP32, since squares overflow FP16."""
        epsilon = self.node.attrs.get("epsilon", epsilon)
        if centred and self.editor.opset >= 17:
            return self.add("LayerNormalization", x, scale, *([] if bias is None else [bias]), epsilon=epsilon)
        x = self.add("Cast", x, to=TensorProto.FLOAT)
        if centred:
            x = self.add("Sub", x, self.editor.along_axes("ReduceMean", x, [-1]))
        mean_square = self.editor.along_axes("ReduceMean", self.add("Mul", x, x), [-1])
        x = self.add(
            "Div", x, self.add("Sqrt", self.add("Add", mean_square, self.editor.constant(epsilon, np.float32)))
        )
        scaled = self.add("Mul", self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(self.dtype)), scale)
        return scaled if bias is None else self.add("Add", scaled, bias)

    def skip_layer_norm(self) -> Results:
        centred = self.node.op == "SkipLayerNormalization"
        total = self.plus_input(self.plus_input(self.node.inputs[0], 1), 4 if centred else 3)
        bias = optional_input(self.node, 3) if centred else None
        return [self._normalized(total, self.node.inputs[2], bias, 1e-12, centred=centred), None, None, total]

    def simplified_layer_norm(self) -> Results:
        x, scale = self.node.inputs
        if self.node.attrs.get("axis", -1) not in (-1, len(self.editor.shape(x) or []) - 1):
            return None
        return [self._normalized(x, scale, None, 1e-5, centred=False)]

    def embed_layer_norm(self) -> Results:
        ids, segment_ids, words, places, segments, scale, bias, mask, place_ids = (
            optional_input(self.node, index) for index in range(9)
        )
        if place_ids is None:
            zero, one = (self.editor.constant(number, np.int64) for number in (0, 1))
            place_ids = self.add("Range", zero, self.add("Gather", self.add("Shape", ids), one), one)
        total = self.add("Add", self.add("Gather", words, ids), self.add("Gather", places, place_ids))
        if segment_ids is not None:
            total = self.add("Add", total, self.add("Gather", segments, segment_ids))
        lengths = None if mask is None else self.editor.along_axes("ReduceSum", mask, [1], keepdims=0)
        return [self._normalized(total, scale, bias, 1e-12, centred=True), lengths, total]


_EXPANSIONS: dict[str, Callable[[_Expander], Results]] = {
    "FusedConv": _Expander.fused_conv,
    "FusedGemm": _Expander.fused_gemm,
    "FusedMatMul": _Expander.fused_matmul,
    "TransposeMatMul": _Expander.fused_matmul,
    "Gelu": _Expander.gelu,
    "BiasGelu": _Expander.gelu,
    "FastGelu": _Expander.fast_gelu,
    "QuickGelu": _Expander.quick_gelu,
    "SkipLayerNormalization": _Expander.skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _Expander.skip_layer_norm,
    "SimplifiedLayerNormalization": _Expander.simplified_layer_norm,
    "EmbedLayerNormalization": _Expander.embed_layer_norm,
}


def repair(editor: GraphEditor) -> Repair | None:
    expanded = {}
    dtype: np.dtype[Any] = np.dtype(np.float32)
    model_outputs = {tensor.name for tensor in editor.graph.outputs}
    for node in list(editor.graph.nodes):
        # Type inference stops at a fused operator, so the last floating-point type seen stands in.
        types = (editor.dtype(tensor) for tensor in (*node.inputs, *node.outputs))
        dtype = next((found for found in types if found is not None and "float" in found.name), dtype)
        if node.op not in _EXPANSIONS or not (node.domain == "com.microsoft" or node.op.startswith("Simplified")):
            continue
        editor.working_on(node.name or node.op)
        results = _EXPANSIONS[node.op](_Expander(editor, node, dtype)) or []
        used = [index for index, tensor in enumerate(node.outputs) if tensor.outputs or tensor.name in model_outputs]
        if results and all(index < len(results) and results[index] is not None for index in used):
            expanded[node_name(node)] = node.op
            editor.replace(node, results)
    if not expanded:
        return None
    operators = ", ".join(dict.fromkeys(expanded.values()))
    message = (
        f"Expanded ONNX Runtime's com.microsoft operators ({operators}) into standard ones: {some(list(expanded), 8)}."
    )
    return Repair(code="fused-operators-expanded", message=message, nodes=list(expanded))
