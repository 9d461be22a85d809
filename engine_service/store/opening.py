"""Opens the stores that the settings name."""

from sqlalchemy import make_url, select
from sqlalchemy.exc import ArgumentError, OperationalError

from engine_service.errors import ServiceError
from engine_service.settings import Settings
from engine_service.store.chunk_stores import ChunkStore, DatabaseChunks
from engine_service.store.database import Database, sqlite_url
from engine_service.store.schema import upgrade_schema
from engine_service.store.sqlite_chunks import SqliteChunks
from engine_service.store.tables import BlobRow

RECORDS_FILENAME = "records.sqlite"
BLOBS_FILENAME = "blobs.sqlite"
_BLOBS_PROBED = 20


def open_stores(settings: Settings) -> tuple[Database, ChunkStore]:
    try:
        database = _open_database(settings)
        chunks = _open_chunks(settings, database)
    except ImportError as error:
        raise ServiceError(
            "invalid-setting", f"A driver is missing: {error}.", 'Install it: pip install ".[fleet]"'
        ) from error
    return database, chunks


def _open_chunks(settings: Settings, database: Database) -> ChunkStore:
    if settings.blob_url:
        from engine_service.store.object_chunks import ObjectChunks

        try:
            return ObjectChunks(settings.blob_url)
        except (ValueError, OSError) as error:
            message = f"ENGINE_SERVICE_BLOB_URL cannot be used: {error}."
            raise ServiceError("invalid-setting", message, "Write it as s3://BUCKET/PREFIX, or as a folder.") from error
    return SqliteChunks(settings.data_dir / BLOBS_FILENAME) if database.is_sqlite else DatabaseChunks(database)


def require_matching_stores(database: Database, chunks: ChunkStore) -> None:
    """Against the wrong blob store, every file that is asked for would be marked as damaged."""
    with database.read() as session:
        known = select(BlobRow.storage_key).where(~BlobRow.damaged, BlobRow.size_bytes > 0)
        storage_keys = session.scalars(known.limit(_BLOBS_PROBED)).all()
    try:
        if not storage_keys or any(list(chunks.read(key, range(1))) for key in storage_keys):
            return
        reason = "holds none of the files that the database lists"
    except OSError as error:
        reason = f"cannot be read: {error}"
    raise ServiceError(
        "invalid-setting",
        f"The blob store {reason}.",
        "Set ENGINE_SERVICE_BLOB_URL as it was, or restore the blobs. To change stores, use `engine-service move`.",
    )


def _open_database(settings: Settings) -> Database:
    url = settings.database_url or sqlite_url(settings.data_dir / RECORDS_FILENAME)
    try:
        if make_url(url).get_backend_name() not in ("sqlite", "postgresql", "postgres"):
            raise ArgumentError("unknown kind of database")
        database = Database(url)
        upgrade_schema(database)
    except (ArgumentError, ValueError) as error:
        raise ServiceError(
            "invalid-setting",
            "ENGINE_SERVICE_DATABASE_URL is not a PostgreSQL URL.",
            "Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, or leave it unset for SQLite.",
        ) from error
    except OperationalError as error:
        raise ServiceError(
            "database-unavailable",
            f"The database cannot be opened: {error.orig}",
            "Check that it is running, and check ENGINE_SERVICE_DATABASE_URL or ENGINE_SERVICE_DATA_DIR.",
        ) from error
    return database
