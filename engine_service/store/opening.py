"""Opens the stores that the settings name."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError, OperationalError

from engine_service.errors import ServiceError
from engine_service.settings import Settings
from engine_service.store.chunk_stores import ChunkStore, DatabaseChunks
from engine_service.store.database import Database, sqlite_url
from engine_service.store.marker import wrong_store
from engine_service.store.schema import stored_revision, upgrade_schema
from engine_service.store.sqlite_chunks import SqliteChunks

RECORDS_FILENAME = "records.sqlite"
BLOBS_FILENAME = "blobs.sqlite"


def open_database(settings: Settings) -> tuple[Database, str]:
    """Creates or migrates the database, and returns it with the installation's id."""
    with _explained():
        database = Database(_database_url(settings))
        return database, upgrade_schema(database)


def open_database_read_only(settings: Settings) -> Database | None:
    """Returns the database as it is, unmigrated, or None if it holds no installation."""
    with _explained():
        url = make_url(_database_url(settings))
        if url.get_backend_name() == "sqlite" and not Path(url.database or "").is_file():
            return None
        database = Database(_database_url(settings), read_only=True)
        with database.read() as session:
            if stored_revision(session.connection()):
                return database
    database.close()
    return None


def open_chunks(settings: Settings, database: Database, *, read_only: bool = False) -> ChunkStore:
    if settings.blob_url:
        with _explained():
            from engine_service.store.object_chunks import ObjectChunks
        try:
            return ObjectChunks(settings.blob_url, read_only=read_only)
        except (ValueError, OSError) as error:
            message = f"ENGINE_SERVICE_BLOB_URL cannot be used: {error}."
            raise ServiceError("invalid-setting", message, "Write it as s3://BUCKET/PREFIX, or as a folder.") from error
    if not database.is_sqlite:
        return DatabaseChunks(database)
    if read_only and not (settings.data_dir / BLOBS_FILENAME).is_file():
        raise wrong_store(f"There is no {BLOBS_FILENAME} in {settings.data_dir}.")
    return SqliteChunks(settings.data_dir / BLOBS_FILENAME, read_only=read_only)


def no_installation(settings: Settings) -> ServiceError:
    place = "The database" if settings.database_url else settings.data_dir
    hint = "Check ENGINE_SERVICE_DATA_DIR and ENGINE_SERVICE_DATABASE_URL, or their flags."
    return ServiceError("invalid-setting", f"{place} holds no builds, models, files or tokens.", hint)


def _database_url(settings: Settings) -> str:
    url = settings.database_url or sqlite_url(settings.data_dir / RECORDS_FILENAME)
    if make_url(url).get_backend_name() not in ("sqlite", "postgresql", "postgres"):
        raise ArgumentError("unknown kind of database")
    return url


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ServiceError(
            "invalid-setting", f"A driver is missing: {error}.", 'Install it: pip install ".[fleet]"'
        ) from error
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
