"""Applies the catalog's rules to the nodes that a target lacks, until nothing changes."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from onnx import ModelProto, NodeProto

from engine_service.findings.wording import some
from engine_service.graph.contracts import DECOMPOSED_ATTENTION, Repair
from engine_service.graph.model_files import WeightStore, copy_of
from engine_service.graph.precision.opsets import with_functions_inlined, with_opset
from engine_service.graph.preflight.context import Context
from engine_service.graph.preflight.data_types import check_casts, check_uint8_inputs
from engine_service.graph.preflight.limits import NO_FUSED_KERNEL, check_constant_inputs, check_limits
from engine_service.graph.preflight.nodes import Fault
from engine_service.graph.preflight.operators import check_operators
from engine_service.graph.preflight.precision import check_quantization
from engine_service.graph.queries import STANDARD_DOMAINS
from engine_service.graph.structure import name_nodes, normalise

if TYPE_CHECKING:  # onnx-ir is loaded only for a model that needs it
    from engine_service.graph.repair.catalog import RepairKind, Rule

MENDABLE_CHECKS = {
    "operators": check_operators,
    "operator limits": check_limits,
    "constant inputs": check_constant_inputs,
    "casts": check_casts,
    "UINT8 inputs": check_uint8_inputs,
    "quantization": check_quantization,
}
_MOST_ROUNDS = 16


@dataclass
class Lowering:
    context: Context
    """With the repaired model."""
    repairs: list[Repair] = field(default_factory=list)
    origins: dict[str, str] = field(default_factory=dict)
    """For each new node, the name of the one that it stands for."""
    is_needed: bool = False
    """The builder is sure to refuse the model as it is, or to misread it."""
    faults_before: list[Fault] = field(default_factory=list)
    remaining: list[Fault] = field(default_factory=list)
    """What no rule mends, told of the nodes that the user knows."""


def lower(context: Context, store: WeightStore | None = None, refused: Collection[str] = ()) -> Lowering:
    """Returns the repaired model, and leaves the given one alone. `refused` has operators that the builder named."""
    first = _faults(context)
    lowering = Lowering(context)
    if any(_needs_a_rule(fault, context) for fault in first) or any(_nodes_among(context, refused)):
        lowering, first = _rewritten(context, store, refused) or (lowering, first)
    if any(node.operator == "Attention" for node in lowering.context.nodes) and context.can_decompose_attention:
        _leave_attention_to_the_builder(lowering, is_wanted=store is not None)
    _account(lowering, first)
    return lowering


def _faults(context: Context) -> list[Fault]:
    return [fault for check in MENDABLE_CHECKS.values() for fault in check(context)]


def _needs_a_rule(fault: Fault, context: Context) -> bool:
    return fault.cause != NO_FUSED_KERNEL or not context.can_decompose_attention


def _nodes_among(context: Context, operators: Collection[str]) -> Iterator[NodeProto]:
    return (node.proto for node in context.nodes if node.operator in operators)


def _rewritten(
    original: Context, store: WeightStore | None, refused: Collection[str]
) -> tuple[Lowering, list[Fault]] | None:
    """Returns the lowered model with the faults that it had before; or None if no rule fits."""
    model = with_functions_inlined(copy_of(original.model), keeping=original.plugin_operators)
    name_nodes(model, uniquely=True)
    normalise(model)
    context = replace(original, model=model)
    first, rounds = _faults(context), _Rounds(store)
    faults = first
    for _ in range(_MOST_ROUNDS):  # a rule may write a node that the target lacks too
        lacked = [fault.node.proto for fault in faults if _needs_a_rule(fault, context)]
        if (edited := rounds.run(context, [*lacked, *_nodes_among(context, refused)])) is None:
            break
        context = replace(context, model=edited)
        faults = _faults(context)
    return (Lowering(context, rounds.repairs(), rounds.origins), first) if rounds.mended else None


class _Rounds:
    """Goes through the graph once in each round, and remembers what each kind of repair has replaced."""

    def __init__(self, store: WeightStore | None) -> None:
        self._store = store
        self.origins: dict[str, str] = {}
        self.mended: dict[RepairKind, dict[str, str]] = defaultdict(dict)

    def run(self, context: Context, lacked: list[NodeProto]) -> ModelProto | None:
        """Returns the model after one round, or None if that changed nothing."""
        if not lacked:
            return None
        from engine_service.graph.repair.editor import GraphEditor

        rules = _RulesInForce({_operator(node.domain, node.op_type) for node in lacked}, context)
        editor = GraphEditor(with_opset(context.model, rules.wanted_opset), self._store)
        names, has_changed = {node.name for node in lacked}, False
        for node in editor.nodes():
            name, is_lacked = str(node.name), node.name in names
            for kind, rule in rules.for_node(_operator(node.domain, node.op_type), is_lacked):
                if (change := editor.rewrite(node, rule)) is not None:
                    added, removed = change
                    gone = [each for each in removed if each is node or each.name in names]
                    self.mended[kind] |= {
                        str(each.name): _operator(each.domain, each.op_type)
                        for each in gone
                        if each.name not in self.origins
                    }
                    origin = self.origins.get(name, name)
                    self.origins |= {str(each.name): origin for each in added if each.name != origin}
                    has_changed = True
                    break
        return editor.edited_model() if has_changed else None

    def repairs(self) -> list[Repair]:
        return [_repair(kind.code, kind.summary, nodes) for kind, nodes in self.mended.items() if nodes]


class _RulesInForce:
    def __init__(self, lacked_operators: set[str], context: Context) -> None:
        from engine_service.graph.repair.catalog import ANY_OPERATOR, CATALOG

        self._by_operator: dict[str, list[tuple[RepairKind, Rule]]] = defaultdict(list)
        for kind in (
            kind for kind in CATALOG if context.is_rtx or context.target.version_numbers >= kind.since_tensorrt
        ):
            for operators, rule in kind.rules:
                for operator in lacked_operators if ANY_OPERATOR in operators else operators:
                    self._by_operator[operator].append((kind, rule))
        self._everywhere = {kind for kind in CATALOG if not lacked_operators.isdisjoint(kind.also_for)}
        self.wanted_opset = max(kind.wants_opset for name in lacked_operators for kind, _ in self._by_operator[name])

    def for_node(self, operator: str, is_lacked: bool) -> list[tuple["RepairKind", "Rule"]]:
        return [(kind, rule) for kind, rule in self._by_operator[operator] if is_lacked or kind in self._everywhere]


def _operator(domain: str, name: str) -> str:
    return name if domain in STANDARD_DOMAINS else f"{domain}.{name}"


def _repair(code: str, summary: str, operators_by_node: dict[str, str]) -> Repair:
    nodes_by_operator: dict[str, list[str]] = defaultdict(list)
    for name, operator in operators_by_node.items():
        nodes_by_operator[operator].append(name)
    groups = [f"{operator} ({some(names, 4)})" for operator, names in nodes_by_operator.items()]
    return Repair(code=code, message=f"{summary}: {'; '.join(groups)}.", nodes=list(operators_by_node))


def _leave_attention_to_the_builder(lowering: Lowering, *, is_wanted: bool) -> None:
    """Records that the builder may split Attention itself. It still uses a fused kernel wherever it has one."""
    context = lowering.context
    if is_wanted or any(fault.cause == NO_FUSED_KERNEL for fault in check_limits(context)):
        summary = "Let the builder decompose attention where it has no fused kernel"
        nodes = {node.label: node.operator for node in context.nodes if node.operator == "Attention"}
        lowering.repairs.append(_repair(DECOMPOSED_ATTENTION, summary, nodes))


def _account(lowering: Lowering, first: list[Fault]) -> None:
    """Works out which faults remain. One in a node that a rule wrote is told as that of the node it stands for."""
    context, by_name = lowering.context, defaultdict(list)
    for fault in first:
        by_name[fault.node.proto.name].append(fault)
    remaining: dict[int, Fault] = {}
    for fault in _faults(context) if lowering.repairs else first:
        if _needs_a_rule(fault, context):
            origin = lowering.origins.get(fault.node.proto.name)
            remaining |= {id(each): each for each in (origin and by_name[origin]) or [fault]}
    lowering.faults_before, lowering.remaining = first, list(remaining.values())
    still = {(fault.node.proto.name, fault.cause) for fault in lowering.remaining}
    lowering.is_needed = bool(lowering.repairs) and any(
        fault.severity == "error" and (fault.node.proto.name, fault.cause) not in still for fault in first
    )
