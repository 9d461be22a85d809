"""Copies an installation into other stores, and leaves the original as it is."""

from dataclasses import dataclass

from sqlalchemy import func, insert, select, text

from engine_service.builds.service import Service
from engine_service.errors import ServiceError
from engine_service.store.tables import (
    Base,
    BlobChunkRow,
    BlobRow,
    BuildRow,
    LooseKeyRow,
    ModelRow,
    TokenRow,
    WorkerRow,
)

_NOT_COPIED = {BlobChunkRow.__tablename__, LooseKeyRow.__tablename__, WorkerRow.__tablename__}
_ROWS_PER_BATCH = 2000


@dataclass
class Moved:
    builds: int
    blobs: int
    size_bytes: int
    damaged_blobs: int


def move_installation(source: Service, destination: Service) -> Moved:
    """The records go last and in one transaction, so a move that was interrupted can simply be run again."""
    with destination.database.read() as session:
        if any(
            session.scalar(select(func.count()).select_from(table)) for table in (BuildRow, ModelRow, BlobRow, TokenRow)
        ):
            message = "The destination already holds builds, models, files or tokens."
            raise ServiceError("in-use", message, "Move into an empty database, before its first server starts.")
    with source.database.read() as session:
        blobs = session.scalars(select(BlobRow)).all()
    damaged_count = sum(not _copy_blob(source, destination, blob) for blob in blobs)
    with source.database.read() as reading, destination.database.write() as writing:
        tables = [table for table in Base.metadata.sorted_tables if table.name not in _NOT_COPIED]
        for table in reversed(tables):  # what a server without builds may have noted, such as targets
            writing.execute(table.delete())
        for table in tables:
            for rows in (
                reading.execute(select(table).execution_options(yield_per=_ROWS_PER_BATCH)).mappings().partitions()
            ):
                writing.execute(insert(table), [dict(row) for row in rows])
            serial = table.autoincrement_column
            if serial is not None and not destination.database.is_sqlite:
                last = writing.scalar(select(func.max(serial))) or 0
                restart = text("SELECT setval(pg_get_serial_sequence(:table, :column), :next, false)")
                writing.execute(restart, {"table": table.name, "column": serial.name, "next": last + 1})
        build_count = writing.scalar(select(func.count()).select_from(BuildRow)) or 0
    return Moved(build_count, len(blobs), sum(blob.size_bytes for blob in blobs), damaged_count)


def _copy_blob(source: Service, destination: Service, blob: BlobRow) -> bool:
    if destination.settings.blob_url and destination.settings.blob_url == source.settings.blob_url:
        return not blob.damaged
    destination.blobs.chunks.delete(blob.storage_key)
    try:
        destination.blobs.chunks.write(blob.storage_key, source.blobs.read(blob.sha256))
    except ServiceError:  # it is now marked as damaged, and so will be its copied record
        destination.blobs.chunks.delete(blob.storage_key)
        return False
    return True
