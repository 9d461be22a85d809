"""Files that requests refer to by hash: external data, samples and caches."""

from collections.abc import Iterable

from sqlalchemy import update
from sqlalchemy.orm import Session

from engine_service.store.database import now
from engine_service.store.tables import BlobRow
from engine_service.usecases.core.rows import not_found
from engine_service.usecases.core.service import Service
from engine_service.wire.common import StoredFile


def upload_file(service: Service, content: Iterable[bytes], expected_sha256: str | None = None) -> StoredFile:
    with service.blobs.stage(content, expected_sha256) as staged, service.database.write() as session:
        staged.adopt(session, with_grace=True)
    return StoredFile(sha256=staged.sha256, size_bytes=staged.size_bytes)


def get_file(service: Service, sha256: str) -> StoredFile:
    with service.database.write() as session:
        return hold_file(session, sha256)


def hold_file(session: Session, sha256: str) -> StoredFile:
    """Finds a stored file and restarts its grace period, since whoever asks is about to use it."""
    touch = update(BlobRow).filter_by(sha256=sha256, damaged=False).values(touched_at=now(session))
    size_bytes = session.scalar(touch.returning(BlobRow.size_bytes))
    if size_bytes is None:
        raise not_found("file", sha256, "Upload it with POST /api/v1/files, and pass the sha256 that it answers with.")
    return StoredFile(sha256=sha256, size_bytes=size_bytes)
