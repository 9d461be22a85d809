"""Carries one attempt through to its report, whatever happens on the way."""

import logging
import threading
from functools import partial
from pathlib import Path

import psutil

from engine_service.children.exchange import ChildContext, ChildDied
from engine_service.client.work import AttemptClient
from engine_service.errors import Evidence, Problem, ServiceError
from engine_service.settings import limit_exceeded
from engine_service.wire.work import AttemptReport, timeout_problem
from workers.builder.failure import DISK_FULL_ERRNOS, DISK_FULL_STATUS
from workers.discovery import Installation
from workers.lease import Lease
from workers.model_cache import ModelCache
from workers.pipeline import run_pipeline
from workers.settings import WorkerSettings
from workers.workbench import BuilderRefused, Workbench

logger = logging.getLogger(__name__)

_DISK_FULL = Problem("disk-full", "The worker's disk is full.", "Free some space on the worker, and retry the build.")


def run_attempt(
    client: AttemptClient,
    installation: Installation,
    settings: WorkerSettings,
    models: ModelCache,
    work_dir: Path,
    releasing: threading.Event,
) -> None:
    memory_limit_bytes = settings.build_memory_bytes or int(psutil.virtual_memory().total * 0.9)
    with Lease(client, work_dir, releasing) as lease, lease.log_path.open("a+b", buffering=0) as log:
        children = ChildContext(work_dir, log, memory_limit_bytes, lambda: lease.stop_reason() is not None)
        bench = Workbench(client, lease, installation, children)
        report = bench.report
        try:
            run_pipeline(bench, models)
        except Exception as error:  # noqa: BLE001 - whatever it is, the build must end and the worker go on
            _record_failure(report, error, bench)
        try:
            _deliver(bench)
        except (ServiceError, OSError) as error:
            _record_failure(report, error, bench)
        if report.error == _DISK_FULL:
            models.shrink(0)
        report.log_size_bytes = lease.shipped_bytes
        try:
            lease.persist(partial(client.finish, report))
        except ServiceError as error:
            if error.status == 503 or error.problem.code == "stale-attempt":
                raise
            # The report itself is refused. Silence would cost all three attempts, and hide the reason.
            client.finish(AttemptReport(outcome="failed", log_size_bytes=0, error=report.error or error.problem))


def _deliver(bench: Workbench) -> None:
    lease = bench.lease
    lease.persist(lease.ship_log)
    if bench.report.outcome == "succeeded" and lease.log_path.stat().st_size > lease.shipped_bytes:
        raise _log_too_large(bench)
    for role, path in bench.outputs.items() if bench.report.outcome in ("succeeded", "failed") else ():
        lease.show_phase(f"Storing the {role}")
        sha256 = bench.engine_sha256 if role == "engine" else None
        try:
            lease.persist(partial(bench.client.upload_output, role, path, sha256))
        except ServiceError as error:
            error.problem.message = f"The {role} was made, but could not be stored. {error.problem.message}"
            raise


def _log_too_large(bench: Workbench) -> ServiceError:
    return limit_exceeded("The build's log", "max_log_bytes", bench.client.assignment.max_log_bytes)


def _record_failure(report: AttemptReport, error: Exception, bench: Workbench) -> None:
    """The first failure stands."""
    reason = bench.lease.stop_reason()
    was_interrupted = isinstance(error, ChildDied) or (isinstance(error, ServiceError) and error.status == 503)
    if report.error is not None:
        return
    if was_interrupted and reason in ("cancelled", "released", "stale"):
        report.outcome = "cancelled" if reason == "cancelled" else "released"
    else:
        report.outcome, report.error = "failed", _explain(error, bench)
        report.error_is_fallback = isinstance(error, BuilderRefused)


def _explain(error: Exception, bench: Workbench) -> Problem:
    if isinstance(error, ServiceError):
        return error.problem
    if isinstance(error, ChildDied):
        return _explain_death(error, bench)
    if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
        return _DISK_FULL
    logger.error("The worker met a fault of its own", exc_info=error)
    return Problem("internal-error", f"The worker met a fault of its own: {error!r}", "Its log has the details.")


def _explain_death(died: ChildDied, bench: Workbench) -> Problem:
    lease, child_exit = bench.lease, died.child_exit
    if child_exit.stopped and lease.stop_reason() == "log-too-large":
        return _log_too_large(bench).problem
    if child_exit.stopped:
        return timeout_problem(lease.timeout_s, lease.phase)
    if child_exit.over_memory:
        return limit_exceeded("The build's memory", "build_memory_bytes", bench.children.memory_limit_bytes).problem
    if child_exit.status == DISK_FULL_STATUS or died.found_disk_full:
        return _DISK_FULL
    if child_exit.status == -9:
        hint = "Something outside killed it, most likely the kernel for lack of memory. Use a host with more."
    else:
        hint = "The last log lines show what it was working on. Check the model with onnx.checker (full_check=True)."
    return Problem(
        "builder-crashed",
        f"The builder's process crashed ({died}) during: {lease.phase}.",
        hint,
        [Evidence(line.replace("\x00", "")) for line in died.last_lines],
    )
