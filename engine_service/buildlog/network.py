"""The network on its way to the tuner: parsing, inputs and outputs, plugins, passes, fusions and DLA placement."""

import re

from engine_service.buildlog.lifecycle import after_build, after_generation
from engine_service.buildlog.messages import Message
from engine_service.buildlog.report import Fusion, OptimizationPass, Placement, Tensor
from engine_service.buildlog.rules import Match, Rules, name_before
from engine_service.buildlog.run_state import RunState, Stage
from engine_service.buildlog.values import INTEGER, data_type, dimensions

RULES = Rules()

_MODEL_FIELDS = {
    "ONNX IR version:": "ir_version",
    "Opset version:": "opset",
    "Producer name:": "producer",
    "Producer version:": "producer_version",
}
_ONNX_LAYER = re.compile(r"\[ONNX Layer: ((?:[^\[\]]|\[[^\[\]]*\])+)\]")
_NODE_OUTPUT = re.compile(r"\[([^\[]+?) -> \(([-\d, ]*)\)(?:\[(\w+)\])?\]", re.ASCII)
_BINDING_ROW = re.compile(r"\d+ +(INPUT|OUTPUT) +k(\w+) +(\S+)(?: +([\dx]+))?")
_LAYER_TYPE = re.compile(r"([A-Z][A-Z_0-9]+): ")
_FALLBACK_NOTICE = re.compile(r"Switching|falling back to GPU|Splitting DLA subgraph")


def onnx_nodes_in(metadata: str) -> list[str]:
    return list(dict.fromkeys(_ONNX_LAYER.findall(metadata)))


def _after_parsing(state: RunState, message: Message) -> bool:
    if state.verdict:
        return True
    return not state.framed and (state.stage > Stage.PARSING or (state.gave_up and not state.loading))


def _is_second_model(state: RunState, message: Message) -> bool:
    if "file" in state.run.model and (state.pending_errors or state.stage > Stage.PARSING):
        return True
    # Old parsers print this header to standard output, where buffering can hold it until the build is over.
    return _after_parsing(state, message) and not (message.prefix.foreign and state.operators)


@RULES.starting("Input filename:", r" *(.*)", opens=_is_second_model, proof=False)
@RULES.starting("Input filename:", r" *(.*\.onnx.*)", opens=_is_second_model)
def _model_file(state: RunState, match: Match, message: Message) -> None:
    state.reach(Stage.PARSING)
    state.run.model["file"] = match[2].partition(" ONNX IR version")[0]


@RULES.starting(tuple(_MODEL_FIELDS), r" *(\S+)", proof=False)
def _model_field(state: RunState, match: Match, message: Message) -> None:
    state.run.model[_MODEL_FIELDS[match[1]]] = match[2]


@RULES.starting("UFFParser: ", opens=_after_parsing)
def _uff_node(state: RunState, match: Match, message: Message) -> None:
    state.reach(Stage.PARSING)


def add_tensor(tensors: list[Tensor], tensor: Tensor) -> None:
    """Records a tensor. Its first mention has the network's own shape, so later ones only add to it."""
    for known in tensors[:1000]:
        if known.name == tensor.name:
            known.dims = known.dims or tensor.dims
            known.type = known.type or tensor.type
            known.format = known.format or tensor.format
            return
    tensors.append(tensor)


@RULES.starting("Adding network input: ", r"(.+) with dtype: (\w+), dimensions: \(([^)]*)", opens=_after_parsing)
def _input(state: RunState, match: Match, message: Message) -> None:
    state.reach(Stage.PARSING)
    add_tensor(state.run.inputs, Tensor(match[2], dimensions(match[4]), data_type(match[3])))


@RULES.starting(
    ("Created input binding for ", "Created output binding for ", "Input binding for ", "Output binding for "),
    r"(.+) with dimensions ([\dx]*)(?: and type (\w+))?",
)
@RULES.starting(("TensorRT: input ", "TensorRT: output "), r'"([^"]+)" with shape ?\(([^)]*)\)(.{0,30})')
def _binding(state: RunState, match: Match, message: Message) -> None:
    tensors = state.run.inputs if "input" in match[1].lower() else state.run.outputs
    add_tensor(tensors, Tensor(match[2], dimensions(match[3]), data_type(match[4] or "")))


