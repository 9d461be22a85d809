"""Joins a worker's report with what the attempt's log says."""

from collections.abc import Iterable
from dataclasses import asdict

from sqlalchemy.orm import Session

from engine_service.builds.log_records import Record
from engine_service.builds.pins import pinning_finding
from engine_service.builds.runs import store_record
from engine_service.errors import Problem
from engine_service.store.tables import JobRow
from engine_service.wire.work import AttemptReport


def store_outcome(session: Session, job: JobRow, records: Iterable[Record]) -> Problem | None:
    """For a job whose `report` is set. Returns the build's error, if it failed."""
    report = AttemptReport.model_validate(job.report)
    for record in records:
        for layer in record.get("layers", ()):
            layer["profile_time_ms"] = report.layer_times_ms.get(layer["name"], layer["profile_time_ms"])
        store_record(session, job, record)
    assert job.run is not None and job.headline is not None
    if job.pins and report.outcome == "succeeded":
        job.headline = job.headline | {"findings": [asdict(pinning_finding(session, job)), *job.headline["findings"]]}
    if report.outcome != "failed" or report.error is None:
        return None
    if report.error_is_fallback and job.run["error"]:
        return Problem.from_json(job.run["error"])
    if job.run["stopped_at"] and report.error.code in ("builder-crashed", "timeout"):
        report.error.message += f" The log ends while {job.run['stopped_at']}."
    return report.error
