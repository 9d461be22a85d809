"""Changes the types of a model's inputs and outputs, by casts at its edges."""

from collections.abc import Sequence

from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from engine_service.errors import Evidence, ServiceError
from engine_service.graph.describe import type_name
from engine_service.graph.precision.element_types import FLOAT_TYPES
from engine_service.graph.structure import Names, remove_where, rename_tensor
from engine_service.options.build_options import BuildOptions, IOFormat

_TYPES: dict[str, int] = FLOAT_TYPES | {
    "fp8": TensorProto.FLOAT8E4M3FN,
    "int8": TensorProto.INT8,
    "uint8": TensorProto.UINT8,
    "int32": TensorProto.INT32,
    "int64": TensorProto.INT64,
    "bool": TensorProto.BOOL,
}
_FLOATS = {*FLOAT_TYPES.values(), TensorProto.DOUBLE}
_INTEGERS = {TensorProto.INT32, TensorProto.INT64}
_NARROW_INTEGERS = {TensorProto.BOOL, TensorProto.INT8, TensorProto.UINT8}


def requested_types(options: BuildOptions) -> set[int]:
    return {_TYPES[entry.type] for entry in (*options.input_formats, *options.output_formats) if entry.type}


def set_interface_types(model: ModelProto, options: BuildOptions) -> list[Evidence]:
    """Returns the changes."""
    graph, names, changes = model.graph, Names.of(model), []
    passed_through = {value.name for value in graph.input} & {value.name for value in graph.output}
    for side, values, formats in (
        ("input", graph.input, options.input_formats),
        ("output", graph.output, options.output_formats),
    ):
        for value, wanted in _wanted_types(side, list(values), formats):
            declared = value.type.tensor_type.elem_type
            if wanted == declared:
                continue
            if value.name in passed_through or not _is_plain_cast(declared, wanted):
                raise _refusal(side, value, wanted, value.name in passed_through)
            inner = names.new(f"{value.name}_{type_name(declared).lower()}")
            rename_tensor(graph, value.name, inner)
            cast = names.new(f"{value.name}_cast")
            if side == "input":
                graph.node.insert(0, helper.make_node("Cast", [value.name], [inner], cast, to=declared))
            else:
                graph.node.append(helper.make_node("Cast", [inner], [value.name], cast, to=wanted))
            value.type.tensor_type.elem_type = wanted
            changes.append(Evidence(f"{side} is {type_name(wanted)}, not {type_name(declared)}", subject=value.name))
    changed = {change.subject for change in changes}
    remove_where(graph.value_info, lambda value: value.name in changed)
    return changes


def _wanted_types(
    side: str, values: list[ValueInfoProto], formats: Sequence[IOFormat]
) -> list[tuple[ValueInfoProto, int]]:
    if not any(entry.type for entry in formats):
        return []
    if len(formats) not in (1, len(values)):
        raise ServiceError(
            "io-type-unsupported",
            f"{side}_formats has {len(formats)} entries, but the {side}s are {', '.join(v.name for v in values)}.",
            f"Give one entry for all {side}s, or one for each.",
        )
    each = list(formats) * len(values) if len(formats) == 1 else formats
    return [(value, _TYPES[entry.type]) for value, entry in zip(values, each, strict=True) if entry.type]


def _is_plain_cast(declared: int, wanted: int) -> bool:
    if wanted in _FLOATS:
        return declared in _FLOATS or declared in _NARROW_INTEGERS
    return wanted in _INTEGERS and declared in _INTEGERS | {TensorProto.BOOL}


def _refusal(side: str, value: ValueInfoProto, wanted: int, is_passed_through: bool) -> ServiceError:
    declared = type_name(value.type.tensor_type.elem_type)
    why = "it is both an input and an output" if is_passed_through else "a cast would lose its values or need a scale"
    return ServiceError(
        "io-type-unsupported",
        f"The {side} {value.name} is {declared} and cannot become {type_name(wanted)}: {why}.",
        f"Floats can be fp32, fp16 or bf16, and integers int32 or int64. Give each {side} an entry of its own, "
        "or export the model with the type that you need.",
        [Evidence(f"{declared} in the model", subject=value.name)],
    )