@RULES.starting(("[Implicit Engine Info]", "[FullDims Engine Info]"))
def _bindings_heading(state: RunState, match: Match, message: Message) -> None:
    state.block, state.loaded = "bindings", True


def read_binding_row(state: RunState, message: Message) -> bool:
    """Reads a row of DeepStream's "layers num" table, which lists tensors; False once it has ended."""
    row = _BINDING_ROW.match(message.text)
    if row:
        tensors = state.run.inputs if row[1] == "INPUT" else state.run.outputs
        add_tensor(tensors, Tensor(row[3], dimensions(row[4] or ""), data_type(row[2])))
    return bool(row)


@RULES.starting(("Parsing node: ", "Static check for parsing node: "), r"(.*?) ?\[(\w+)\]$")
def _node(state: RunState, match: Match, message: Message) -> None:
    state.reach(Stage.PARSING)
    # Static checks report their errors after the last node, so only parsing tells where an error belongs.
    state.node = (match[2], match[3]) if match[1] == "Parsing node: " else None
    state.operators[match[2]] = match[3]


@RULES.starting("Registering layer: ", r"(.+) for ONNX node: (.+)")
def _layer_origin(state: RunState, match: Match, message: Message) -> None:
    state.origins[match[2]] = [match[3]]


@RULES.starting("ForeignNode ", r"(.+) metadata: ?(.*)")
def _region_origin(state: RunState, match: Match, message: Message) -> None:
    state.origins[match[2]] = onnx_nodes_in(match[3])
    state.block, state.region_nodes = "metadata", state.origins[match[2]]


def read_metadata(state: RunState, message: Message) -> bool:
    """Reads a further line of a region's ONNX nodes, and returns False once they have ended."""
    if not message.text.startswith("[ONNX Layer: "):
        return False
    state.region_nodes += onnx_nodes_in(message.text)
    return True


@RULES.containing("] outputs: [")
def _node_outputs(state: RunState, match: Match, message: Message) -> None:
    outputs = message.text[match.end() - 1 :][:2000]
    state.node_outputs[outputs[1:].partition(" -> ")[0]] = outputs


@RULES.starting("Marking ", r".+ as output: (.+)")
def _output(state: RunState, match: Match, message: Message) -> None:
    name = match[2]
    # A node with several outputs is filed under its first, which was usually marked just before.
    for first in [name, *reversed(state.output_names[-8:])]:
        for output, dims, element in _NODE_OUTPUT.findall(state.node_outputs.get(first, "")):
            if output == name:
                add_tensor(state.run.outputs, Tensor(name, dimensions(dims), data_type(element)))
    add_tensor(state.run.outputs, Tensor(name))
    state.output_names.append(name)
    state.node = None


@RULES.starting("Successfully created plugin: ", r"(\S+)")
def _plugin(state: RunState, match: Match, message: Message) -> None:
    if match[2] not in state.run.plugins[:1000]:
        state.run.plugins.append(match[2])


@RULES.starting(("Registered plugin creator", "Plugin creator already", "Importing initializer", "Searching for input"))
@RULES.starting(("Registering tensor: ", "=============== Computing ", "Fastest Tactic: "))
def _routine(state: RunState, match: Match, message: Message) -> None:
    """Skips a frequent message that holds no facts, which spares the search for a phrase."""


@RULES.starting("Applying generic optimizations to the graph", opens=after_generation)
def _start_optimizing(state: RunState, match: Match, message: Message) -> None:
    state.reach(Stage.OPTIMIZING)


def _is_second_network(state: RunState, message: Message) -> bool:
    restarted = state.stage == Stage.TUNING and bool(state.tuning.contest) and not state.framed
    return restarted or after_generation(state, message) or (state.tuning.numbered_runners and not state.calibrating)


