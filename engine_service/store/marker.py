"""Tells an installation's own blob store from any other, and from the empty folder under a share that is away."""

import secrets
from contextlib import suppress

from sqlalchemy import select
from sqlalchemy.exc import IntegrityError

from engine_service.errors import ServiceError
from engine_service.store.chunk_stores import ChunkStore, StoreOutage
from engine_service.store.database import Database
from engine_service.store.tables import BlobRow

_BLOBS_PROBED = 20
_CONTENT = b"The blobs of an engine-service installation lie here.\n"


class StoreMarker:
    """A small object, named after the installation, that lies among its blobs."""

    def __init__(self, database: Database, chunks: ChunkStore, installation_id: str) -> None:
        self._database, self._chunks = database, chunks
        self._key = f"installation-{installation_id}"
        self._was_seen = False

    def require(self) -> None:
        """Raises StoreOutage unless the store is there. A store that is new, or from an older release, gets marked."""
        if list(self._chunks.read(self._key, range(1))) != [_CONTENT]:
            if self._was_seen or not holds_listed_blobs(self._database, self._chunks):
                raise StoreOutage("The blob store lacks this installation's marker, so it is taken to be away.")
            with suppress(IntegrityError):  # another replica has just marked it
                self._chunks.write(self._key, [_CONTENT])
        self._was_seen = True

    def require_at_start(self) -> None:
        try:
            self.require()
        except OSError as error:
            raise wrong_store(error) from error


def is_same_store(writable: ChunkStore, other: ChunkStore) -> bool:
    """Returns whether what is written to one store appears in the other, however the two are spelt."""
    writable.write(probe_key := f"probe-{secrets.token_hex(16)}", [_CONTENT])
    try:
        return bool(list(other.read(probe_key, range(1))))
    finally:
        writable.delete(probe_key)


def holds_listed_blobs(database: Database, chunks: ChunkStore) -> bool:
    """Returns whether the store holds some of the blobs that the database lists, if it lists any."""
    with database.read() as session:
        listed = select(BlobRow.storage_key).where(BlobRow.size_bytes > 0).order_by(BlobRow.damaged)
        storage_keys = session.scalars(listed.limit(_BLOBS_PROBED)).all()
    return not storage_keys or any(list(chunks.read(key, range(1))) for key in storage_keys)


def wrong_store(reason: object) -> ServiceError:
    return ServiceError(
        "invalid-setting",
        f"The blob store is not the one that holds this database's files, or cannot be used: {reason}",
        "Set ENGINE_SERVICE_BLOB_URL as the server had it, or restore the blobs. "
        "To change stores, use `engine-service move`.",
    )
