"""Cuts a model at named tensors, and fixes its input sizes."""

from onnx import GraphProto, ModelProto, ValueInfoProto, helper

from engine_service.errors import Evidence, ServiceError, did_you_mean
from engine_service.findings.wording import count
from engine_service.graph.contracts import Repair
from engine_service.graph.describe import tensor_info
from engine_service.graph.structure import drop_unused, inferred_values, remove_where, sort_nodes
from engine_service.graph.walk import runtime_inputs
from engine_service.options.build_options import BuildOptions
from engine_service.options.shape_text import format_shape


def apply_edits(model: ModelProto, options: BuildOptions) -> list[Repair]:
    edits = []
    originals = {value.name for value in runtime_inputs(model.graph)}
    # The model's own inputs are fixed first, so that the tensors at a cut get their sizes from them.
    _fix_shapes(model, {name: shape for name, shape in options.fixed_shapes.items() if name in originals})
    if options.cut_inputs or options.cut_outputs:
        edits.append(_cut(model, options.cut_inputs, options.cut_outputs))
    _fix_shapes(model, {name: shape for name, shape in options.fixed_shapes.items() if name not in originals})
    if options.fixed_shapes:
        sizes = ", ".join(f"{name} to {format_shape(shape)}" for name, shape in options.fixed_shapes.items())
        edits.append(Repair(code="shapes-fixed", message=f"Fixed {sizes}.", nodes=[]))
    return edits


def _fix_shapes(model: ModelProto, shapes: dict[str, list[int]]) -> None:
    inputs = {value.name: value for value in runtime_inputs(model.graph)}
    for name, shape in shapes.items():
        if name not in inputs:
            message = f"The model has no input {name}.{did_you_mean(name, inputs)}"
            raise ServiceError("unknown-input", message, f"Its inputs are: {', '.join(inputs)}.")
        declared = tensor_info(inputs[name]).shape
        fits = declared is None or (
            len(declared) == len(shape)
            and all(not isinstance(own, int) or own == size for own, size in zip(declared, shape, strict=True))
        )
        if not fits or any(size < 0 for size in shape):
            raise ServiceError(
                "invalid-edit",
                f"{name} is {format_shape(declared or ['?'])} in the model, and cannot become {format_shape(shape)}.",
                "Only dynamic axes can be fixed; to change a fixed one, export the model again.",
            )
        element_type = inputs[name].type.tensor_type.elem_type
        inputs[name].type.CopyFrom(helper.make_tensor_type_proto(element_type, shape))
    if shapes:  # stated shapes may still name the axes that are now fixed
        inferred = inferred_values(model)
        for value in (*model.graph.value_info, *model.graph.output):
            if value.name in inferred and inferred[value.name].type.tensor_type.HasField("shape"):
                value.type.CopyFrom(inferred[value.name].type)


def _cut(model: ModelProto, input_names: list[str], output_names: list[str]) -> Repair:
    graph, inferred = model.graph, inferred_values(model)
    new_inputs = [_boundary(graph, inferred, name, needs_rank=True) for name in dict.fromkeys(input_names)]
    new_outputs = [_boundary(graph, inferred, name, needs_rank=False) for name in dict.fromkeys(output_names)]
    if new_outputs:
        graph.ClearField("output")
        graph.output.extend(new_outputs)
    sort_nodes(graph)
    every_node = [(node.name or node.op_type, tuple(node.output)) for node in graph.node]
    needed = drop_unused(graph, given=input_names)
    made = {name for node in graph.node for name in node.output}
    for name in input_names:
        if name not in needed or name in made:
            reason = "no output depends on it" if name not in needed else "its node also makes a tensor that is needed"
            raise ServiceError("invalid-edit", f"{name} cannot become an input: {reason}.", "Cut at other tensors.")
    dropped = [label for label, outputs in every_node if made.isdisjoint(filter(None, outputs))]
    for values in (graph.input, graph.initializer, graph.value_info):
        remove_where(values, lambda value: value.name not in needed or value.name in input_names)
    graph.input.extend(new_inputs)
    ends = [f"{verb} at {', '.join(names)}" for verb, names in (("start", input_names), ("end", output_names)) if names]
    message = f"Cut the model to {' and '.join(ends)}, which dropped {count(len(dropped), 'node')}."
    return Repair(code="model-cut", message=message, nodes=dropped)


def _boundary(graph: GraphProto, inferred: dict[str, ValueInfoProto], name: str, *, needs_rank: bool) -> ValueInfoProto:
    tensors = {value.name for value in graph.input} | {made for node in graph.node for made in node.output if made}
    if name not in tensors:
        outputs = next((list(node.output) for node in graph.node if node.name == name), None)
        advice = f" That is a node, which makes {', '.join(outputs)}." if outputs else did_you_mean(name, tensors)
        message = f"The model has no tensor {name}.{advice}"
        raise ServiceError("unknown-tensor", message, "Name a tensor of the main graph.", [Evidence(message, name)])
    known = [inferred.get(name), *(value for value in (*graph.value_info, *graph.output) if value.name == name)]
    typed = [value for value in known if value is not None and value.type.tensor_type.elem_type]
    best = next((value for value in typed if value.type.tensor_type.HasField("shape")), None)
    if best is None and (needs_rank or not typed):
        raise ServiceError(
            "invalid-edit",
            f"The model cannot be cut at {name}, because that tensor's {'rank' if typed else 'type'} is unknown.",
            "Cut at a neighbouring tensor, or run ONNX shape inference on the model first.",
        )
    return ValueInfoProto(name=name, type=(best or typed[0]).type)
