"""Opens the stores that the settings name."""

from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError, OperationalError

from engine_service.errors import ServiceError
from engine_service.settings import Settings
from engine_service.store.chunk_stores import ChunkStore, DatabaseChunks
from engine_service.store.database import Database, sqlite_url
from engine_service.store.schema import upgrade_schema
from engine_service.store.tables import Base, BlobChunkRow

RECORDS_FILENAME = "records.sqlite"
BLOBS_FILENAME = "blobs.sqlite"


def open_stores(settings: Settings) -> tuple[Database, ChunkStore]:
    database = _open_database(settings)
    if not database.is_sqlite:
        return database, DatabaseChunks(database)
    chunk_database = Database(sqlite_url(settings.data_dir / BLOBS_FILENAME), page_size_bytes=32768)
    with chunk_database.write() as session:
        Base.metadata.tables[BlobChunkRow.__tablename__].create(session.connection(), checkfirst=True)
    return database, DatabaseChunks(chunk_database)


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
