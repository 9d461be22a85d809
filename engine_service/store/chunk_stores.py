"""Where the bytes of blobs lie."""

import errno
import shutil
from collections.abc import Iterable, Iterator
from typing import Protocol

from sqlalchemy import delete, insert, select

from engine_service.store.database import Database
from engine_service.store.tables import BlobChunkRow

CHUNK_BYTES = 1 << 20
# SQLite needs room even to delete, so a disk that blobs had filled could never be emptied again.
_RESERVE_BYTES = 128 << 20


def rechunk(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Every chunk but the last is exactly `CHUNK_BYTES` long."""
    pending = bytearray()
    for piece in pieces:
        if not pending and len(piece) == CHUNK_BYTES:
            yield piece
            continue
        pending += piece
        while len(pending) >= CHUNK_BYTES:
            yield bytes(pending[:CHUNK_BYTES])
            del pending[:CHUNK_BYTES]
    if pending:
        yield bytes(pending)


class ChunkStore(Protocol):
    def write(self, storage_key: str, chunks: Iterable[bytes]) -> None: ...

    def read(self, storage_key: str, positions: range) -> Iterator[bytes]:
        """Stops short if chunks are missing."""

    def delete(self, storage_key: str) -> None: ...

    def compact(self) -> None: ...

    def close(self) -> None: ...


class DatabaseChunks:
    """One transaction for each chunk, so that a slow client holds no lock or connection."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def write(self, storage_key: str, chunks: Iterable[bytes]) -> None:
        for position, chunk in enumerate(chunks):
            if self._is_short_of_space():
                raise OSError(errno.ENOSPC, "No space left on device, beyond the reserve")
            with self._database.write() as session:
                row = {"storage_key": storage_key, "position": position, "data": chunk}
                session.connection().execute(insert(BlobChunkRow), row)

    def read(self, storage_key: str, positions: range) -> Iterator[bytes]:
        for position in positions:
            with self._database.engine.connect() as connection:
                chunk = connection.scalar(
                    select(BlobChunkRow.data).filter_by(storage_key=storage_key, position=position)
                )
            if chunk is None:
                return
            yield chunk

    def delete(self, storage_key: str) -> None:
        with self._database.write() as session:
            session.execute(delete(BlobChunkRow).filter_by(storage_key=storage_key))
        if self._is_short_of_space():
            self.compact()

    def _is_short_of_space(self) -> bool:
        return (
            self._database.is_sqlite
            and shutil.disk_usage(str(self._database.engine.url.database)).free < _RESERVE_BYTES
        )

    def compact(self) -> None:
        self._database.compact()

    def close(self) -> None:
        self._database.close()
