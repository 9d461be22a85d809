"""Stores what a log says about a job: its summary, layers and candidates."""

import logging
from dataclasses import asdict, fields, replace

from sqlalchemy import delete, insert
from sqlalchemy.orm import Session

from engine_service.buildlog.report import Candidate, Run
from engine_service.builds.service import Service
from engine_service.errors import Finding
from engine_service.findings.explain import explain_own_build
from engine_service.store.tables import CandidateRow, JobRow, LayerRow

logger = logging.getLogger(__name__)

_SEARCHED_LAYER_FIELDS = ("name", "type", "device", "precision", "tactic_id", "tactic_name")
CANDIDATE_FIELDS = [field.name for field in fields(Candidate)]
_ROWS_PER_INSERT = 2000


def read_own_log(service: Service, log_id: int, *, succeeded: bool) -> Run:
    try:
        return explain_own_build(service.logs.read(log_id), succeeded=succeeded)
    except Exception as error:  # a parser fault never fails a build
        logger.exception("Could not parse log %d", log_id)
        message = f"The log could not be parsed ({type(error).__name__}), so no layers are listed."
        hint = "The log itself is whole; run `engine-service reparse` after the next upgrade."
        return Run(findings=[Finding("log-unparsed", "warning", message, hint)])


def store_run(session: Session, job: JobRow, run: Run) -> None:
    """Replaces what an earlier reading stored."""
    job.run = asdict(replace(run, layers=[], candidates=[]))
    job.log_findings = job.run["findings"]
    job.layer_count = len(run.layers)
    session.execute(delete(LayerRow).filter_by(job_id=job.id))
    session.execute(delete(CandidateRow).filter_by(job_id=job.id))
    for start in range(0, len(run.layers), _ROWS_PER_INSERT):
        layers = [
            {"job_id": job.id, "position": layer.index, "document": asdict(layer)}
            | {name: getattr(layer, name) for name in _SEARCHED_LAYER_FIELDS}
            for layer in run.layers[start : start + _ROWS_PER_INSERT]
        ]
        session.connection().execute(insert(LayerRow), layers)
    for start in range(0, len(run.candidates), _ROWS_PER_INSERT):
        candidates = [
            {"job_id": job.id, "position": position} | {name: getattr(candidate, name) for name in CANDIDATE_FIELDS}
            for position, candidate in enumerate(run.candidates[start : start + _ROWS_PER_INSERT], start)
        ]
        session.connection().execute(insert(CandidateRow), candidates)
