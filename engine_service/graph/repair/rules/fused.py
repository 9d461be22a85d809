"""Expands the fused operators that ONNX Runtime's optimiser writes into standard ones."""

import math
from collections.abc import Sequence

from onnx import TensorProto

from engine_service.graph.repair.rewrite import Results, Rewrite, Value, known, require

_ACTIVATION_ATTRIBUTES = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}
CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")


def _activated(rewrite: Rewrite, tensor: Value, parameters: Sequence[float]) -> Results:
    activation = rewrite.attribute("activation")
    if not activation:
        return [tensor]
    if activation == "Clip":
        return [rewrite.add("Clip", tensor, parameters[0], parameters[1])]
    return [rewrite.add(activation, tensor, **dict(zip(_ACTIVATION_ATTRIBUTES[activation], parameters, strict=False)))]


def fused_conv(rewrite: Rewrite) -> Results:
    *own, addend = rewrite.inputs(4)
    convolved = rewrite.add("Conv", *own, **rewrite.attributes(*CONV_ATTRIBUTES))
    return _activated(rewrite, rewrite.plus(convolved, addend), rewrite.attribute("activation_params", []))


def fused_gemm(rewrite: Rewrite) -> Results:
    names = _ACTIVATION_ATTRIBUTES.get(rewrite.attribute("activation"), ())
    product = rewrite.add("Gemm", *rewrite.inputs(3), **rewrite.attributes("alpha", "beta", "transA", "transB"))
    return _activated(rewrite, product, [known(rewrite.attribute(f"activation_{name}")) for name in names])


def fused_matmul(rewrite: Rewrite) -> Results:
    factors = []
    for tensor, letter in zip(rewrite.inputs(2), "AB", strict=True):
        swaps, moves_batch = (rewrite.attribute(f"{kind}{letter}") for kind in ("trans", "transBatch"))
        if swaps or moves_batch:
            order = list(range(rewrite.rank(tensor)))
            order = [*order[1:-1], 0, order[-1]] if moves_batch else order
            tensor = rewrite.add("Transpose", tensor, perm=[*order[:-2], *order[:-3:-1]] if swaps else order)
        factors.append(tensor)
    product, alpha = rewrite.add("MatMul", *factors), rewrite.attribute("alpha", 1.0)
    return [product if alpha == 1 else rewrite.add("Mul", product, alpha)]


def _gated(rewrite: Rewrite, x: Value, signed_gate: Value) -> Results:
    return [rewrite.add("Mul", rewrite.add("Mul", x, 0.5), rewrite.add("Add", signed_gate, 1.0))]


def gelu(rewrite: Rewrite) -> Results:
    x = rewrite.plus(*rewrite.inputs(2))
    return _gated(rewrite, x, rewrite.add("Erf", rewrite.add("Div", x, math.sqrt(2))))


def fast_gelu(rewrite: Rewrite) -> Results:
    add, x = rewrite.add, rewrite.plus(*rewrite.inputs(2))
    cubic = add("Mul", add("Mul", add("Mul", x, 0.044715), x), x)
    return _gated(rewrite, x, add("Tanh", add("Mul", add("Add", x, cubic), math.sqrt(2 / math.pi))))


def quick_gelu(rewrite: Rewrite) -> Results:
    add, (x,) = rewrite.add, rewrite.inputs(1)
    return [add("Mul", x, add("Sigmoid", add("Mul", x, rewrite.attribute("alpha", 1.702))))]


def _normalized(rewrite: Rewrite, x: Value, scale: Value, bias: Value | None, epsilon: float) -> Value:
    """Normalises over the last axis, in FP32, since squares overflow FP16."""
    add, epsilon = rewrite.add, rewrite.attribute("epsilon", epsilon)
    is_centred = "Simplified" not in rewrite.node.op_type
    if is_centred and rewrite.opset >= 17:
        return add("LayerNormalization", x, scale, bias, epsilon=epsilon)
    x = rewrite.cast(x, TensorProto.FLOAT)
    if is_centred:
        x = add("Sub", x, rewrite.reduce("ReduceMean", x, [-1]))
    x = add("Div", x, add("Sqrt", add("Add", rewrite.reduce("ReduceMean", add("Mul", x, x), [-1]), epsilon)))
    return rewrite.plus(add("Mul", rewrite.cast(x, rewrite.element_type(scale)), scale), bias)


def skip_layer_norm(rewrite: Rewrite) -> Results:
    x, skip, scale, *rest = rewrite.inputs(5)
    shift, bias = (None, rest[0]) if "Simplified" in rewrite.node.op_type else rest
    total = rewrite.plus(rewrite.add("Add", x, skip), bias)
    return [_normalized(rewrite, total, scale, shift, 1e-12), None, None, total]


def simplified_layer_norm(rewrite: Rewrite) -> Results:
    x, scale = rewrite.inputs(2)
    require((axis := rewrite.attribute("axis", -1)) == -1 or axis == rewrite.rank(x) - 1)
    return [_normalized(rewrite, x, scale, None, 1e-5)]


def embed_layer_norm(rewrite: Rewrite) -> Results:
    add = rewrite.add
    ids, segment_ids, words, places, segments, scale, bias, mask, place_ids = rewrite.inputs(9)
    place_ids = rewrite.positions(rewrite.size(ids, 1)) if place_ids is None else place_ids
    total = add("Add", add("Gather", words, ids), add("Gather", places, place_ids))
    if segment_ids is not None:
        total = add("Add", total, add("Gather", segments, segment_ids))
    lengths = None if mask is None else rewrite.reduce("ReduceSum", mask, [1], keepdims=0)
    return [_normalized(rewrite, total, scale, bias, 1e-12), lengths, total]
