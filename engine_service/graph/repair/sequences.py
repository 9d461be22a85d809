"""Replaces sequences whose members are known at build time by plain tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import numpy as np

from engine_service.findings.wording import some
from engine_service.graph.contracts import Repair
from engine_service.graph.repair.constants import Evaluator
from engine_service.graph.repair.editor import GraphEditor, Node, Tensor, node_name, optional_input

_MOST_MEMBERS = 4096


@dataclass
class _Sequence:
    member: Callable[[int], Tensor]
    length: int | None
    """Unknown after a split along a dynamic axis; members can still be read from the front."""
    makers: list[Node]

    def members(self) -> list[Tensor] | None:
        return (
            None if self.length is None or self.length > _MOST_MEMBERS else list(map(self.member, range(self.length)))
        )


def repair(editor: GraphEditor) -> Repair | None:
    evaluator = Evaluator(editor)
    sequences: dict[str, _Sequence] = {}
    replaced: dict[str, str] = {}
    for node in [node for node in editor.graph.nodes if "Sequence" in node.op and node.outputs]:
        editor.working_on(node.name or node.op)
        source = sequences.get(node.inputs[0].name) if node.inputs else None
        if made := _make(editor, evaluator, node, source):
            sequences[node.outputs[0].name] = made
        elif source and (result := _read(editor, evaluator, node, source)) is not None:
            replaced |= {node_name(each): each.op for each in (*source.makers, node) if each.outputs}
            editor.replace(node, [result])
    if not replaced:
        return None
    operators = ", ".join(dict.fromkeys(replaced.values()))
    message = f"Replaced fixed sequence operators ({operators}) by plain tensors: {some(list(replaced), 8)}."
    return Repair(code="sequences-replaced", message=message, nodes=list(replaced))


def _position(evaluator: Evaluator, node: Node, index: int, default: int | None = None) -> int | None:
    tensor = optional_input(node, index)
    if tensor is None:
        return default
    value = evaluator.value(tensor)
    return int(value.item()) if value is not None and value.size == 1 else None


def _make(editor: GraphEditor, evaluator: Evaluator, node: Node, source: _Sequence | None) -> _Sequence | None:
    if node.op == "SplitToSequence":
        return _split(editor, evaluator, node)
    if node.op in ("SequenceConstruct", "SequenceEmpty"):
        return _Sequence(list(node.inputs).__getitem__, len(node.inputs), [node])
    if node.op not in ("SequenceInsert", "SequenceErase") or source is None or (members := source.members()) is None:
        return None
    is_insert = node.op == "SequenceInsert"
    position = _position(evaluator, node, 2, len(members)) if is_insert else _position(evaluator, node, 1, -1)
    if position is None or not -len(members) <= position < len(members) + is_insert:
        return None
    if is_insert:
        members.insert(position, node.inputs[1])
    else:
        del members[position]
    return _Sequence(members.__getitem__, len(members), [*source.makers, node])


def _split(editor: GraphEditor, evaluator: Evaluator, node: Node) -> _Sequence | None:
    whole, axis, split = node.inputs[0], node.attrs.get("axis", 0), optional_input(node, 1)
    sizes = np.array(1) if split is None else evaluator.value(split)
    if sizes is None or (sizes.ndim == 0 and sizes < 1):
        return None
    shape = editor.shape(whole)
    extent = shape[axis] if shape and -len(shape) <= axis < len(shape) else None
    starts = [0, *accumulate(sizes.tolist())] if sizes.ndim else None

    @cache
    def member(index: int) -> Tensor:
        if split is None and not node.attrs.get("keepdims", 1):
            return editor.add("Gather", whole, editor.constant(index, np.int64), axis=axis)
        start, end = starts[index : index + 2] if starts else (index * int(sizes), (index + 1) * int(sizes))
        return editor.add("Slice", whole, *(editor.constant([bound], np.int64) for bound in (start, end, axis)))

    return _Sequence(member, len(sizes) if starts else None if extent is None else -(-extent // int(sizes)), [node])


def _read(editor: GraphEditor, evaluator: Evaluator, node: Node, source: _Sequence) -> Tensor | None:
    if node.op == "SequenceLength" and source.length is not None:
        return editor.constant(source.length, np.int64)
    if node.op == "SequenceAt" and (position := _position(evaluator, node, 1)) is not None:
        if source.length is None:
            return source.member(position) if position >= 0 else None
        return source.member(position % source.length) if -source.length <= position < source.length else None
    if node.op == "ConcatFromSequence" and (members := source.members()):
        if node.attrs.get("new_axis", 0):
            members = [editor.along_axes("Unsqueeze", member, [node.attrs["axis"]]) for member in members]
        return editor.add("Concat", *members, axis=node.attrs["axis"])
    return None
