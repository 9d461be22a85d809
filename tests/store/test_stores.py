"""Blobs, logs and the schema, on a real database."""

import gzip
import hashlib
import random

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import text

from engine_service.builds.files import upload_file
from engine_service.builds.service import Service
from engine_service.errors import ServiceError
from engine_service.settings import Settings
from engine_service.store.chunk_stores import CHUNK_BYTES
from engine_service.store.tables import Base, LogRow

CONTENT = random.Random(0).randbytes(2 * CHUNK_BYTES + 12345)
OFFSETS = st.one_of(st.integers(0, len(CONTENT) + 1), st.sampled_from([CHUNK_BYTES - 1, CHUNK_BYTES, len(CONTENT)]))


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    opened = Service(Settings(data_dir=tmp_path_factory.mktemp("stores")))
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
    def content():
        yield bytes(CHUNK_BYTES)
        service.blobs.clear_loose(untouched_since=float("inf"))
        yield b"rest"

    with pytest.raises(ServiceError, match="stalled"):
        upload_file(service, content())
