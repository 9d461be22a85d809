"""Checks that a Loop's state keeps its shape from turn to turn."""

from collections.abc import Iterator

from onnx import GraphProto, TensorProto, helper

from engine_service.graph.inference import Inference
from engine_service.graph.preflight.context import Context
from engine_service.graph.preflight.nodes import Fault


def check_loop_states(context: Context) -> Iterator[Fault]:
    for node in context.nodes_of("Loop"):
        body, inference = node.attribute("body", GraphProto()), Inference(context.model)
        states = list(zip(node.proto.input[2:], body.input[2:], body.output[1:], strict=False))
        outer_names = {name: name for inner in body.node for name in inner.input}
        for name, outer in [*outer_names.items(), *((before.name, start) for start, before, _ in states)]:
            if (info := node.scope.info(outer)) and info.type in TensorProto.DataType.keys():  # noqa: SIM118
                inference.types[name] = helper.make_tensor_type_proto(TensorProto.DataType.Value(info.type), info.shape)
        for tensor in body.initializer:
            inference.add_constant(tensor)
        for inner in body.node:
            inference.learn(inner)
        for start, before, after in states:
            old, new = inference.shape(before.name), inference.shape(after.name)
            if old and new and None not in (*old, *new) and old != new:
                cause = f"its state {start} changes from {old} to {new} in a turn, but must keep its shape"
                hint = "Allocate the state at its full size and write into it, or collect the pieces as a scan output."
                yield Fault(node, "loop-state-changes", context.severity(node.is_built), cause, hint)
