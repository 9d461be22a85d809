"""Checks that the graph is well formed: its wiring, and the nodes that would kill the parser."""

from collections import Counter
from collections.abc import Iterator

from engine_service.errors import Evidence, Finding
from engine_service.graph.preflight.context import Context
from engine_service.graph.preflight.nodes import Fault, Node, as_findings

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


_HINT = "The file is invalid ONNX. Export the model again, or undo the tool that edited it."


def check_wiring(context: Context) -> Iterator[Finding]:
    graph = context.model.graph
    makers = Counter(name for node in graph.node for name in node.output if name)
    known = {"", *makers, *(value.name for value in graph.input), *(tensor.name for tensor in graph.initializer)}
    known |= {sparse.values.name for sparse in graph.sparse_initializer}
    if not graph.output:
        yield Finding("invalid-graph", "error", "The model has no outputs.", "Name them with --cut-outputs.")
    for name in (value.name for value in graph.output if value.name not in known):
        message = f"Nothing in the model makes its output {name}."
        yield Finding("invalid-graph", "error", message, _HINT, [Evidence(message, subject=str(name))])
    faults = []
    for node in (node for node in context.nodes if node.scope.parent is None):
        causes = [f"it reads {name}, which nothing makes" for name in node.proto.input if name not in known]
        causes += [f"more than one node makes {name}" for name in node.proto.output if makers[name] > 1]
        faults += [Fault(node, "invalid-graph", context.severity(), cause, _HINT) for cause in causes]
    yield from as_findings(faults)
