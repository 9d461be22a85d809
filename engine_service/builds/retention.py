"""Works out what a clean-up would remove, without removing anything."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import CompoundSelect, select, union
from sqlalchemy.orm import Session

from engine_service.store.tables import (
    AttemptRow,
    BlobRow,
    BuildRow,
    JobFileRow,
    JobRow,
    LogRow,
    ModelFileRow,
    ModelRow,
    TargetRow,
)

_Key = tuple[str, object]
"""The kind of a thing and its id."""


@dataclass
class Removals:
    build_ids: list[str] = field(default_factory=list)
    model_ids: list[str] = field(default_factory=list)
    blob_sizes_bytes: dict[str, int] = field(default_factory=dict)
    remaining_bytes: int = 0


class _References:
    """Builds hold jobs; jobs hold logs, models and blobs; logs and models hold blobs."""

    def __init__(self, session: Session, spared_since: float) -> None:
        self._held: dict[_Key, list[_Key]] = defaultdict(list)
        self._holders: Counter[_Key] = Counter()
        job_logs: CompoundSelect[Any] = union(
            select(JobRow.id, JobRow.log_id), select(AttemptRow.job_id, AttemptRow.log_id)
        )
        for holder, held, query in (
            ("build", "job", select(BuildRow.id, BuildRow.job_id)),
            ("job", "model", select(JobRow.id, JobRow.model_id)),
            ("job", "log", job_logs),
            ("job", "blob", select(JobFileRow.job_id, JobFileRow.sha256)),
            ("log", "blob", select(LogRow.id, LogRow.sha256, LogRow.original_sha256)),
            ("model", "blob", select(ModelRow.id, ModelRow.onnx_sha256, ModelRow.outline_sha256)),
            ("model", "blob", select(ModelFileRow.model_id, ModelFileRow.sha256)),
            ("target", "blob", select(TargetRow.id, TargetRow.timing_cache_sha256)),
        ):
            for holder_id, *held_ids in session.execute(query):
                keys: list[_Key] = [(held, held_id) for held_id in held_ids if held_id is not None]
                self._held[holder, holder_id] += keys
                self._holders.update(keys)
        blobs = session.execute(select(BlobRow.sha256, BlobRow.size_bytes, BlobRow.touched_at)).all()
        models = session.execute(select(ModelRow.id, ModelRow.touched_at)).all()
        self._sizes_bytes = {blob.sha256: blob.size_bytes for blob in blobs}
        self.removals = Removals(remaining_bytes=sum(self._sizes_bytes.values()))
        self._holders.update(("model", model.id) for model in models if model.touched_at > spared_since)
        # A blob that loses its last holder goes at once; only one that never had any is spared for a while.
        unused: list[_Key] = [("blob", blob.sha256) for blob in blobs if blob.touched_at <= spared_since]
        unused += [("model", model.id) for model in models]
        for key in [key for key in unused if not self._holders[key]]:
            self.drop(key)

    def drop(self, key: _Key) -> None:
        kind, name = key[0], str(key[1])
        if kind == "blob":
            self.removals.blob_sizes_bytes[name] = self._sizes_bytes[name]
            self.removals.remaining_bytes -= self._sizes_bytes[name]
        elif kind in ("build", "model"):
            (self.removals.build_ids if kind == "build" else self.removals.model_ids).append(name)
        for held in self._held[key]:
            self._holders[held] -= 1
            if not self._holders[held]:
                self.drop(held)


def plan_removals(session: Session, *, ended_before: float, max_bytes: float, spared_since: float) -> Removals:
    """Oldest first. A cache hit is a newer build of the same engine, so engines that are still asked for stay."""
    references = _References(session, spared_since)
    ended = select(BuildRow.id, BuildRow.finished_at).where(BuildRow.finished_at.is_not(None), ~BuildRow.pinned)
    for build_id, finished_at in session.execute(ended.order_by(BuildRow.finished_at)).all():
        if (finished_at or 0) >= ended_before and references.removals.remaining_bytes <= max_bytes:
            break
        references.drop(("build", build_id))
    return references.removals
