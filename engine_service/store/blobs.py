"""Content stored once, by SHA-256. Nothing half-written or damaged is ever read back."""

import hashlib
import logging
import secrets
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from sqlalchemy import ColumnElement, and_, delete, exists, select, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from engine_service.errors import ServiceError
from engine_service.store.checked_reads import BLOB_RECORDS, BadChunk, BlobRecord, chunk_crc, is_sound, read_checked
from engine_service.store.chunk_stores import ChunkStore, rechunk
from engine_service.store.database import Database, now, upsert
from engine_service.store.marker import StoreMarker
from engine_service.store.tables import Base, BlobRow, LooseKeyRow

logger = logging.getLogger(__name__)

_TOUCH_INTERVAL_S = 1


def is_unreferenced() -> ColumnElement[bool]:
    """Returns the condition for a blob that nothing refers to, drawn from the foreign keys."""
    references = [
        key.parent
        for table in Base.metadata.sorted_tables
        for key in table.foreign_keys
        if key.column.table.name == BlobRow.__tablename__
    ]
    return and_(*(~exists().where(column == BlobRow.sha256) for column in references))


@dataclass
class StagedBlob:
    """Bytes that are stored but become a blob only by `adopt`."""

    storage_key: str = field(default_factory=lambda: secrets.token_hex(16))
    sha256: str = ""
    size_bytes: int = 0
    chunk_crcs: bytearray = field(default_factory=bytearray)

    def adopt(self, session: Session, *, with_grace: bool = False) -> None:
        """Makes the bytes a blob. Call it in the transaction that stores the reference, so no clean-up comes between.

        A user's upload has no reference yet, and is adopted `with_grace`.
        """
        at = now(session)
        touched = {"touched_at": at if with_grace else BlobRow.touched_at}
        place = {"storage_key": self.storage_key, "chunk_crcs": bytes(self.chunk_crcs), "damaged": False}
        stored_key, damaged = session.execute(
            upsert(session, BlobRow)
            .values(sha256=self.sha256, size_bytes=self.size_bytes, created_at=at, touched_at=at * with_grace, **place)
            .on_conflict_do_update(index_elements=["sha256"], set_=touched)
            .returning(BlobRow.storage_key, BlobRow.damaged)
        ).one()
        if damaged:
            session.execute(update(BlobRow).filter_by(sha256=self.sha256).values(place))
            session.add(LooseKeyRow(storage_key=stored_key, touched_at=0))
        elif stored_key != self.storage_key:
            return
        still_ours = delete(LooseKeyRow).where(LooseKeyRow.storage_key == self.storage_key, LooseKeyRow.touched_at > 0)
        if session.scalar(still_ours.returning(LooseKeyRow.storage_key)) is None:
            raise ServiceError("upload-incomplete", "The upload stalled and was cleared.", "Send it again.", status=503)


