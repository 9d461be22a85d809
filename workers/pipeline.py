"""The steps from an assignment to an engine on the worker's disk."""

from pathlib import Path
from typing import Any

from engine_service.children.exchange import ChildDied
from engine_service.errors import ServiceError
from engine_service.files import file_sha256
from engine_service.graph.contracts import Preparation
from engine_service.wire.manifest import EngineFacts
from engine_service.wire.names import OUTPUT_FILENAMES
from engine_service.wire.work import StoredEngine
from workers.measurement import measure_engine, reason_not_to_measure
from workers.model_cache import ModelCache
from workers.preparation import needs_preparation, prepare
from workers.shared_timing_cache import SharedTimingCache
from workers.workbench import BuilderRefused, Workbench


def run_pipeline(bench: Workbench, models: ModelCache) -> None:
    _require_unchanged_plugins(bench)
    bench.lease.show_phase("Fetching the model")
    with models.fetch(bench.client.assignment, bench.download) as model_path:
        _build_and_measure(bench, model_path)


def _build_and_measure(bench: Workbench, model_path: Path) -> None:
    assignment = bench.client.assignment
    for option, file in assignment.input_files.items():
        bench.fetch_input(option, file)
    bench.report.checked_samples = assignment.options.check_accuracy and "samples" in assignment.input_files
    if assignment.stored_engine and _check_stored_engine(bench, model_path, assignment.stored_engine):
        return
    timing_cache = SharedTimingCache(bench)
    # The builder judges the model as it is first, so that nothing is repaired without need.
    try:
        preparation = _prepare_and_build(bench, model_path, timing_cache, repair=False)
    except BuilderRefused as refusal:
        if not assignment.repairable:
            raise
        bench.say(f"Refused as it is ({refusal.problem.code}); trying the repairs that fit.")
        preparation = _prepare_and_build(bench, model_path, timing_cache, repair=True)
    timing_cache.contribute()
    measure_engine(bench, model_path, preparation)
    bench.offer("engine")
    bench.report.outcome = "succeeded"


def _check_stored_engine(bench: Workbench, model_path: Path, stored: StoredEngine) -> bool:
    """Runs this request's checks on an engine that an earlier one built. Returns False if it cannot be fetched."""
    bench.report.engine = stored.facts.model_copy(update={"check": "It was stored by an earlier build."})
    measures = reason_not_to_measure(bench) is None
    try:
        if measures:
            bench.download(stored.file, bench.children.scratch_dir / "engine")
    except ServiceError as error:
        if error.problem.code not in ("not-found", "blob-damaged"):
            raise
        return False
    bench.say(f"The engine {stored.file.sha256} is stored already, so only its checks are run.")
    preparation = prepare(bench, model_path, repair=stored.was_repaired, export_batches=measures)
    bench.report.repairs, bench.report.accuracy = preparation.repairs, preparation.accuracy
    bench.record(preparation.findings)
    measure_engine(bench, model_path, preparation)
    bench.report.outcome, bench.report.reused_engine = "succeeded", True
    return True


def _require_unchanged_plugins(bench: Workbench) -> None:
    """Their hashes are part of the target, and so of the cache key."""
    options, installation = bench.client.assignment.options, bench.installation
    for name in {*options.plugins, *options.embed_plugins}:
        if file_sha256(installation.plugin_paths[name]) != installation.target.plugins[name].sha256:
            message = f"The plugin library {name} has changed since the worker announced it."
            raise ServiceError("builder-changed", message, "Restart the worker, and submit the build again.")


def _prepare_and_build(
    bench: Workbench, model_path: Path, timing_cache: SharedTimingCache, *, repair: bool
) -> Preparation | None:
    options, target = bench.client.assignment.options, bench.installation.target
    bench.outputs.clear()
    bench.report.findings.clear()
    preparation = None
    if repair or needs_preparation(options, target):
        calibrates = "int8" in options.precision and options.samples and not target.is_strongly_typed(options)
        export_batches = bool(calibrates) or reason_not_to_measure(bench) is None
        preparation = prepare(bench, model_path, repair=repair, export_batches=export_batches)
        _keep(bench, preparation)
    prepared = preparation or Preparation(model_path=None)
    details: dict[str, Any] = prepared.model_dump(mode="json", include={"fp32_nodes", "batches"}) | {
        "model_path": str(prepared.model_path or model_path),
        "pins": [pin.model_dump() for pin in bench.client.assignment.pins],
    }
    timing_cache.fetch()
    try:
        answer = bench.ask_builder("build", **details)
    except ChildDied as died:
        if not timing_cache.drop_if_to_blame(died):
            raise
        answer = bench.ask_builder("build", **details)
    bench.report.engine = EngineFacts.model_validate(answer)
    bench.engine_sha256 = answer["sha256"]
    timing_cache.record_use(answer)
    bench.offer("calibration-cache")
    return preparation


def _keep(bench: Workbench, preparation: Preparation) -> None:
    bench.report.repairs, bench.report.accuracy = preparation.repairs, preparation.accuracy
    if preparation.model_path:
        bench.outputs["prepared-model"] = preparation.model_path
        if (data_path := preparation.model_path.with_name(OUTPUT_FILENAMES["prepared-data"])).exists():
            bench.outputs["prepared-data"] = data_path
    bench.record(preparation.findings)
