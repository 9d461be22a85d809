"""Where the bytes of blobs lie."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from sqlalchemy import bindparam, delete, insert, select

from engine_service.store.database import Database
from engine_service.store.tables import BlobChunkRow

CHUNK_BYTES = 1 << 20
_ONE_CHUNK = select(BlobChunkRow.data).filter_by(storage_key=bindparam("storage_key"), position=bindparam("position"))


class StoreOutage(OSError):
    """The blob store does not answer, or is not where it was. That says nothing about the blobs in it."""


def rechunk(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Regroups bytes so that every chunk but the last is exactly `CHUNK_BYTES` long."""
    parts: list[memoryview] = []  # views, so that each byte is copied once at most
    lacking_bytes = CHUNK_BYTES
    for piece in pieces:
        if lacking_bytes == len(piece) == CHUNK_BYTES:
            yield piece
            continue
        rest = memoryview(piece)
        while len(rest) >= lacking_bytes:
            yield b"".join([*parts, rest[:lacking_bytes]])
            parts, rest, lacking_bytes = [], rest[lacking_bytes:], CHUNK_BYTES
        if rest:
            parts.append(rest)
            lacking_bytes -= len(rest)
    if parts:
        yield b"".join(parts)


class ChunkStore(Protocol):
    def write(self, storage_key: str, chunks: Iterable[bytes]) -> None: ...

    def read(self, storage_key: str, positions: range) -> Iterator[bytes]:
        """Stops short if chunks are missing."""

    def delete(self, storage_key: str) -> None: ...

    def compact(self) -> None: ...

    def close(self) -> None: ...


class DatabaseChunks:
    """Chunks as rows, each written in a transaction of its own, so that no lock is held for long."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def write(self, storage_key: str, chunks: Iterable[bytes]) -> None:
        for position, chunk in enumerate(chunks):
            with self._database.write() as session:
                row = {"storage_key": storage_key, "position": position, "data": chunk}
                session.connection().execute(insert(BlobChunkRow), row)

    def read(self, storage_key: str, positions: range) -> Iterator[bytes]:
        for position in positions:
            row = self._database.first_row(_ONE_CHUNK, storage_key=storage_key, position=position)
            if row is None:
                return
            yield row.data

    def delete(self, storage_key: str) -> None:
        with self._database.write() as session:
            session.execute(delete(BlobChunkRow).filter_by(storage_key=storage_key))

    def compact(self) -> None:
        self._database.compact()

    def close(self) -> None:
        self._database.close()
