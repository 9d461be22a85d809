"""Folds the inputs that the parser needs as constants, and nothing else."""

from engine_service.findings.wording import some
from engine_service.graph.contracts import Repair
from engine_service.graph.repair.catalog import CONSTANT_INPUTS
from engine_service.graph.repair.editor import GraphEditor, node_name, optional_input
from engine_service.graph.repair.evaluation import Evaluator


def repair(editor: GraphEditor) -> Repair | None:
    evaluator, folded = Evaluator(editor), {}
    for node in editor.graph.nodes:
        for index in CONSTANT_INPUTS.get(node.op, ()):
            tensor = optional_input(node, index)
            is_computed = tensor is not None and tensor.inputs and tensor.inputs[0].op != "Constant"
            if is_computed and (value := evaluator.value(tensor)) is not None:
                editor.working_on(node.name or node.op)
                node.inputs[index] = editor.constant(value)
                folded[node_name(node)] = f"{node_name(node)} ({node.op})"
    if not folded:
        return None
    message = f"Folded computed inputs that must be constant, for {some(list(folded.values()), 8)}."
    return Repair(code="constants-folded", message=message, nodes=list(folded))
