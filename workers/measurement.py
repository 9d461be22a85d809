"""Checks and times a finished engine on its device. The engine is kept if only this fails."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine_service.children.exchange import ChildDied
from engine_service.errors import Finding, ServiceError
from engine_service.graph.accuracy.threshold import CHECK_IS_OFF
from engine_service.graph.contracts import Accuracy, EngineOutputsRequest, Preparation, Verdict
from engine_service.graph.tasks import run_task
from engine_service.wire.builds import Measurement
from engine_service.wire.work import MEASURING_IS_OFF
from workers.preparation import prepare
from workers.workbench import Workbench

_LONGEST_MEASUREMENT_S = 900


def reason_not_to_measure(bench: Workbench) -> str | None:
    options, device, facts = bench.client.assignment.options, bench.installation.device, bench.report.engine
    if device is None:
        return "this worker has no GPU"
    if not options.measure:
        return MEASURING_IS_OFF
    if options.dla_standalone:
        return "TensorRT cannot load a standalone DLA loadable"
    if options.runtime_platform != "same_as_build":
        return "it is built for another platform"
    if facts and facts.compute_capabilities and device.compute_capability not in facts.compute_capabilities:
        return f"it is not built for this worker's {device.name}"
    return None


def measure_engine(bench: Workbench, model_path: Path, preparation: Preparation | None) -> None:
    facts, device = bench.report.engine, bench.installation.device
    assert facts is not None
    if (reason := reason_not_to_measure(bench)) or device is None:
        facts.check = f"Not run, since {reason}. {facts.check}"
        return
    try:
        preparation = preparation or prepare(bench, model_path, repair=False, export_batches=True)
        bench.lease.show_phase("Measuring the engine")
        deadline = time.monotonic() + _LONGEST_MEASUREMENT_S
        context = replace(
            bench.children, should_stop=lambda: bench.children.should_stop() or time.monotonic() > deadline
        )
        answer = bench.ask_builder("measure", context, **preparation.model_dump(mode="json", include={"batches"}))
        verdict = None if "not_run" in answer else _compare(bench, preparation, answer)
    except (ChildDied, ServiceError) as error:
        if bench.lease.stop_reason() not in (None, "timeout"):
            raise
        answer, verdict = (
            {"not_run": f"the process died ({error})" if isinstance(error, ChildDied) else str(error)},
            None,
        )
    else:
        bench.offer("layer-info")
    if verdict is None:
        message = f"The engine was built, but not run: {answer['not_run'].rstrip('.')}."
        facts.check = f"Not run: {answer['not_run'].rstrip('.')}. {facts.check}"
        bench.record([Finding("engine-not-measured", "warning", message, "Run it yourself before relying on it.")])
        return
    bench.report.layer_times_ms = answer["timing"].pop("layer_times_ms")
    bench.report.measurement = Measurement(device=device.name, accuracy=verdict.accuracy, **answer["timing"])
    facts.check = bench.report.measurement.engine_check
    bench.record(verdict.findings)


def _compare(bench: Workbench, preparation: Preparation, answer: dict[str, Any]) -> Verdict:
    options = bench.client.assignment.options
    reasons = [
        options.timing_only and "its INT8 scales are invented.",
        not options.check_accuracy and CHECK_IS_OFF,
        not answer["outputs"] and (preparation.no_reference_reason or "there are no reference outputs."),
        answer["incomparable"] and f"{', '.join(answer['incomparable'])} has a packed layout or is quantized.",
    ]
    if reason := next((reason for reason in reasons if reason), None):
        return Verdict(accuracy=Accuracy(status="not-run", compared=EngineOutputsRequest.COMPARED, reason=reason))
    checked = [batch for batch in preparation.batches if batch.expected]
    request = EngineOutputsRequest(batches=checked, outputs=answer["outputs"], options=options)
    return run_task(request, Verdict, bench.children)
