"""Finds malformed nodes that kill the parser instead of being reported by it."""

from collections.abc import Iterator

from engine_service.graph.preflight.context import Context
from engine_service.graph.preflight.faults import Fault
from engine_service.graph.preflight.nodes import Node

_HINT = "The file is invalid ONNX. Export the model again, or undo the tool that rewrote this node."


def check_malformed_nodes(context: Context) -> Iterator[Fault]:
    for node in context.nodes_of(*_RULES):
        if cause := _RULES[node.operator](node):
            yield Fault(node, "malformed-node", "error" if node.is_imported else "warning", cause, _HINT)


def _block_size(node: Node) -> str | None:
    size = node.attribute("blocksize", 1)
    return f"blocksize is {size}, but must be positive" if size < 1 else None


def _top_k(node: Node) -> str | None:
    k = node.constant(1)
    return f"K holds {k.size} numbers, but must hold exactly one" if k is not None and k.size != 1 else None


def _loop(node: Node) -> str | None:
    body = node.attribute("body")
    carried = max(len(node.proto.input) - 2, 0)
    if body is not None and (len(body.input) < carried + 2 or len(body.output) < carried + 1):
        return (
            f"its body has {len(body.input)} inputs and {len(body.output)} outputs, "
            f"but needs at least {carried + 2} and {carried + 1}"
        )
    return None


_RULES = {"DepthToSpace": _block_size, "SpaceToDepth": _block_size, "TopK": _top_k, "Loop": _loop}
