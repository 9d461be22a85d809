"""Turns a draft into its run, once its last message has been read."""

import re
from dataclasses import fields

from engine_service.buildlog.complaints import close_error
from engine_service.buildlog.draft import Draft, EngineDraft, Stage
from engine_service.buildlog.layers import finish_layers
from engine_service.buildlog.report import ErrorMessage, LayerTuning, Memory, Outcome, Run, Tensor
from engine_service.buildlog.tactics import seconds_between

_COSTS_ONE_TACTIC = re.compile(r"Skipping tactic|Tactic Device request")
_LAYER_IN_ERROR = re.compile(r"\bI\w+Layer (\S+?):? |Error \((\S+): |failed\. (\S+) has no ")
_HELPER_SUFFIX = re.compile(r"_(?:Output|Input)Layer\w*$")
_OPERATION_IN_ERROR = re.compile(r"\b([A-Z]\w+) operation")


def finish(draft: Draft) -> Run:
    run, engine = draft.run, draft.kept_engine or draft.engine
    close_error(draft)
    for error in run.errors:
        error.survived = error.survived or bool(_COSTS_ONE_TACTIC.search(error.text))
        if not error.layer_type and error.layer_name:
            error.layer_type = draft.operators.get(error.layer_name)
    if draft.stage == Stage.SETUP and (draft.loading or draft.loaded):
        run.kind = "load"
    run.outcome = _outcome(draft)
    if draft.stage < Stage.GENERATED:
        run.stopped_at = _activity(draft)
    run.passes, run.fusions = engine.passes, engine.fusions
    run.verbose = run.verbose or bool(run.counts.tactic_timings or run.counts.choices or draft.brief_listing)
    for size in fields(Memory):
        if (value := getattr(engine.memory, size.name)) is not None:
            setattr(run.memory, size.name, value)
    finish_layers(draft, engine)
    run.counts.layers = len(run.layers)
    _place(draft, engine)
    _time(draft)
    _name_nodes(draft)
    if not (run.inputs or run.outputs):
        run.inputs, run.outputs = loose_ends(run)
    run.warnings.sort(key=lambda group: -group.count)
    return run


def loose_ends(run: Run) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that no layer produces, and those that no layer consumes."""
    if any("_myl" in layer.name for layer in run.layers):
        return [], []  # Compiler kernels rename the tensors between them, so loose ends prove nothing.
    consumed = {tensor.name: tensor for layer in run.layers for tensor in layer.inputs}
    produced = {tensor.name: tensor for layer in run.layers for tensor in layer.outputs}
    return (
        [tensor for name, tensor in consumed.items() if name not in produced],
        [tensor for name, tensor in produced.items() if name not in consumed],
    )


def _outcome(draft: Draft) -> Outcome:
    if draft.verdict:
        return draft.verdict
    if any(_is_fatal(error, draft) for error in draft.run.errors):
        return "failed"
    if draft.stage == Stage.BUILT or (draft.stage == Stage.GENERATED and not draft.framed):
        return "succeeded"
    if draft.run.kind == "load":
        return "succeeded" if draft.loaded or not draft.framed else "incomplete"
    # Before 8.0, a log that is not verbose ends with the count of inputs and outputs.
    old_and_quiet = not (draft.reports_memory_use or draft.run.verbose or draft.framed or draft.run.options)
    return "succeeded" if (draft.counted_bindings and old_and_quiet) or draft.run.performance else "incomplete"


def _activity(draft: Draft) -> str | None:
    if draft.node:
        return f"parsing node {draft.node[0]} ({draft.node[1]})"
    if draft.calibrating:
        return "calibrating"
    if draft.tuning.contest and draft.tuning.contest.layer_name:
        return f"timing layer {draft.tuning.contest.layer_name}"
    return (None, "parsing the model", "optimising the graph", "choosing and compiling tactics")[draft.stage]


def _is_fatal(error: ErrorMessage, draft: Draft) -> bool:
    if error.survived:
        return False
    if draft.run.tool == "trtexec":
        return True  # It would have gone on to print PASSED.
    if error.stage == "built":
        return draft.stage == Stage.GENERATED and error.origin != "console"
    return error.origin != "tool" or draft.gave_up or error.stage == "loading"


def _place(draft: Draft, engine: EngineDraft) -> None:
    reasons = dict(draft.dla_reasons)
    for placement in engine.placements:
        if placement.device == "GPU" and (fallback := reasons.pop(placement.layer_name, None)):
            placement.reason, placement.line, placement.column = fallback.reason, fallback.line, fallback.column
    # The rest were fused into other layers, or the log has no placement list.
    draft.run.placements = engine.placements + list(reasons.values())


def _time(draft: Draft) -> None:
    run, tuning = draft.run, draft.tuning
    totals_s: dict[str, float] = {}
    for name, time_s in (tuning.stated_s or tuning.clocked_s).items():
        name = "(reformats)" if not name or name.startswith("Optimizer Reformat") else name
        totals_s[name] = totals_s.get(name, 0.0) + time_s
    run.tuning = [LayerTuning(name, round(time_s, 6), not tuning.stated_s) for name, time_s in totals_s.items()]
    run.tuning.sort(key=lambda entry: -entry.time_s)
    if run.build_time_s is None and draft.stage >= Stage.GENERATED:
        run.build_time_s = next((phase.time_s for phase in run.phases if phase.name == "engine-generation"), None)
        if run.build_time_s is None and run.started_at and draft.built_at:
            run.build_time_s = seconds_between(run.started_at, draft.built_at)


def _name_nodes(draft: Draft) -> None:
    """The builder's errors name its own layers; people know the ONNX nodes that those came from."""
    for error in draft.run.errors:
        if error.layer_name or error.survived:
            continue
        named = ("".join(groups) for groups in _LAYER_IN_ERROR.findall(error.text))
        nodes = [node for name in named for node in [*draft.origins.get(name, []), _HELPER_SUFFIX.sub("", name)]]
        if operation := _OPERATION_IN_ERROR.search(error.text):
            same_operator = [node for node, operator in draft.operators.items() if operator == operation[1]]
            nodes += same_operator if len(same_operator) == 1 else []
        if node := next((node for node in nodes if node and node in draft.operators), None):
            error.layer_name, error.layer_type = node, draft.operators[node]
