"""`move` reads what the release stored, and leaves every byte of it as it is."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.released.test_stored_data import assert_whole
from tests.servers import run_cli

pytestmark = pytest.mark.slow


@pytest.fixture
def original(unpack_installation):
    installation = unpack_installation("sqlite+folder")
    installation.blobs, installation.records = installation.folder / "blobs", installation.settings["data_dir"]
    return installation


def contents(original):
    paths = [*original.blobs.iterdir(), original.records / "records.sqlite"]
    return {path: path.read_bytes() for path in paths if not path.name.startswith("installation-")}


def move(original, *flags, **settings):
    before = contents(original)
    answer = json.loads(run_cli("move", "--json", *flags, **original.settings | settings).stdout)
    assert contents(original) == before
    return answer


@pytest.mark.parametrize("spelling", ["{}/", "file://{}", "{}-link"])
def test_into_its_own_store_under_another_name(original, tmp_path, spelling):
    original.blobs.with_name("blobs-link").symlink_to(original.blobs)
    blob_url = spelling.format(original.blobs)
    moved = move(original, f"--to-data-dir={tmp_path / 'new'}", f"--to-blob-url={blob_url}")
    assert (moved["shares_blob_store"], moved["damaged_blobs"]) == (True, 0)


def test_into_postgresql_with_the_marks_that_the_release_wrongly_set(original, start_server, postgres):
    with closing(sqlite3.connect(original.records / "records.sqlite")) as records, records:
        records.execute("UPDATE blobs SET damaged = 1")
    url = postgres.new_database()
    assert move(original, f"--to-database-url={url}")["damaged_blobs"] == 0
    assert_whole(start_server(token=original.tokens["admin"], workers="0", database_url=url), original)
    verified = json.loads(run_cli("verify", "--json", **original.settings).stdout)
    assert (len(verified["cleared"]), verified["damaged"]) == (verified["blobs"], [])


@pytest.mark.parametrize("mistake", ["no blob_url", "another blob_url", "another data_dir", "onto itself"])
def test_a_mistake_is_refused_and_creates_nothing(original, tmp_path, mistake):
    wrong = {
        "no blob_url": {"blob_url": ""},
        "another blob_url": {"blob_url": tmp_path / "typo"},
        "another data_dir": {"data_dir": tmp_path / "typo"},
    }
    destination = original.records if mistake == "onto itself" else tmp_path / "new"
    error = move(original, f"--to-data-dir={destination}", **wrong.get(mistake, {}))["error"]
    assert error["code"] == ("in-use" if mistake == "onto itself" else "invalid-setting")
    assert [path.name for path in tmp_path.iterdir()] == ["installation"]


def test_a_file_that_cannot_be_read_stops_the_move_until_verify_has_marked_it(original, tmp_path):
    next(original.blobs.iterdir()).write_bytes(b"rotten")
    flags = f"--to-data-dir={tmp_path / 'new'}"
    assert move(original, flags)["error"]["code"] == "move-failed"
    assert run_cli("verify", **original.settings).returncode == 1
    assert move(original, flags)["damaged_blobs"] == 1


def test_into_a_database_that_once_ran_on_the_originals_store(original, start_server, tmp_path):
    start_server(data_dir=tmp_path / "new", blob_url=original.blobs, workers="0").stop()
    moved = move(original, f"--to-data-dir={tmp_path / 'new'}", f"--to-blob-url={tmp_path / 'blobs'}")
    assert not moved["shares_blob_store"] and len(list((tmp_path / "blobs").iterdir())) == moved["blobs"] + 1
