"""Replaces an assignment through a mask, which exporters write as NonZero and ScatterND, by Where."""

import math
from collections.abc import Callable
from functools import cache

import onnx_ir as ir
from onnx import TensorProto

from engine_service.graph.repair.rewrite import Results, Rewrite, Value, attribute_of, known, producer, require

_KEEP_THE_ORDER = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Expand")
_ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Neg", "Abs", "Sqrt", "Exp", "Log", "Reciprocal", "Cast"),
    *("Relu", "Sigmoid", "Tanh", "Erf", "Sin", "Cos", "Floor", "Ceil", "Round", "Sign", "Clip"),
)


def assignment(rewrite: Rewrite) -> Results:
    add, (data, places, updates) = rewrite.add, rewrite.inputs(3)
    require(rewrite.attribute("reduction", "none") == "none")
    found = _mask_behind(rewrite, places)
    mask = rewrite.cast(found, TensorProto.BOOL)
    require(_may_be_equal(rewrite.shape(mask), rewrite.shape(data)[: rewrite.rank(mask)]))
    if trailing_axes := list(range(rewrite.rank(mask), rewrite.rank(data))):
        mask = add("Unsqueeze", mask, trailing_axes)
    source = _before_reshaping(rewrite, updates)
    if producer(source, "GatherND", *_ELEMENTWISE) and _is_selection(source):
        return [add("Where", mask, _unselected(rewrite, found, data)(source), data)]
    values = add("Reshape", source, [-1])
    if rewrite.shape(values) != [1]:  # the n-th place that the mask marks takes the n-th value
        marks = add("Reshape", rewrite.cast(add("Expand", mask, add("Shape", data)), TensorProto.INT32), [-1])
        ordinals = add("Max", add("Sub", rewrite.cast(add("CumSum", marks, 0), TensorProto.INT64), 1), 0)
        values = add("Gather", values, add("Mod", ordinals, rewrite.size(values, 0)))
        values = add("Reshape", values, add("Shape", data))
    return [add("Where", mask, values, data)]


def _may_be_equal(one: list[int | None], other: list[int | None]) -> bool:
    return len(one) == len(other) and all(None in pair or pair[0] == pair[1] for pair in zip(one, other, strict=True))


def _mask_behind(rewrite: Rewrite, places: Value | None) -> Value:
    """Returns the mask whose marked places these are, whole and in order."""
    mask, axes = _columns(rewrite, places)
    require(axes == list(range(rewrite.rank(mask))))
    return mask


def _columns(rewrite: Rewrite, tensor: Value | None) -> tuple[Value, list[int]]:
    """Returns the mask that a table of places comes from, and which of the mask's axes its columns stand for."""
    node = known(producer(tensor, "Transpose", "Concat", "Split", "Slice", *_KEEP_THE_ORDER))
    if node.op_type == "Transpose":
        mask = known(known(producer(node.inputs[0], "NonZero")).inputs[0])
        return mask, list(range(rewrite.rank(mask)))
    mask, axes = _columns(rewrite, node.inputs[0])
    if node.op_type == "Slice":
        start, end, axis, *steps = (known(rewrite.value(each)).tolist() for each in node.inputs[1:])
        require(axis in ([1], [-1]) and steps in ([], [[1]]))
        return mask, axes[start[0] : end[0]]
    if node.op_type in ("Split", "Concat"):
        require(attribute_of(node, "axis") in (1, -1))
    if node.op_type == "Split":
        require(len(node.outputs) == len(axes))
        return mask, [axes[known(known(tensor).index())]]
    for other in node.inputs[1:] if node.op_type == "Concat" else ():
        other_mask, other_axes = _columns(rewrite, other)
        require(other_mask is mask)
        axes += other_axes
    return mask, axes


def _before_reshaping(rewrite: Rewrite, tensor: Value) -> Value:
    """Returns the tensor whose values, in order and repeated as needed, are the updates."""
    while node := producer(tensor, "Slice", *_KEEP_THE_ORDER):
        source = known(node.inputs[0])
        if node.op_type == "Slice":
            is_prefix = rewrite.shape(source)[1:] == [] and rewrite.value(node.inputs[2]) is None
            if not is_prefix:
                break
            require(known(rewrite.value(node.inputs[1])).tolist() == [0])
            require(len(node.inputs) < 5 or known(rewrite.value(node.inputs[4])).tolist() == [1])
        if node.op_type == "Expand" and (shape := rewrite.workspace.inference.shape(str(source.name))):
            require(shape[-1] != 1 or math.prod(size or 2 for size in shape) == 1)  # else each value repeats in place
        tensor = source
    return tensor


def _is_selection(tensor: Value | None) -> bool:
    """Returns whether the tensor is made, element by element, from values that GatherND picked."""
    pending, seen = [tensor], set[ir.Node]()
    while pending:
        if producer(tensor := pending.pop(), "GatherND"):
            return True
        if (node := producer(tensor, *_ELEMENTWISE)) and node not in seen:
            seen.add(node)
            pending += node.inputs
    return False


def _unselected(rewrite: Rewrite, mask: Value, data: Value) -> Callable[[Value], Value]:
    """Returns a function that redoes, on whole tensors, a computation on the values that the mask selects."""

    @cache
    def whole(tensor: Value) -> Value:
        if gather := producer(tensor, "GatherND"):
            source, own_mask = known(gather.inputs[0]), _mask_behind(rewrite, gather.inputs[1])
            require(_before_broadcast(own_mask) is _before_broadcast(mask))
            require(_may_be_equal(rewrite.shape(source), rewrite.shape(data)))
            return source
        if not _is_selection(tensor):
            require(rewrite.workspace.inference.element_count(str(tensor.name)) == 1)
            return tensor
        node = known(tensor.producer())
        require(node.op_type != "Div" or ir.DataType(rewrite.element_type(tensor)).is_floating_point())
        return rewrite.add(node.op_type, *(each and whole(each) for each in node.inputs), **node.attributes)

    return whole


def _before_broadcast(mask: Value) -> Value:
    while node := producer(mask, "Expand", "Unsqueeze", "Identity"):
        mask = known(node.inputs[0])
    return mask
