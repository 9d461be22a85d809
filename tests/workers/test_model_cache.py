"""The models that the workers of one process share."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from engine_service.wire.common import StoredFile
from workers.model_cache import ModelCache


@pytest.fixture
def downloads():
    return []


@pytest.fixture
def fetch(tmp_path, downloads):
    def download(file, path):
        downloads.append(file.sha256[0])
        path.write_bytes(bytes(file.size_bytes))

    def fetch(letter):
        onnx = StoredFile(sha256=letter * 64, size_bytes=10)
        return fetch.cache.fetch(SimpleNamespace(model_id=onnx.sha256, onnx=onnx, external_files={}), download)

    fetch.cache = ModelCache(tmp_path / "models", capacity_bytes=20)
    return fetch


def size_bytes(fetching):
    with fetching as path:
        return path.stat().st_size


def test_workers_download_a_model_once(fetch, downloads):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(size_bytes, [fetch("a") for _ in range(8)])) == [10] * 8
    assert downloads == ["a"]


def test_the_oldest_model_that_is_not_in_use_makes_room(fetch, downloads):
    with fetch("a") as in_use:
        for letter in "bcb":
            size_bytes(fetch(letter))
        fetch.cache.shrink(0)
        assert in_use.exists()
    assert downloads == list("abcb")


def test_an_upload_is_taken_over_if_it_fits(fetch, downloads, tmp_path):
    for letter, size in (("a", 10), ("b", 21)):
        (tmp_path / "upload").write_bytes(bytes(size))
        fetch.cache.adopt(letter * 64, tmp_path / "upload")
        size_bytes(fetch(letter))
    assert downloads == ["b"]