class BlobStore:
    def __init__(self, database: Database, chunks: ChunkStore, installation_id: str) -> None:
        self._database = database
        self.chunks = chunks
        self.marker = StoreMarker(database, chunks, installation_id)

    @contextmanager
    def stage(self, content: Iterable[bytes], expected_sha256: str | None = None) -> Iterator[StagedBlob]:
        """Stores the bytes, and removes them on leaving unless they were adopted."""
        self.marker.require()
        staged = StagedBlob()
        with self._database.write() as session:
            session.add(LooseKeyRow(storage_key=staged.storage_key, touched_at=now(session)))
        try:
            try:
                self.chunks.write(staged.storage_key, self._measure(staged, content))
            finally:
                self.marker.require()  # if the store went away meanwhile, the bytes may lie elsewhere
            require_sha256(staged.sha256, expected_sha256)
            yield staged
        finally:
            self._remove_loose(staged.storage_key)

    def _measure(self, staged: StagedBlob, content: Iterable[bytes]) -> Iterator[bytes]:
        digest, touched_at = hashlib.sha256(), time.monotonic()

        def measure(chunk: bytes) -> None:
            digest.update(chunk)
            staged.size_bytes += len(chunk)
            staged.chunk_crcs += chunk_crc(chunk)

        with ThreadPoolExecutor(1) as beside:  # a chunk is hashed while it is written
            for chunk in rechunk(content):
                measuring = beside.submit(measure, chunk)
                if time.monotonic() - touched_at > _TOUCH_INTERVAL_S:
                    touched_at = time.monotonic()
                    self._keep_listed(staged.storage_key)
                yield chunk
                measuring.result()
        staged.sha256 = digest.hexdigest()

    def _keep_listed(self, storage_key: str) -> None:
        """Renews a key. One that a clean-up took comes back condemned, so a crash leaves no chunk unlisted."""
        with self._database.write() as session:
            session.execute(
                upsert(session, LooseKeyRow)
                .values(storage_key=storage_key, touched_at=0)
                .on_conflict_do_update(
                    index_elements=["storage_key"], set_={"touched_at": now(session)}, where=LooseKeyRow.touched_at > 0
                )
            )

    def read(self, sha256: str, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        """Yields checked bytes. A blob that is marked as damaged is first read whole, since the mark may be wrong."""
        row = self._database.first_row(BLOB_RECORDS.where(BlobRow.sha256 == sha256))
        blob = None if row is None else BlobRecord._make(row)
        if blob is None or (blob.damaged and not self.verify(blob)):
            raise _damaged(sha256)
        try:
            yield from read_checked(self.chunks, blob, start, stop, self.marker.require)
        except BadChunk as error:
            self._mark(blob, damaged=True)
            raise _damaged(sha256) from error

    def verify(self, blob: BlobRecord) -> bool:
        """Reads the whole blob, sets or clears its mark, and returns whether it is sound."""
        damaged = not is_sound(self.chunks, blob, self.marker.require)
        if damaged != blob.damaged:
            self._mark(blob, damaged=damaged)
        return not damaged

    def _mark(self, blob: BlobRecord, *, damaged: bool) -> None:
        logger.warning("Blob %s is %s", blob.sha256, "missing or damaged" if damaged else "sound after all")
        with self._database.write() as session:
            session.execute(update(BlobRow).filter_by(storage_key=blob.storage_key).values(damaged=damaged))

    def save_to(self, sha256: str, path: Path) -> Path:
        with path.open("wb") as file:
            file.writelines(self.read(sha256))
        return path

    def free(self, sha256s: Iterable[str], *, untouched_since: float) -> None:
        """Removes those that nothing refers to, unless a user has uploaded or asked for them since that time."""
        for sha256 in sha256s:
            unused = delete(BlobRow).where(
                BlobRow.sha256 == sha256, BlobRow.touched_at <= untouched_since, is_unreferenced()
            )
            try:
                with self._database.write() as session:
                    row = session.execute(unused.returning(BlobRow.storage_key, BlobRow.size_bytes)).one_or_none()
                    if row is None:
                        continue
                    session.add(LooseKeyRow(storage_key=row.storage_key, touched_at=0))
            except IntegrityError:  # a reference was committed in the meantime
                continue
            self._remove_loose(row.storage_key)

    def clear_loose(self, untouched_since: float) -> int:
        """Removes what interrupted uploads and deletions left, and returns how many there were."""
        with self._database.write() as session:
            # A time of 0 condemns the key: an upload that wakes up can no longer adopt it.
            condemn = update(LooseKeyRow).where(LooseKeyRow.touched_at <= untouched_since).values(touched_at=0)
            storage_keys = session.scalars(condemn.returning(LooseKeyRow.storage_key)).all()
        for storage_key in storage_keys:
            self._remove_loose(storage_key)
        return len(storage_keys)

    def _is_loose(self, storage_key: str) -> bool:
        owner = select(BlobRow.sha256).filter_by(storage_key=storage_key)
        with self._database.read() as session:
            if session.scalar(owner):
                return False
        with self._database.write() as session:
            # The lock waits out an adoption whose commit is in doubt.
            session.get(LooseKeyRow, storage_key, with_for_update=True)
            return session.scalar(owner) is None

    def _remove_loose(self, storage_key: str) -> None:
        try:
            if not self._is_loose(storage_key):
                return
            self.marker.require()
            self.chunks.delete(storage_key)
            with self._database.write() as session:
                session.execute(delete(LooseKeyRow).filter_by(storage_key=storage_key))
        except Exception as error:  # noqa: BLE001 - it must not hide the error that led here; the key stays listed
            logger.warning("The loose bytes under %s stay until the next clean-up: %s", storage_key, error)


def require_sha256(actual: str, expected: str | None) -> None:
    if expected is not None and actual != expected:
        raise ServiceError(
            "checksum-mismatch",
            f"The bytes that arrived have SHA-256 {actual}, not the announced {expected}.",
            "Send the file again, and make sure that nothing is still writing to it.",
        )


def _damaged(sha256: str) -> ServiceError:
    return ServiceError(
        "blob-damaged",
        f"The stored file {sha256} is damaged or gone.",
        "Restore it and run `engine-service verify`, or upload the model and submit the build again.",
        status=410,
    )
