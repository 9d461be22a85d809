"""What every check looks at: the model after edits and repairs, the options and the target."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import onnx
from onnx import ModelProto

from engine_service.errors import Severity
from engine_service.graph.contracts import TensorInfo
from engine_service.graph.describe import tensor_info
from engine_service.graph.model_files import copy_of
from engine_service.graph.preflight.nodes import Node, find_nodes
from engine_service.graph.queries import is_standard
from engine_service.graph.walk import all_graphs, runtime_inputs
from engine_service.options.build_options import BuildOptions
from engine_service.options.targets import Target

_MEASURED_RTX_VERSION = (1, 7)


@dataclass
class Context:
    model: ModelProto
    options: BuildOptions
    target: Target

    @cached_property
    def inputs(self) -> dict[str, TensorInfo]:
        return {info.name: info for info in map(tensor_info, runtime_inputs(self.model.graph))}

    @cached_property
    def nodes(self) -> list[Node]:
        return find_nodes(_with_inferred_tensors(self.model))

    def nodes_of(self, *operators: str) -> Iterator[Node]:
        """Leaves out namesakes from other domains, whose inputs and attributes may mean something else."""
        wanted = set(operators) - self.overridden
        return (node for node in self.nodes if node.operator in wanted and is_standard(node.proto))

    @property
    def overridden(self) -> set[str]:
        """Standard operators that a plugin handles in the parser's place."""
        return self.plugin_operators if self.options.plugin_override else set()

    @cached_property
    def plugin_operators(self) -> set[str]:
        libraries = [library for name, library in self.target.plugins.items() if name in self.options.plugins]
        return {*self.target.plugin_operators, *(name for library in libraries for name in library.operators)}

    @property
    def is_rtx(self) -> bool:
        return self.target.builder == "tensorrt-rtx"

    @property
    def is_measured(self) -> bool:
        """Whether the rules were tried against this very builder."""
        return self.is_rtx and self.target.version_numbers[:2] == _MEASURED_RTX_VERSION

    @property
    def can_decompose_attention(self) -> bool:
        """Whether the builder has an attention layer that it can be told to split."""
        return self.target.version_numbers >= ((1, 2) if self.is_rtx else (10, 14))

    def severity(self, is_certain: bool = True) -> Severity:
        """Returns `error` only on the builder where the rule is known to hold, and `warning` elsewhere."""
        return "error" if is_certain and self.is_measured else "warning"


def _with_inferred_tensors(model: ModelProto) -> ModelProto:
    bare = copy_of(model)
    # The builder ignores declared intermediate types and shapes, and tools often leave stale ones behind.
    for graph in all_graphs(bare):
        graph.ClearField("value_info")
        for output in graph.output:
            output.ClearField("type")
    try:
        return onnx.shape_inference.infer_shapes(bare)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
        return bare
