"""Follows types, shapes and small values through a graph, one node after the other."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, checker, helper, numpy_helper, shape_inference

from engine_service.graph.precision.element_types import schema_of
from engine_service.graph.queries import LARGEST_CONSTANT_ELEMENTS, int_attribute, opset_of
from engine_service.graph.walk import subgraphs

# These only move the elements of their first input, so which elements are known can be moved the same way.
_MOVERS = {"Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Identity", "Flatten"}
_NEVER_COMPUTED = ("Random", "Multinomial", "Bernoulli", "Dropout", "QuantizeLinear", "DequantizeLinear")


@dataclass
class _Partial:
    """A small tensor that may be known only in part, as a shape with dynamic axes is."""

    values: NDArray[Any]
    known: NDArray[np.bool_]

    @classmethod
    def whole(cls, values: NDArray[Any]) -> "_Partial":
        return cls(values, np.ones(values.shape, bool))


class Inference:
    """What is known of each tensor so far. ONNX's inference alone loses most shapes that a graph computes."""

    def __init__(self, model: ModelProto, most_elements: int = LARGEST_CONSTANT_ELEMENTS) -> None:
        self.opset, self._most_elements = opset_of(model), most_elements
        self.types: dict[str, TypeProto] = {}
        self._values: dict[str, _Partial] = {}

    def add_constant(self, tensor: TensorProto) -> None:
        self.types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        if tensor.data_location != TensorProto.EXTERNAL and math.prod(tensor.dims) <= LARGEST_CONSTANT_ELEMENTS:
            self._values[tensor.name] = _Partial.whole(numpy_helper.to_array(tensor))

    def alias(self, name: str, same_as: str) -> None:
        if same_as in self.types:
            self._set_type(name, self.types[same_as])
        if same_as in self._values:
            self._values[name] = self._values[same_as]

    def stack(self, name: str, member: str) -> None:
        """Notes that a tensor holds an unknown number of others along a new first axis."""
        shape = self.shape(member)
        self.types[name] = helper.make_tensor_type_proto(self.element_type(member), [None, *(shape or ())])

    def element_type(self, name: str) -> int:
        """Returns ONNX's number for the type, which is 0 if it is unknown."""
        return self.types[name].tensor_type.elem_type if name in self.types else 0

    def shape(self, name: str) -> list[int | None] | None:
        if name not in self.types or not (tensor := self.types[name].tensor_type).HasField("shape"):
            return None
        return [
            axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else None for axis in tensor.shape.dim
        ]

    def element_count(self, name: str) -> int | None:
        shape = self.shape(name)
        return None if shape is None or None in shape else math.prod(size or 0 for size in shape)

    def value(self, name: str) -> NDArray[Any] | None:
        partial = self._values.get(name)
        return partial.values if partial is not None and partial.known.all() else None

    def learn(self, node: NodeProto) -> str | None:
        """Works out a node's outputs from what is known of its inputs. Returns the reason if those do not fit it."""
        schema, inputs = schema_of(node, self.opset), [name for name in node.input if name]
        if schema is None or any(subgraphs(node)) or not all(name in self.types for name in inputs):
            return None
        types = {"": TypeProto(), **{name: self.types[name] for name in inputs}}
        data = {name: numpy_helper.from_array(value) for name in inputs if (value := self.value(name)) is not None}
        try:
            opsets = [helper.make_opsetid("", self.opset)]
            inferred = shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)
        except (shape_inference.InferenceError, checker.ValidationError, ValueError) as error:
            return str(error).rpartition("] ")[2].strip()
        for name, found in inferred.items():
            self._set_type(name, found)
        counts = [self.element_count(name) for name in node.output if name]
        if all(count is not None and count <= self._most_elements for count in counts):
            self._values.update(zip(node.output, self._compute(node, inputs), strict=False))
        return None

    def _set_type(self, name: str, found: TypeProto) -> None:
        """Takes the new type, and keeps any size that only the old one had."""
        old_shape, old = self.shape(name), self.types.get(name)
        self.types[name] = merged = TypeProto()
        merged.CopyFrom(found if found.WhichOneof("value") or old is None else old)
        if old is None or old_shape is None or not merged.HasField("tensor_type"):
            return
        if not merged.tensor_type.HasField("shape"):
            merged.tensor_type.shape.CopyFrom(old.tensor_type.shape)
        elif len(merged.tensor_type.shape.dim) == len(old_shape):
            for axis, size in zip(merged.tensor_type.shape.dim, old_shape, strict=True):
                if size is not None and not axis.HasField("dim_value"):
                    axis.dim_value = size

    def _compute(self, node: NodeProto, inputs: list[str]) -> list[_Partial]:
        if node.op_type in ("Shape", "Size"):
            return self._measure(node)
        if node.op_type.startswith(_NEVER_COMPUTED) or not all(name in self._values for name in inputs):
            return []
        given = [self._values[name] for name in inputs]
        values, is_whole = [each.values for each in given], [bool(each.known.all()) for each in given]
        if all(is_whole):
            return list(map(_Partial.whole, self._run(node, values)))
        if node.op_type == "Concat":
            masks = self._run(node, [each.known for each in given])
        elif node.op_type in _MOVERS and all(is_whole[1:]):
            masks = self._run(node, [given[0].known, *values[1:]])
        else:
            masks = [given[0].known] if node.op_type == "Cast" else []
        return [_Partial(*pair) for pair in zip(self._run(node, values), masks, strict=False)] if masks else []

    def _measure(self, node: NodeProto) -> list[_Partial]:
        if (shape := self.shape(node.input[0])) is None:
            return []
        sizes = np.array([size or 0 for size in shape], np.int64)
        known = np.array([size is not None for size in shape], bool)
        if node.op_type == "Size":
            return [_Partial(np.asarray(sizes.prod()), np.asarray(known.all()))]
        wanted = slice(int_attribute(node, "start"), int_attribute(node, "end", len(shape)))
        return [_Partial(sizes[wanted], known[wanted])]

    def _run(self, node: NodeProto, values: Iterable[NDArray[Any]]) -> list[NDArray[Any]]:
        from onnx.reference import ReferenceEvaluator  # slow to load, and most models never need it

        feeds = dict(zip(filter(None, node.input), values, strict=True))
        try:
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(node, opsets={"": self.opset}).run(None, feeds)
        except MemoryError:
            raise
        except Exception:  # noqa: BLE001 - whatever cannot be computed here simply stays unknown
            return []
        types = [helper.tensor_dtype_to_np_dtype(self.element_type(name)) for name in node.output if name]
        return [np.asarray(result, dtype) for result, dtype in zip(results, types, strict=False)]
