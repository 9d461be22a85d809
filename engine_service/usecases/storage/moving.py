"""Copies an installation into other stores. The original is only ever read, whichever release wrote it."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any

from alembic import command
from sqlalchemy import JSON, Connection, MetaData, event, func, insert, select, text, update

from engine_service.errors import ServiceError
from engine_service.settings import Settings
from engine_service.store import tables
from engine_service.store.checked_reads import BLOB_RECORDS, BadChunk, BlobRecord, is_sound, list_blobs, read_checked
from engine_service.store.chunk_stores import ChunkStore
from engine_service.store.marker import holds_listed_blobs, is_same_store, wrong_store
from engine_service.store.opening import no_installation, open_chunks, open_database_read_only
from engine_service.store.schema import migrate, stored_revision
from engine_service.usecases.core.service import Service

_NOT_COPIED = {"alembic_version", "installation", "blob_chunks", "loose_keys", "workers"}
_ROWS_PER_BATCH = 2000


@dataclass
class Moved:
    builds: int
    blobs: int
    size_bytes: int
    damaged_blobs: int
    shares_blob_store: bool
    """Both databases now list the same blobs, so a deletion in one would take them from the other."""


def move_installation(source: Settings, destination: Settings) -> Moved:
    """Copies and verifies the blobs, then the records in one transaction, so that it can simply be run again."""
    if has_content(destination):
        message = "The destination already holds builds, models, files or tokens."
        raise ServiceError("in-use", message, "Move into an empty database, before its first server starts.")
    if not has_content(source) or (records := open_database_read_only(source)) is None:
        raise no_installation(source)
    with ExitStack() as stack:
        stack.callback(records.close)
        chunks = stack.enter_context(closing(open_chunks(source, records, read_only=True)))
        if not holds_listed_blobs(records, chunks):
            raise wrong_store("It holds none of them.")
        copy = stack.enter_context(closing(Service(destination)))
        copy.blobs.marker.require_at_start()
        is_one_store = is_same_store(copy.blobs.chunks, chunks)
        blobs = list_blobs(records)
        lost = [blob for blob in blobs if not _copy_blob(blob, chunks, None if is_one_store else copy.blobs.chunks)]
        if unexpected := [blob.sha256 for blob in lost if not blob.damaged]:
            raise _not_copied(
                f"{len(unexpected)} of the {len(blobs)} files cannot be read, such as {unexpected[0]}",
                "Check the blob store. If they are lost, `engine-service verify` marks them, and the move can go on.",
            )
        copy.blobs.marker.require()
        with records.read() as reading, copy.database.write() as writing:
            if {row.sha256 for row in reading.execute(BLOB_RECORDS)} != {blob.sha256 for blob in blobs}:
                raise _not_copied("the original changed meanwhile", "Stop all its servers, and run it again.")
            _copy_records(reading.connection(), writing.connection())
            writing.merge(tables.InstallationRow(id=copy.installation_id))
            _mark_only(writing.connection(), lost)
            build_count = writing.scalar(select(func.count()).select_from(tables.BuildRow)) or 0
    return Moved(build_count, len(blobs), sum(blob.size_bytes for blob in blobs), len(lost), is_one_store)


def has_content(settings: Settings) -> bool:
    """Returns whether the database holds any build, model, file or token, without creating or migrating it."""
    if (database := open_database_read_only(settings)) is None:
        return False
    with closing(database), database.read() as session:
        kinds = (tables.BuildRow, tables.ModelRow, tables.BlobRow, tables.TokenRow)
        return any(session.scalar(select(func.count()).select_from(kind)) for kind in kinds)


def _not_copied(reason: str, hint: str) -> ServiceError:
    return ServiceError("move-failed", f"No records were copied, since {reason}. The original is as it was.", hint)


def _copy_blob(blob: BlobRecord, source: ChunkStore, destination: ChunkStore | None) -> bool:
    """Returns whether the blob is whole at its destination, which is None if it is to stay where it is."""
    if destination is None:
        return is_sound(source, blob)
    if list(destination.read(blob.storage_key, range(1))):
        if is_sound(destination, blob):  # from an earlier run, or a copy of the store made by hand
            return True
        if not is_sound(source, blob):
            return False
        destination.delete(blob.storage_key)
    with suppress(BadChunk):
        destination.write(blob.storage_key, read_checked(source, blob))
        if not is_sound(destination, blob):
            raise _not_copied(f"the copy of {blob.sha256} reads back wrong", "Check the new store, and run it again.")
        return True
    return False


def _copy_records(source: Connection, destination: Connection) -> None:
    """Takes the empty destination back to the source's schema, fills it, and migrates it like any older database."""
    migrate(command.downgrade, destination, str(stored_revision(source)))
    originals, copies = _reflect(source), _reflect(destination)
    copied = [table for table in copies.sorted_tables if table.name not in _NOT_COPIED]
    for table in reversed(copied):  # what a server without builds may have noted, such as targets
        destination.execute(table.delete())
    for table in copied:
        rows = select(originals.tables[table.name]).execution_options(yield_per=_ROWS_PER_BATCH)
        for batch in source.execute(rows).mappings().partitions():
            destination.execute(insert(table), [dict(row) for row in batch])
        if (serial := table.autoincrement_column) is not None and destination.dialect.name != "sqlite":
            last = destination.scalar(select(func.max(serial))) or 0
            restart = text("SELECT setval(pg_get_serial_sequence(:table, :column), :next, false)")
            destination.execute(restart, {"table": table.name, "column": serial.name, "next": last + 1})
    migrate(command.upgrade, destination, "head")


def _reflect(connection: Connection) -> MetaData:
    schema = MetaData()

    @event.listens_for(schema, "column_reflect")
    def keep_nulls(_inspector: object, _table: object, column: dict[str, Any]) -> None:
        if isinstance(column["type"], JSON):
            column["type"] = JSON(none_as_null=True)

    schema.reflect(connection)
    return schema


def _mark_only(connection: Connection, lost: Sequence[BlobRecord]) -> None:
    connection.execute(update(tables.BlobRow).filter_by(damaged=True).values(damaged=False))
    for blob in lost:
        connection.execute(update(tables.BlobRow).filter_by(sha256=blob.sha256).values(damaged=True))
