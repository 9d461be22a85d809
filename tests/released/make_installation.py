"""Has a release write `installation.tar.xz`: one history, in each of the four kinds of store.

cd RELEASE && PYTHONPATH=. python CLONE/tests/released/make_installation.py

Beside the stores it holds the models, the tokens, and what that release answered about each build.
"""

import gzip
import hashlib
import json
import shutil
import subprocess
import tarfile
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx

from tests import models
from tests.backends import Postgres
from tests.servers import RemoteWorker, Server, run_cli

GRAPH = """g (float[1,8] x) => (float[1,8] y) { [first] h = MatMul (x, w) [second] y = Tanh (h) }"""


def write_models(folder):
    model = models.from_text(GRAPH)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(64, dtype="f").reshape(8, 8) / 64, "w"))
    onnx.save(model, folder / "tiny.onnx")
    onnx.save(model, folder / "split.onnx", save_as_external_data=True, location="split.bin", size_threshold=0)
    onnx.save(
        models.from_text("g (float[1,8] x) => (float[1,8] y) { y = my.Op (x) }", domains=', "my" : 1'),
        folder / "custom.onnx",
    )
    np.save(folder / "samples.npy", np.linspace(-1, 1, 32, dtype="f").reshape(4, 8))


def fill(server, worker, folder):
    from tests.api.test_imports import TWO_RUNS  # where the release has it

    client, tiny = server.client, folder / "tiny.onnx"
    with worker:
        client.pin(client.build(tiny, name="pinned", labels={"stage": "production"}).id)
        client.build(tiny, name="cached")
        client.build(folder / "split.onnx", name="split")
        client.build(folder / "custom.onnx", name="failed", preflight=False)
        samples = client.upload_file(folder / "samples.npy").sha256
        client.build(tiny, {"precision": "fp16", "samples": samples}, name="converted")
        client.build(tiny, trtexec="--layerPrecisions=first:fp32,*:fp16", name="wildcard last")
        client.wait_for_sweep(client.sweep(client.upload_model(tiny), {"workspace": ["1G", "2G"]}, name="swept").id)
    server.http.post("/imports?name=imported", content=gzip.compress(TWO_RUNS.encode(), mtime=0)).raise_for_status()
    client.cancel(client.submit(client.upload_model(tiny), trtexec="--bf16", name="cancelled").id)
    client.submit(client.upload_model(tiny), trtexec="--noTF32", name="queued")
    time.sleep(3)  # until the logs are sealed


def answers(http):
    """By path: the JSON, or the SHA-256 of any other answer."""
    paths = ["/models", "/sweeps", "/tokens", "/tactics?losers=true"]
    paths += [f"/sweeps/{sweep['id']}" for sweep in http.get("/sweeps").json()["items"]]
    for build in http.get("/builds").json()["items"]:
        parts = ["", "/log", "/log?original=true", "/layers", "/candidates", "/report"]
        parts += [f"/files/{role}" for role in build["files"]] + (["/engine", "/manifest"] if build["engine"] else [])
        paths += [f"/builds/{build['id']}{part}" for part in parts]
    return {path: summarise(http.get(path)) for path in paths}


def summarise(response):
    response.raise_for_status()
    is_json = response.headers["content-type"] == "application/json"
    return response.json() if is_json else hashlib.sha256(response.content).hexdigest()


def copy_into_other_stores(data_dir, kept):
    def move(*flags):
        run_cli("move", *flags, data_dir=data_dir).check_returncode()

    move(f"--to-data-dir={kept / 'sqlite+folder'}", f"--to-blob-url={kept / 'blobs'}")
    with closing(Postgres()) as postgres:
        for name, flags in (("postgresql", []), ("postgresql+folder", [f"--to-blob-url={kept / 'blobs'}"])):
            move(f"--to-database-url={(url := postgres.new_database())}", *flags)
            subprocess.run([postgres.bin / "pg_dump", "--no-owner", "-f", kept / f"{name}.sql", url], check=True)
    (kept / "sqlite").mkdir()
    for path in data_dir.glob("*.sqlite"):
        shutil.copy(path, kept / "sqlite")


def main(folder):
    (kept := folder / "installation").mkdir()
    write_models(kept)
    data_dir = folder / "server/data"
    tokens = {
        name: run_cli("token", "create", name, "--role", role, data_dir=data_dir).stdout.strip()
        for name, role in (("admin", "admin"), ("worker", "worker"), ("revoked", "read"))
    }
    run_cli("token", "revoke", "revoked", data_dir=data_dir)
    with Server(folder / "server", token=tokens["admin"], workers="0") as server:
        fill(server, RemoteWorker(folder / "worker", url=server.url, token=tokens["worker"]), kept)
        (kept / "expected.json").write_text(json.dumps({"tokens": tokens, "answers": answers(server.http)}))
    copy_into_other_stores(data_dir, kept)
    with tarfile.open(Path(__file__).with_name("installation.tar.xz"), "w:xz") as archive:
        archive.add(kept, ".")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
