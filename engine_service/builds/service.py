"""The stores and channels that every use case works with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy.orm import Session

from engine_service.builds.changes import Changes
from engine_service.builds.dispatch import Dispatcher
from engine_service.settings import Settings
from engine_service.store.blobs import BlobStore
from engine_service.store.logs import LogStore
from engine_service.store.opening import open_stores

_RELEASED_BLOBS = "released_blobs"


class Service:
    def __init__(self, settings: Settings, scratch_dir: Path | None = None) -> None:
        self.settings = settings
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.scratch_dir = scratch_dir or settings.data_dir
        self.database, chunks = open_stores(settings)
        self.blobs = BlobStore(self.database, chunks)
        self.logs = LogStore(self.database, self.blobs)
        self.changes = Changes()
        self.dispatcher = Dispatcher(settings.broker_url, self.database)
        self.hand_over_model: Callable[[str, Path], None] = lambda _sha256, _path: None
        """Gets the scratch copy of each new .onnx file, which spares local workers the download."""

    @contextmanager
    def transaction(self) -> Iterator[Session]:
        """A write that, once committed, wakes those who wait on builds and frees the blobs that it released."""
        with self.database.write() as session:
            yield session
        self.changes.notify()
        self.blobs.free(session.info.get(_RELEASED_BLOBS, ()))

    def close(self) -> None:
        self.blobs.chunks.close()
        self.database.close()


def release_blob(session: Session, sha256: str | None) -> None:
    """Has the blob freed after `Service.transaction` commits, unless something else still refers to it."""
    if sha256:
        session.info.setdefault(_RELEASED_BLOBS, set()).add(sha256)
