"""The network on its way to the tuner: parsing, inputs and outputs, plugins, passes, fusions and DLA placement."""

import re

from engine_service.buildlog.draft import Draft, Stage
from engine_service.buildlog.lifecycle import after_build, after_generation
from engine_service.buildlog.messages import Message
from engine_service.buildlog.report import Fusion, OptimizationPass, Placement, Tensor
from engine_service.buildlog.rules import Match, Rules, name_before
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


def _after_parsing(draft: Draft, message: Message) -> bool:
    if draft.verdict:
        return True
    return not draft.framed and (draft.stage > Stage.PARSING or (draft.gave_up and not draft.loading))


def _is_second_model(draft: Draft, message: Message) -> bool:
    if "file" in draft.run.model and (draft.pending_errors or draft.stage > Stage.PARSING):
        return True
    # Old parsers print this header to standard output, where buffering can hold it until the build is over.
    return _after_parsing(draft, message) and not (message.prefix.foreign and draft.operators)


@RULES.starting("Input filename:", r" *(.*)", opens=_is_second_model, proof=False)
@RULES.starting("Input filename:", r" *(.*\.onnx.*)", opens=_is_second_model)
def _model_file(draft: Draft, match: Match, message: Message) -> None:
    draft.reach(Stage.PARSING)
    draft.run.model["file"] = match[2].partition(" ONNX IR version")[0]


@RULES.starting(tuple(_MODEL_FIELDS), r" *(\S+)", proof=False)
def _model_field(draft: Draft, match: Match, message: Message) -> None:
    draft.run.model[_MODEL_FIELDS[match[1]]] = match[2]


@RULES.starting("UFFParser: ", opens=_after_parsing)
def _uff_node(draft: Draft, match: Match, message: Message) -> None:
    draft.reach(Stage.PARSING)


def add_tensor(tensors: list[Tensor], tensor: Tensor) -> None:
    """Several messages may describe one tensor. The first has the network's own shape, so later ones only add."""
    for known in tensors[:1000]:
        if known.name == tensor.name:
            known.dims = known.dims or tensor.dims
            known.type = known.type or tensor.type
            known.format = known.format or tensor.format
            return
    tensors.append(tensor)


@RULES.starting("Adding network input: ", r"(.+) with dtype: (\w+), dimensions: \(([^)]*)", opens=_after_parsing)
def _input(draft: Draft, match: Match, message: Message) -> None:
    draft.reach(Stage.PARSING)
    add_tensor(draft.run.inputs, Tensor(match[2], dimensions(match[4]), data_type(match[3])))


@RULES.starting(
    ("Created input binding for ", "Created output binding for ", "Input binding for ", "Output binding for "),
    r"(.+) with dimensions ([\dx]*)(?: and type (\w+))?",
)
@RULES.starting(("TensorRT: input ", "TensorRT: output "), r'"([^"]+)" with shape ?\(([^)]*)\)(.{0,30})')
def _binding(draft: Draft, match: Match, message: Message) -> None:
    tensors = draft.run.inputs if "input" in match[1].lower() else draft.run.outputs
    add_tensor(tensors, Tensor(match[2], dimensions(match[3]), data_type(match[4] or "")))


@RULES.starting(("[Implicit Engine Info]", "[FullDims Engine Info]"))
def _bindings_heading(draft: Draft, match: Match, message: Message) -> None:
    draft.block, draft.loaded = "bindings", True


def read_binding_row(draft: Draft, message: Message) -> bool:
    """Reads a row of DeepStream's "layers num" table, which lists tensors; False once it has ended."""
    row = _BINDING_ROW.match(message.text)
    if row:
        tensors = draft.run.inputs if row[1] == "INPUT" else draft.run.outputs
        add_tensor(tensors, Tensor(row[3], dimensions(row[4] or ""), data_type(row[2])))
    return bool(row)


@RULES.starting(("Parsing node: ", "Static check for parsing node: "), r"(.*?) ?\[(\w+)\]$")
def _node(draft: Draft, match: Match, message: Message) -> None:
    draft.reach(Stage.PARSING)
    # Static checks report their errors after the last node, so only parsing tells where an error belongs.
    draft.node = (match[2], match[3]) if match[1] == "Parsing node: " else None
    draft.operators[match[2]] = match[3]


@RULES.starting("Registering layer: ", r"(.+) for ONNX node: (.+)")
def _layer_origin(draft: Draft, match: Match, message: Message) -> None:
    draft.origins[match[2]] = [match[3]]


@RULES.starting("ForeignNode ", r"(.+) metadata: ?(.*)")
def _region_origin(draft: Draft, match: Match, message: Message) -> None:
    draft.origins[match[2]] = onnx_nodes_in(match[3])
    draft.block, draft.region_nodes = "metadata", draft.origins[match[2]]


def read_metadata(draft: Draft, message: Message) -> bool:
    """A region's ONNX nodes may run over several lines; False once they have ended."""
    if not message.text.startswith("[ONNX Layer: "):
        return False
    draft.region_nodes += onnx_nodes_in(message.text)
    return True


@RULES.containing("] outputs: [")
def _node_outputs(draft: Draft, match: Match, message: Message) -> None:
    outputs = message.text[match.end() - 1 :][:2000]
    draft.node_outputs[outputs[1:].partition(" -> ")[0]] = outputs


