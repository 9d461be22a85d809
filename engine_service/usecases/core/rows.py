"""Conversions and look-ups that the use cases share."""

from datetime import datetime, timezone

from sqlalchemy import select
from sqlalchemy.orm import Session

from engine_service.errors import ServiceError
from engine_service.store.tables import BlobRow, BuildRow, JobRow, TargetRow
from engine_service.wire.common import StoredFile


def as_time(epoch_s: float) -> datetime:
    return datetime.fromtimestamp(epoch_s, timezone.utc)


def stored_file(blob: BlobRow) -> StoredFile:
    return StoredFile(sha256=blob.sha256, size_bytes=blob.size_bytes)


def not_found(kind: str, key: str, hint: str) -> ServiceError:
    return ServiceError("not-found", f"There is no {kind} {key[:200]!r}.", hint, status=404)


def find_build(session: Session, build_id: str) -> BuildRow:
    build = session.scalar(select(BuildRow).filter_by(id=build_id).execution_options(populate_existing=True))
    if build is None:
        raise not_found("build", build_id, "Check the id; `engine-service list` shows the builds.")
    return build


def find_target(session: Session, target_id: str, *, lock: bool = False) -> TargetRow:
    locking = {"key_share": True} if lock else None  # jobs can still come to refer to it
    target = session.get(TargetRow, target_id, with_for_update=locking, populate_existing=True)
    if target is None:
        raise not_found("target", target_id, "`engine-service targets` lists them.")
    return target


def lock_build(session: Session, build_id: str) -> BuildRow:
    """Locks the build's job, which guards its builds too, and returns the build as it then is."""
    lock_job(session, find_build(session, build_id).job_id)
    return find_build(session, build_id)


def lock_job(session: Session, job_id: int) -> JobRow | None:
    return session.get(JobRow, job_id, with_for_update=True, populate_existing=True)


def read_cursor(cursor: str) -> int:
    if not (cursor.isascii() and cursor.isdigit() and len(cursor) < 19):
        raise ServiceError("invalid-request", "The cursor is not valid.", "Pass the `next` value of the last page.")
    return int(cursor)
