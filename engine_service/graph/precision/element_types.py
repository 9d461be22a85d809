"""The element type of each tensor, and the types that each operator takes."""

from collections.abc import Sequence
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto, checker, defs, shape_inference

from engine_service.graph.queries import int_attribute, is_standard, opset_of
from engine_service.graph.walk import all_graphs, nested_nodes

FP32, FP16, BF16 = int(TensorProto.FLOAT), int(TensorProto.FLOAT16), int(TensorProto.BFLOAT16)
FLOAT_TYPES = {"fp32": FP32, "fp16": FP16, "bf16": BF16}
FLOAT_NAMES = {element_type: name for name, element_type in FLOAT_TYPES.items()}

TensorTypes = dict[str, int]


def schema_of(node: NodeProto, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(node.op_type, opset) if is_standard(node) else None
    except defs.SchemaError:
        return None


def type_variables(formals: Sequence[Any], names: Sequence[str]) -> list[str]:
    """Returns for each actual input or output the schema's `T`, or a fixed type such as `tensor(float)`."""
    return [formals[min(index, len(formals) - 1)].type_str if formals else "" for index in range(len(names))]


def variables_allowing(schema: defs.OpSchema, element_type: int) -> set[str]:
    spelled = f"tensor({TensorProto.DataType.Name(element_type).lower()})"
    return {rule.type_param_str for rule in schema.type_constraints if spelled in rule.allowed_type_strs}


def infer_types(model: ModelProto) -> TensorTypes:
    """Returns the types of a sorted model's tensors, as far as they can be told."""
    try:
        inferred = shape_inference.infer_shapes(model)
    except (shape_inference.InferenceError, checker.ValidationError):
        inferred = model
    types: TensorTypes = {}
    for graph in all_graphs(inferred):
        for value in (*graph.value_info, *graph.input, *graph.output):
            if value.type.tensor_type.elem_type:
                types[value.name] = value.type.tensor_type.elem_type
        types.update((tensor.name, tensor.data_type) for tensor in graph.initializer)
    opset = opset_of(model)
    for node in nested_nodes(model.graph.node):
        _complete_from_schema(node, opset, types)
    return types


def _complete_from_schema(node: NodeProto, opset: int, types: TensorTypes) -> None:
    """Gives a tensor the type of a known one with its type variable, since ONNX's inference stops at a plugin."""
    if all(name in types for name in (*node.input, *node.output) if name):
        return
    schema = schema_of(node, opset)
    if schema is None or not all(formal.is_homogeneous for formal in (*schema.inputs, *schema.outputs)):
        return
    if node.op_type == "Cast":
        types[node.output[0]] = int_attribute(node, "to")
    variables = type_variables(schema.inputs, node.input) + type_variables(schema.outputs, node.output)
    tensors = list(zip((*node.input, *node.output), variables, strict=True))
    bound = {variable: types[name] for name, variable in tensors if name in types}
    types.update((name, bound[variable]) for name, variable in tensors if name and variable in bound)
