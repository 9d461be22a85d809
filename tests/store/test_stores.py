"""Blobs, logs and the schema, on a real database."""

import gzip
import hashlib
import random
import shutil
from contextlib import closing
from types import SimpleNamespace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import select, text

from engine_service.errors import ServiceError
from engine_service.settings import Settings
from engine_service.store.chunk_stores import CHUNK_BYTES, rechunk
from engine_service.store.tables import Base, BlobRow, LogRow, LooseKeyRow
from engine_service.usecases.core.service import Service
from engine_service.usecases.models.files import upload_file
from tests.servers import eventually

CONTENT = random.Random(0).randbytes(2 * CHUNK_BYTES + 12345)
OFFSETS = st.one_of(st.integers(0, len(CONTENT) + 1), st.sampled_from([CHUNK_BYTES - 1, CHUNK_BYTES, len(CONTENT)]))


@pytest.fixture(scope="module", params=["sqlite", "postgresql", "sqlite+folder", "postgresql+s3"])
def service(request, tmp_path_factory):
    folder, (database, _, blobs) = tmp_path_factory.mktemp("stores"), request.param.partition("+")
    database_url = request.getfixturevalue("postgres").new_database() if database == "postgresql" else ""
    blob_url = request.getfixturevalue("s3").new_bucket() if blobs == "s3" else blobs and str(folder / "blobs")
    opened = Service(Settings(data_dir=folder, database_url=database_url, blob_url=blob_url))
    yield opened
    opened.close()


def test_the_migrations_match_the_tables(service):
    with service.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_a_newer_database_is_refused(tmp_path):
    newer = Service(Settings(data_dir=tmp_path))
    with newer.database.write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    newer.close()
    with pytest.raises(ServiceError, match="newer release"):
        Service(Settings(data_dir=tmp_path))


def test_any_range_of_a_blob_reads_back(service):
    stored = upload_file(service, [CONTENT[:7], CONTENT[7:]])
    assert stored.sha256 == hashlib.sha256(CONTENT).hexdigest()

    @settings(max_examples=30)
    @given(OFFSETS, OFFSETS)
    def check(one, other):
        start, stop = sorted((one, other))
        assert b"".join(service.blobs.read(stored.sha256, start, stop)) == CONTENT[start:stop]

    check()


def test_a_log_reads_the_same_from_any_offset_before_and_after_sealing(service):
    with service.database.write() as session:
        session.add(log := LogRow())
        session.flush()
        for start in range(0, len(CONTENT), 100_000):  # each overlaps the last, as after a lost answer
            service.logs.append(session, log.id, start, CONTENT[start : start + 150_000])
        with pytest.raises(ServiceError, match="holds"):
            service.logs.append(session, log.id, len(CONTENT) + 1, b"gap")

    @settings(max_examples=15)
    @given(OFFSETS)
    def check(offset):
        assert b"".join(service.logs.read(log.id, offset)) == CONTENT[offset:]

    check()
    interrupted = service.logs.read(log.id)
    before_sealing = next(interrupted)
    service.logs.seal(log.id)
    assert before_sealing + b"".join(interrupted) == CONTENT
    check()
    with service.database.read() as session:
        assert gzip.decompress(b"".join(service.blobs.read(session.get(LogRow, log.id).sha256))) == CONTENT


def test_a_clean_up_during_an_upload_fails_it_rather_than_storing_a_hole(service):
    cleared = []

    def content():
        yield bytes(CHUNK_BYTES)
        with service.database.read() as session:
            cleared.extend(session.scalars(select(LooseKeyRow.storage_key)))
        service.blobs.clear_loose(untouched_since=float("inf"))
        yield b"rest"

    with pytest.raises(ServiceError, match="stalled"):
        upload_file(service, content())
    assert [list(service.blobs.chunks.read(key, range(1, 2))) for key in cleared] == [[]]


def test_a_damaged_blob_is_not_served_and_an_upload_mends_it(service):
    content = CONTENT[::-1]
    sha256 = upload_file(service, [content]).sha256
    with service.database.read() as session:
        key = session.get(BlobRow, sha256).storage_key
    service.blobs.chunks.delete(key)
    service.blobs.chunks.write(key, rechunk([content[:-1] + b"?"]))
    served = []
    with pytest.raises(ServiceError, match="damaged"):
        served.extend(service.blobs.read(sha256))
    assert b"".join(served) == content[: 2 * CHUNK_BYTES]
    upload_file(service, [content])
    assert b"".join(service.blobs.read(sha256)) == content


def test_an_empty_blob_and_a_source_that_fails(service):
    assert list(service.blobs.read(upload_file(service, []).sha256)) == []

    def broken():
        yield CONTENT
        raise KeyError("the source's own error")

    with pytest.raises(KeyError):
        upload_file(service, broken())


def test_blobs_leave_sqlite_the_room_that_it_needs_to_delete_them(tmp_path, monkeypatch):
    def on_a_small_disk(_):
        return SimpleNamespace(free=(140 << 20) - sum(path.stat().st_size for path in tmp_path.iterdir()))

    monkeypatch.setattr(shutil, "disk_usage", on_a_small_disk)
    with closing(Service(Settings(data_dir=tmp_path))) as service:
        with pytest.raises(OSError, match="No space"):
            upload_file(service, [CONTENT] * 10)
        assert upload_file(service, [CONTENT]).size_bytes == len(CONTENT)


def test_blobs_move_from_sqlites_log_into_its_file_after_a_pause(tmp_path):
    with closing(Service(Settings(data_dir=tmp_path))) as service:
        upload_file(service, [CONTENT])
        assert eventually(lambda: (tmp_path / "blobs.sqlite").stat().st_size > len(CONTENT))
