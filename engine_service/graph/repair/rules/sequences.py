"""Replaces sequences whose members are known at build time, or that a loop fills, by plain tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
import onnx_ir as ir

from engine_service.graph.repair.rewrite import Results, Rewrite, Value, attribute_of, known, producer, require

_MOST_MEMBERS = 4096


@dataclass
class _Sequence:
    member: Callable[[int], Value]
    length: int | None
    """Unknown after a split along a dynamic axis; members can still be read from the front."""

    def members(self) -> list[Callable[[], Value]]:
        """Returns a maker for each member, so that only those which are read get nodes."""
        require(known(self.length) <= _MOST_MEMBERS)
        return [partial(self.member, index) for index in range(known(self.length))]


def _position(rewrite: Rewrite, node: ir.Node, index: int, default: int) -> int:
    tensor = node.inputs[index] if index < len(node.inputs) else None
    return default if tensor is None else int(known(rewrite.value(tensor)).flat[0])


def _sequence(rewrite: Rewrite, tensor: Value | None) -> _Sequence:
    """Follows a sequence back to where it began, and replays what was inserted and erased since."""
    changes = []
    while change := producer(tensor, "SequenceInsert", "SequenceErase", "Identity"):
        changes += [] if change.op_type == "Identity" else [change]
        tensor = change.inputs[0]
    start = known(producer(tensor, "SplitToSequence", "SequenceConstruct", "SequenceEmpty"))
    if start.op_type == "SplitToSequence":
        sequence = _split(rewrite, start)
    else:
        sequence = _Sequence(lambda index: known(start.inputs[index]), len(start.inputs))
    if not changes:
        return sequence
    members = sequence.members()
    for change in reversed(changes):
        if change.op_type == "SequenceInsert":
            members.insert(_position(rewrite, change, 2, len(members)), partial(known, change.inputs[1]))
        else:
            del members[_position(rewrite, change, 1, -1)]
    return _Sequence(lambda index: members[index](), len(members))


def _split(rewrite: Rewrite, node: ir.Node) -> _Sequence:
    whole, split = known(node.inputs[0]), node.inputs[1] if len(node.inputs) > 1 else None
    axis, sizes = attribute_of(node, "axis", 0), np.array(1) if split is None else known(rewrite.value(split))
    require(sizes.ndim or sizes >= 1)
    starts = [0, *accumulate(sizes.tolist())] if sizes.ndim else None

    @cache
    def member(index: int) -> Value:
        if split is None and not attribute_of(node, "keepdims", 1):
            return rewrite.add("Gather", whole, index, axis=axis)
        start, end = starts[index : index + 2] if starts else (index * int(sizes), (index + 1) * int(sizes))
        return rewrite.cut(whole, axis, start, end)

    shape = rewrite.workspace.inference.shape(str(whole.name))
    extent = shape[axis] if shape else None
    return _Sequence(member, len(sizes) if starts else None if extent is None else -(-extent // int(sizes)))


def length(rewrite: Rewrite) -> Results:
    return [rewrite.constant(np.int64(known(_sequence(rewrite, rewrite.node.inputs[0]).length)))]


def member_at(rewrite: Rewrite) -> Results:
    sequence, position = _sequence(rewrite, rewrite.node.inputs[0]), _position(rewrite, rewrite.node, 1, 0)
    position += known(sequence.length) if position < 0 else 0
    require(position >= 0 and (sequence.length is None or position < sequence.length))
    return [sequence.member(position)]


def member_of_split(rewrite: Rewrite) -> Results:
    """Picks one slice at a position that is known only at run time, as a loop over `unbind` does."""
    split = known(producer(rewrite.node.inputs[0], "SplitToSequence"))
    require(len(split.inputs) == 1)
    position = rewrite.add("Reshape", rewrite.node.inputs[1], [1] if attribute_of(split, "keepdims", 1) else [])
    return [rewrite.add("Gather", split.inputs[0], position, axis=attribute_of(split, "axis", 0))]


def concatenation(rewrite: Rewrite) -> Results:
    members, axis = [make() for make in _sequence(rewrite, rewrite.node.inputs[0]).members()], rewrite.attribute("axis")
    if rewrite.attribute("new_axis"):
        members = [rewrite.add("Unsqueeze", member, [axis]) for member in members]
    return [rewrite.add("Concat", *members, axis=axis)]


def filled_in_loop(rewrite: Rewrite) -> Results:
    """Makes a scan output of a sequence that starts empty, gains one tensor on each turn, and is then joined."""
    sequence = known(rewrite.node.inputs[0])
    loop, index = known(producer(sequence, "Loop")), known(sequence.index())
    body: ir.Graph = attribute_of(loop, "body")
    insert = known(producer(_before_identities(body.outputs[index + 1]), "SequenceInsert"))
    require(producer(loop.inputs[index + 2], "SequenceEmpty") and len(insert.inputs) == 2)
    require(insert.inputs[0] is body.inputs[index + 2] and not sequence.is_graph_output())
    require(all(len(each.uses()) <= 1 for each in (sequence, body.inputs[index + 2], insert.outputs[0])))
    member, is_stacked = known(insert.inputs[1]), rewrite.attribute("new_axis", 0)
    rank = rewrite.rank(member)
    axis = rewrite.attribute("axis") % (rank + is_stacked)
    require(is_stacked or rewrite.shape(member)[axis] is not None)  # members of different lengths cannot be scanned

    joined = stack = Value(name=rewrite.new_name("stack"))
    rewrite.workspace.inference.stack(str(stack.name), str(member.name))
    if axis:
        joined = rewrite.add("Transpose", stack, perm=[*range(1, axis + 1), 0, *range(axis + 1, rank + 1)])
    if not is_stacked:
        after = [rewrite.size(joined, each) for each in range(axis + 2, rank + 1)]
        joined = rewrite.add("Reshape", joined, rewrite.vector(*[0] * axis, -1, *after))
    result = rewrite.add("Identity", joined)
    _scan_instead(loop, index, member, stack)
    return [result]


def _before_identities(tensor: Value | None) -> Value | None:
    while identity := producer(tensor, "Identity"):
        tensor = identity.inputs[0]
    return tensor


def _scan_instead(loop: ir.Node, index: int, member: Value, stack: Value) -> None:
    """Replaces the loop by one that lacks the state at `index`, and scans `member` into `stack`."""
    body: ir.Graph = attribute_of(loop, "body")
    scanned = ir.node("Identity", [member], name=f"{stack.name}/member", outputs=[Value(name=f"{stack.name}/member")])
    body.append(scanned)
    body.outputs.append(scanned.outputs[0])
    last: Any = body.outputs.pop(index + 1)
    while last.producer() is not None:
        last, unread = last.producer().inputs[0], last.producer()
        body.remove(unread, safe=True)
    body.inputs.pop(index + 2)
    kept = [output for output in loop.outputs if output.index() != index]
    outputs = [Value(name=output.name, type=output.type, shape=output.shape) for output in kept]
    inputs = [*loop.inputs[: index + 2], *loop.inputs[index + 3 :]]
    known(loop.graph).insert_before(
        loop, ir.node("Loop", inputs, {"body": body}, name=loop.name, outputs=[*outputs, stack])
    )
    ir.convenience.replace_all_uses_with(kept, outputs, replace_graph_outputs=True)