@RULES.starting("Original", rf": ({INTEGER}) layers", opens=_is_second_network)
def _original(state: RunState, match: Match, message: Message) -> None:
    state.reach(Stage.OPTIMIZING)
    state.run.verbose = True
    state.calibrating = False
    state.engine.passes.append(OptimizationPass("original", int(match[2])))


@RULES.starting("After ", rf"([\w -]{{1,60}}): ({INTEGER}) layers")
def _optimization_pass(state: RunState, match: Match, message: Message) -> None:
    state.reach(Stage.OPTIMIZING)
    state.engine.passes.append(OptimizationPass(match[2], int(match[3])))


def _add_fusion(state: RunState, kind: str | None, pair: str) -> None:
    first, found, second = pair.removeprefix("convolution weights from ").partition(" with ")
    if found:
        state.engine.fusions.append(Fusion(kind, first, second.removeprefix("activation ").removeprefix("scale ")))


@RULES.starting("Fusing ", r"(.+)", proof=False)
def _fusion(state: RunState, match: Match, message: Message) -> None:
    _add_fusion(state, None, match[2])


@RULES.containing(": Fusing ", r"(.+)")
def _named_fusion(state: RunState, match: Match, message: Message) -> None:
    _add_fusion(state, name_before(match), match[1])


@RULES.starting("Adding reformat layer: ", r"(.+)")
def _reformat(state: RunState, match: Match, message: Message) -> None:
    head, _, formats = match[2].rpartition(") from ")
    source, _, target = formats.partition(" to ")
    # The original tensor's name is in the last balanced parentheses, and may hold some itself.
    depth = 1
    for position in range(len(head) - 1, max(len(head) - 1000, -1), -1):
        depth += (head[position] == ")") - (head[position] == "(")
        if not depth:
            copy, tensor = head[:position].rstrip(), head[position + 1 :]
            before, after = (copy, tensor) if copy.startswith("Reformatted Output") else (tensor, copy)
            state.engine.tensor_formats.update({before: source, after: target})
            return


@RULES.starting("---------- Layers Running on ", opens=after_build)
def _placement_heading(state: RunState, match: Match, message: Message) -> None:
    state.reach(Stage.OPTIMIZING)


@RULES.starting(("[DlaLayer] ", "[GpuLayer] "), r"(.+)")
def _placement(state: RunState, match: Match, message: Message) -> None:
    typed = _LAYER_TYPE.match(match[2])
    name, layer_type = (match[2][typed.end() :], typed[1]) if typed else (match[2], None)
    device = match[1][1:4].upper()
    if device == "DLA":
        state.run.counts.dla_layers += 1
    else:
        state.run.counts.gpu_layers += 1
    state.engine.placements.append(Placement(name, device, layer_type, None, message.line, message.column))


@RULES.starting("Layer '", r"(.+)'(?: \((\w+)\))?: (.*?)\.? Switching this layer's device type to GPU")
@RULES.starting("Validation failed for DLA layer: ", r"(.+)\. Switching to GPU fallback()()")
@RULES.starting("Default DLA is enabled but layer ", r"(.+) is not (?:supported|running) on DLA()()")
@RULES.starting("Device type for layer ", r"(.+) is set to DLA.{0,80} GPU()()")
def _fallback(state: RunState, match: Match, message: Message) -> None:
    name, earlier = match[2], state.last_warning or ""
    # The real reason is a warning of its own, just before; this message only says "Unsupported".
    if "DLA" in earlier and not _FALLBACK_NOTICE.search(earlier):
        reason = earlier.removeprefix(f"{name}: ")
    else:
        reason = match[4] or ("DLA validation failed" if match[1].startswith("Validation") else "Unsupported on DLA")
    placement = Placement(name, "GPU", match[3] or None, reason.rstrip("."), message.line, message.column)
    state.dla_reasons.setdefault(name, placement)


@RULES.starting("DLA only supports FP16 and Int8 precision type", r"\. Switching (.+) device type to GPU")
def _precision_fallback(state: RunState, match: Match, message: Message) -> None:
    state.dla_reasons.setdefault(match[2], Placement(match[2], "GPU", None, match[1], message.line, message.column))
