"""A model opened with onnx-graphsurgeon, and the small vocabulary that repairs are written in."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import ModelProto
from onnx_graphsurgeon.logger import G_LOGGER

from engine_service.graph.queries import STANDARD_DOMAINS
from engine_service.graph.structure import inferred_values

Tensor = Any
Node = Any

G_LOGGER.severity = G_LOGGER.CRITICAL  # its chatter would land in the build's log


def node_name(node: Node) -> str:
    return str(node.name or f"the {node.op} that makes {node.outputs[0].name}")


def optional_input(node: Node, index: int) -> Tensor | None:
    return node.inputs[index] if index < len(node.inputs) and node.inputs[index].name else None


class GraphEditor:
    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self.graph = gs.import_onnx(model)
        self.graph.toposort()
        self.opset = max(
            (opset.version for opset in model.opset_import if opset.domain in STANDARD_DOMAINS), default=17
        )
        self._inferred = inferred_values(model)
        self._names = {*self.graph.tensors(), *(node.name for node in self.graph.nodes)}
        self._prefix = ""

    def shape(self, tensor: Tensor) -> list[int | None] | None:
        if isinstance(tensor, gs.Constant):
            return list(tensor.shape)
        value = self._inferred.get(tensor.name)
        if value is None or not value.type.tensor_type.HasField("shape"):
            return None
        axes = value.type.tensor_type.shape.dim
        return [axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else None for axis in axes]

    def dtype(self, tensor: Tensor) -> np.dtype[Any] | None:
        declared = tensor.dtype
        if declared is None and tensor.name in self._inferred:
            declared = self._inferred[tensor.name].type.tensor_type.elem_type or None
        if isinstance(declared, int):
            return onnx.helper.tensor_dtype_to_np_dtype(declared)
        return None if declared is None else np.dtype(declared)

    def working_on(self, name: str) -> None:
        """Has new nodes named after the one that they stand for, so that layers can be traced back."""
        self._prefix = name

    def _fresh_name(self, stem: str) -> str:
        name, number = f"{self._prefix}/{stem}", 1
        while name in self._names:
            number += 1
            name = f"{self._prefix}/{stem}_{number}"
        self._names.add(name)
        return name

    def constant(self, value: Any, dtype: Any = None) -> Tensor:
        return gs.Constant(self._fresh_name("value"), np.asarray(value, dtype))

    def add(self, op: str, *inputs: Tensor, **attributes: Any) -> Tensor:
        output = gs.Variable(self._fresh_name(f"{op}_output"))
        self.graph.nodes.append(gs.Node(op, self._fresh_name(op), attributes, list(inputs), [output]))
        return output

    def along_axes(self, op: str, tensor: Tensor, axes: Sequence[int], **attributes: Any) -> Tensor:
        """Adds a node whose axes became an input, in opset 18 for most reductions and in 13 for the rest."""
        if self.opset >= (18 if op == "ReduceMean" else 13):
            return self.add(op, tensor, self.constant(axes, np.int64), **attributes)
        return self.add(op, tensor, axes=list(axes), **attributes)

    def replace(self, node: Node, results: Sequence[Tensor | None]) -> None:
        """Makes the node's outputs, with their names and consumers, come from `results`."""
        outputs = list(node.outputs)
        node.outputs.clear()
        for output, result in zip(outputs, results, strict=False):
            if output.name and result is not None:
                self.graph.nodes.append(gs.Node("Identity", self._fresh_name("Identity"), {}, [result], [output]))

    def close(self) -> None:
        """Writes the graph back into the model."""
        exported = gs.export_onnx(self.graph.cleanup().toposort(), do_type_check=False).graph
        # The interface is kept as it was written, since graphsurgeon does not carry every kind of type.
        for field in ("node", "initializer", "value_info"):
            self._model.graph.ClearField(field)
        self._model.graph.node.extend(exported.node)
        self._model.graph.initializer.extend(exported.initializer)
        kept_inputs = {value.name for value in exported.input}
        for value in [value for value in self._model.graph.input if value.name not in kept_inputs]:
            self._model.graph.input.remove(value)
        if not any(opset.domain in STANDARD_DOMAINS for opset in self._model.opset_import):
            self._model.opset_import.add(domain="", version=self.opset)
        self._model.ir_version = max(self._model.ir_version, 4)  # before 4, every weight had to be an input too
