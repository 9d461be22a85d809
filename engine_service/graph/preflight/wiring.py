"""Checks that each tensor of the main graph is made exactly once, and that the graph has an output."""

from collections import Counter
from collections.abc import Iterator

from engine_service.errors import Evidence, Finding
from engine_service.graph.preflight.context import Context
from engine_service.graph.preflight.faults import Fault, as_findings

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
