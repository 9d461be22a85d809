"""The final engine: its layers in either listing form, and its memory."""

import re

from engine_service.buildlog.messages import Message
from engine_service.buildlog.network import add_tensor, onnx_nodes_in
from engine_service.buildlog.report import Layer, Tensor
from engine_service.buildlog.rules import Match, Rules
from engine_service.buildlog.run_state import RunState, Stage
from engine_service.buildlog.values import (
    INTEGER,
    MIB,
    NUMBER,
    TACTIC,
    byte_count,
    data_type,
    dimensions,
    listed_tensors,
    tactic_id,
)

RULES = Rules()

_MEMORY_FIELDS = {
    "Total Host Persistent Memory: ": "host_persistent_bytes",
    "Total Device Persistent Memory: ": "device_persistent_bytes",
    "Total Scratch Memory: ": "scratch_bytes",
    "Max Scratch Memory: ": "scratch_bytes",
    "Total Activation Memory: ": "activation_bytes",
    "Total Weights Memory: ": "weights_bytes",
    "Total Weight Memory: ": "weights_bytes",
}
_TENSOR = re.compile(r"\{ Name: ([^{}]*(?:\{[^{}]*\}[^{}]*)*)\}")
_DIMENSIONS = re.compile(r"Dimensions: \[([^\]]*)")
_TYPE = re.compile(r"Data[tT]ype: ([^,]*)")
_FORMAT = re.compile(r"Format(?:/Datatype)?: ([^}]*)")
_TENSOR_NAME_END = re.compile(r", (?:Location|Dimensions|IOMode): ")
_TACTIC_NAME = re.compile(r", TacticName: ([^,\s]*)")
_TACTIC_VALUE = re.compile(rf", TacticValue: ({TACTIC})", re.ASCII)
_BRIEF_TAIL = re.compile(rf"({TACTIC}), ?(.*)", re.ASCII)
# The arrow after the last input, or at the very start; one inside a name follows neither "]" nor ")".
_ARROW = re.compile(r"->(?<![^\])] ->)(?<![^ ]->)")


def described_tensor(name: str, dims: list[int], type_text: str, format_text: str) -> Tensor:
    """Returns the tensor that the inspector's fields describe. A bare type name says nothing of the layout."""
    return Tensor(name, dims, data_type(type_text or format_text), format_text if " " in format_text else None)


def _listed_already(state: RunState, message: Message) -> bool:
    return bool(state.brief_listing) and not state.framed


@RULES.starting("Engine Layer Information:", opens=_listed_already)
def _brief_heading(state: RunState, match: Match, message: Message) -> None:
    state.reach(Stage.BUILT)
    state.brief_listing = []


@RULES.starting("Layer(", r"(\w+)\): (.+), Tactic: (.*)")
def _brief_row(state: RunState, match: Match, message: Message) -> None:
    tail = _BRIEF_TAIL.match(match[4])
    if not tail:
        return
    state.reach(Stage.BUILT)
    inputs, *outputs = _ARROW.split(tail[2], maxsplit=1)
    layer = Layer(len(state.brief_listing), match[3], match[2], line=message.line, column=message.column)
    layer.tactic_id = tactic_id(tail[1])
    layer.inputs, layer.outputs = listed_tensors(inputs), listed_tensors("".join(outputs))
    state.brief_listing.append(layer)


@RULES.starting("Layers:", "$", proof=False)
def _detailed_heading(state: RunState, match: Match, message: Message) -> None:
    if message.prefix.foreign:
        return
    if state.stage == Stage.GENERATED:
        state.reach(Stage.BUILT)
    if state.detailed_listing:
        state.earlier_listing, state.detailed_listing = state.detailed_listing, []
    state.named_listing, state.block = [], "names"


def read_layer_name(state: RunState, message: Message) -> bool:
    """Reads one of the bare names that may follow `Layers:`, and returns False once they have ended."""
    text = message.text
    if not (text and message.prefix.foreign) or text.startswith(("Name: ", "Bindings:", "I/O Tensors:", "&&&&")):
        return False
    state.named_listing.append(Layer(len(state.named_listing), text[:4000], line=message.line, column=message.column))
    return True


def _tensor(fields: str) -> Tensor:
    dims, element, layout = _DIMENSIONS.search(fields), _TYPE.search(fields), _FORMAT.search(fields)
    return described_tensor(
        _TENSOR_NAME_END.split(fields, maxsplit=1)[0],
        dimensions(dims[1]) if dims else [],
        element[1] if element else "",
        layout[1].strip() if layout else "",
    )


@RULES.starting("Name: ", r"(.*?), LayerType: ([^,]*)(.*)")
def _detailed_row(state: RunState, match: Match, message: Message) -> None:
    fields, _, metadata = match[4].partition(", Metadata:")
    inputs, _, outputs = fields.partition(", Outputs: [")
    layer = Layer(len(state.detailed_listing), match[2], match[3], line=message.line, column=message.column)
    layer.inputs = [_tensor(text) for text in _TENSOR.findall(inputs.partition(", Constants: [")[0])]
    layer.outputs = [_tensor(text) for text in _TENSOR.findall(outputs)]
    layer.onnx_nodes = onnx_nodes_in(metadata)
    if kernel := _TACTIC_NAME.search(outputs):
        layer.tactic_name = kernel[1] or None
    if value := _TACTIC_VALUE.search(outputs):
        layer.tactic_id = tactic_id(value[1])
    state.detailed_listing.append(layer)


@RULES.starting("Name: ", r"(.*?, IOMode: (Input|Output).*)")
def _io_tensor(state: RunState, match: Match, message: Message) -> None:
    add_tensor(state.run.inputs if match[3] == "Input" else state.run.outputs, _tensor(match[2]))


@RULES.starting(
    "Layer: ",
    rf"(.+?) (?:Weights: ({INTEGER}) )?Host ?Persistent: ({INTEGER})(?: bytes)? Device ?Persistent: ({INTEGER})"
    rf"(?:(?: bytes)? Scratch Memory: ({INTEGER}))?",
)
def _layer_memory(state: RunState, match: Match, message: Message) -> None:
    state.engine.layer_memory[match[2]] = tuple(int(size) if size else None for size in match.groups()[2:])


@RULES.starting(tuple(_MEMORY_FIELDS), f"({INTEGER})")
def _memory_total(state: RunState, match: Match, message: Message) -> None:
    # The last one counts: 8.x first prints the activation memory before it is optimised.
    setattr(state.engine.memory, _MEMORY_FIELDS[match[1]], int(match[2]))
    if state.tuning.numbered_runners:
        # These versions write nothing after it.
        state.reach(Stage.GENERATED)


@RULES.starting("[MemUsageStats] Peak memory usage", rf"[^:]*: CPU ({INTEGER}) MiB, GPU ({INTEGER}) MiB")
def _peak_memory(state: RunState, match: Match, message: Message) -> None:
    memory = state.run.memory
    memory.peak_cpu_bytes, memory.peak_gpu_bytes = byte_count(match[2], MIB), byte_count(match[3], MIB)
    if state.stage == Stage.GENERATED:
        state.reach(Stage.BUILT)


@RULES.starting("Created engine with size: ", rf"({NUMBER}) MiB")
def _engine_size(state: RunState, match: Match, message: Message) -> None:
    state.run.memory.engine_bytes = byte_count(match[2], MIB)