@RULES.starting("Marking ", r".+ as output: (.+)")
def _output(draft: Draft, match: Match, message: Message) -> None:
    name = match[2]
    # A node with several outputs is filed under its first, which was usually marked just before.
    for first in [name, *reversed(draft.output_names[-8:])]:
        for output, dims, element in _NODE_OUTPUT.findall(draft.node_outputs.get(first, "")):
            if output == name:
                add_tensor(draft.run.outputs, Tensor(name, dimensions(dims), data_type(element)))
    add_tensor(draft.run.outputs, Tensor(name))
    draft.output_names.append(name)
    draft.node = None


@RULES.starting("Successfully created plugin: ", r"(\S+)")
def _plugin(draft: Draft, match: Match, message: Message) -> None:
    if match[2] not in draft.run.plugins[:1000]:
        draft.run.plugins.append(match[2])


@RULES.starting(("Registered plugin creator", "Plugin creator already", "Importing initializer", "Searching for input"))
@RULES.starting(("Registering tensor: ", "=============== Computing ", "Fastest Tactic: "))
def _routine(draft: Draft, match: Match, message: Message) -> None:
    """Frequent, and empty of facts; recognising them spares the search for a phrase."""


@RULES.starting("Applying generic optimizations to the graph", opens=after_generation)
def _start_optimizing(draft: Draft, match: Match, message: Message) -> None:
    draft.reach(Stage.OPTIMIZING)


def _is_second_network(draft: Draft, message: Message) -> bool:
    restarted = draft.stage == Stage.TUNING and bool(draft.tuning.contest) and not draft.framed
    return restarted or after_generation(draft, message) or (draft.tuning.numbered_runners and not draft.calibrating)


@RULES.starting("Original", rf": ({INTEGER}) layers", opens=_is_second_network)
def _original(draft: Draft, match: Match, message: Message) -> None:
    draft.reach(Stage.OPTIMIZING)
    draft.run.verbose = True
    draft.calibrating = False
    draft.engine.passes.append(OptimizationPass("original", int(match[2])))


@RULES.starting("After ", rf"([\w -]{{1,60}}): ({INTEGER}) layers")
def _optimization_pass(draft: Draft, match: Match, message: Message) -> None:
    draft.reach(Stage.OPTIMIZING)
    draft.engine.passes.append(OptimizationPass(match[2], int(match[3])))


def _add_fusion(draft: Draft, kind: str | None, pair: str) -> None:
    first, found, second = pair.removeprefix("convolution weights from ").partition(" with ")
    if found:
        draft.engine.fusions.append(Fusion(kind, first, second.removeprefix("activation ").removeprefix("scale ")))


@RULES.starting("Fusing ", r"(.+)", proof=False)
def _fusion(draft: Draft, match: Match, message: Message) -> None:
    _add_fusion(draft, None, match[2])


@RULES.containing(": Fusing ", r"(.+)")
def _named_fusion(draft: Draft, match: Match, message: Message) -> None:
    _add_fusion(draft, name_before(match), match[1])


@RULES.starting("Adding reformat layer: ", r"(.+)")
def _reformat(draft: Draft, match: Match, message: Message) -> None:
    head, _, formats = match[2].rpartition(") from ")
    source, _, target = formats.partition(" to ")
    # The original tensor's name is in the last balanced parentheses, and may hold some itself.
    depth = 1
    for position in range(len(head) - 1, max(len(head) - 1000, -1), -1):
        depth += (head[position] == ")") - (head[position] == "(")
        if not depth:
            copy, tensor = head[:position].rstrip(), head[position + 1 :]
            before, after = (copy, tensor) if copy.startswith("Reformatted Output") else (tensor, copy)
            draft.engine.tensor_formats.update({before: source, after: target})
            return


@RULES.starting("---------- Layers Running on ", opens=after_build)
def _placement_heading(draft: Draft, match: Match, message: Message) -> None:
    draft.reach(Stage.OPTIMIZING)


@RULES.starting(("[DlaLayer] ", "[GpuLayer] "), r"(.+)")
def _placement(draft: Draft, match: Match, message: Message) -> None:
    typed = _LAYER_TYPE.match(match[2])
    name, layer_type = (match[2][typed.end() :], typed[1]) if typed else (match[2], None)
    device = match[1][1:4].upper()
    if device == "DLA":
        draft.run.counts.dla_layers += 1
    else:
        draft.run.counts.gpu_layers += 1
    draft.engine.placements.append(Placement(name, device, layer_type, None, message.line, message.column))


@RULES.starting("Layer '", r"(.+)'(?: \((\w+)\))?: (.*?)\.? Switching this layer's device type to GPU")
@RULES.starting("Validation failed for DLA layer: ", r"(.+)\. Switching to GPU fallback()()")
@RULES.starting("Default DLA is enabled but layer ", r"(.+) is not (?:supported|running) on DLA()()")
@RULES.starting("Device type for layer ", r"(.+) is set to DLA.{0,80} GPU()()")
def _fallback(draft: Draft, match: Match, message: Message) -> None:
    name, earlier = match[2], draft.last_warning or ""
    # The real reason is a warning of its own, just before; this message only says "Unsupported".
    if "DLA" in earlier and not _FALLBACK_NOTICE.search(earlier):
        reason = earlier.removeprefix(f"{name}: ")
    else:
        reason = match[4] or ("DLA validation failed" if match[1].startswith("Validation") else "Unsupported on DLA")
    placement = Placement(name, "GPU", match[3] or None, reason.rstrip("."), message.line, message.column)
    draft.dla_reasons.setdefault(name, placement)


@RULES.starting("DLA only supports FP16 and Int8 precision type", r"\. Switching (.+) device type to GPU")
def _precision_fallback(draft: Draft, match: Match, message: Message) -> None:
    draft.dla_reasons.setdefault(match[2], Placement(match[2], "GPU", None, match[1], message.line, message.column))
