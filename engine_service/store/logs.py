"""Compressed logs that can be read from any offset, also while they grow."""

import gzip
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from sqlalchemy import bindparam, delete, insert, select, update
from sqlalchemy.orm import Session

from engine_service.errors import ServiceError
from engine_service.store.blobs import BlobStore, StagedBlob
from engine_service.store.chunk_stores import rechunk
from engine_service.store.database import Database
from engine_service.store.tables import LogRow, LogSegmentRow

_COMPRESSION_LEVEL = 3
_SEGMENTS_PER_QUERY = 16
_LOCK_SIZE = select(LogRow.size_bytes).filter_by(id=bindparam("log_id")).with_for_update()
_UPDATE_LOG = update(LogRow).filter_by(id=bindparam("log_id"))
_ADD_SEGMENT = insert(LogSegmentRow)


@dataclass
class PackedLog:
    """A log's text as a staged blob of gzip members, which together are an ordinary .gz file."""

    blob: StagedBlob
    size_bytes: int
    members: list[list[int]] = field(default_factory=list)

    def adopt(self, session: Session, log: LogRow) -> None:
        self.blob.adopt(session)
        log.sha256, log.size_bytes, log.members = self.blob.sha256, self.size_bytes, self.members


class LogStore:
    def __init__(self, database: Database, blobs: BlobStore) -> None:
        self._database = database
        self._blobs = blobs

    def append(self, session: Session, log_id: int, offset: int, text: bytes) -> int:
        """Returns the log's size. Bytes that are already stored are skipped, so a report can be repeated."""
        connection = session.connection()
        size_bytes: int = connection.execute(_LOCK_SIZE, {"log_id": log_id}).scalar_one()
        if offset > size_bytes:
            raise ServiceError(
                "log-gap", f"The log holds {size_bytes} bytes, not {offset}.", "Resume from there.", status=409
            )
        if new_text := text[size_bytes - offset :]:
            size_bytes += len(new_text)
            compressed = zlib.compress(new_text, _COMPRESSION_LEVEL)
            connection.execute(_UPDATE_LOG, {"log_id": log_id, "size_bytes": size_bytes})
            connection.execute(_ADD_SEGMENT, {"log_id": log_id, "end_offset": size_bytes, "compressed": compressed})
        return size_bytes

    @contextmanager
    def pack(self, text: Iterable[bytes]) -> Iterator[PackedLog]:
        members: list[list[int]] = []
        text_bytes = packed_bytes = 0

        def compress() -> Iterator[bytes]:
            nonlocal text_bytes, packed_bytes
            for chunk in rechunk(text):
                member = gzip.compress(chunk, _COMPRESSION_LEVEL, mtime=0)
                members.append([text_bytes, packed_bytes])
                text_bytes += len(chunk)
                packed_bytes += len(member)
                yield member

        with self._blobs.stage(compress()) as blob:
            yield PackedLog(blob, text_bytes, members)

    def seal(self, log_id: int) -> None:
        """Moves a log that has stopped growing into the blob store."""
        with self.pack(self.read(log_id)) as packed, self._database.write() as session:
            log = session.get(LogRow, log_id, with_for_update=True)
            if log is not None and log.sha256 is None and log.size_bytes == packed.size_bytes:
                packed.adopt(session, log)
                session.execute(delete(LogSegmentRow).filter_by(log_id=log_id))

    def read(self, log_id: int, offset: int = 0) -> Iterator[bytes]:
        while True:
            with self._database.read() as session:
                log = session.get(LogRow, log_id)
                segments = session.execute(
                    select(LogSegmentRow.end_offset, LogSegmentRow.compressed)
                    .where(LogSegmentRow.log_id == log_id, LogSegmentRow.end_offset > offset)
                    .order_by(LogSegmentRow.end_offset)
                    .limit(_SEGMENTS_PER_QUERY)
                ).all()
            if not segments:
                break
            for end_offset, compressed in segments:
                yield zlib.decompress(compressed)[offset - end_offset :]
                offset = end_offset
        if log is not None and log.sha256 and log.members and offset < log.size_bytes:
            yield from self._read_sealed(log.sha256, log.members, offset)

    def _read_sealed(self, sha256: str, members: list[list[int]], offset: int) -> Iterator[bytes]:
        text_offset, packed_offset = members[bisect_right(members, offset, key=lambda member: member[0]) - 1]
        skip_bytes = offset - text_offset
        inflater = zlib.decompressobj(wbits=31)
        for packed in self._blobs.read(sha256, packed_offset):
            while packed:
                text = inflater.decompress(packed)
                if len(text) > skip_bytes:
                    yield text[skip_bytes:]
                skip_bytes = max(skip_bytes - len(text), 0)
                packed = inflater.unused_data
                if inflater.eof:
                    inflater = zlib.decompressobj(wbits=31)
