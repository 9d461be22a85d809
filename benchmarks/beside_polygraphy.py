"""Times `engine-service build` beside `polygraphy convert` on the same builder, as medians of alternating runs.

usage: python -m benchmarks.beside_polygraphy FOLDER [--rounds N]    FOLDER holds minilm.onnx and resnet50.onnx
"""

import argparse
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from tests.servers import Server

BOUNDS = ("min", "opt", "max")
STORES = ("database", "folder")
PARALLEL_BUILDS = 8


@dataclass(frozen=True)
class Case:
    filename: str
    inputs: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]

    def ranges(self, extra_batch):
        low, usual, high = self.shapes
        return zip(BOUNDS, (low, usual, (high[0] + extra_batch, *high[1:])), strict=True)


CASES = (
    Case("minilm.onnx", ("input_ids", "attention_mask", "token_type_ids"), ((1, 8), (4, 128), (8, 256))),
    Case("resnet50.onnx", ("pixel_values",), ((1, 3, 224, 224), (4, 3, 224, 224), (8, 3, 224, 224))),
)


def timed_s(work):
    started_at = time.perf_counter()
    work()
    return time.perf_counter() - started_at


def polygraphy(case, path, extra_batch=0):
    command = [Path(sys.executable).with_name("polygraphy"), "convert", path, "--convert-to", "trt"]
    command += ["-o", path.with_name("peer.engine")]
    for bound, shape in case.ranges(extra_batch):
        command += [f"--trt-{bound}-shapes", *(f"{name}:[{','.join(map(str, shape))}]" for name in case.inputs)]
    subprocess.run(command, env=os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": "1"}, check=True, capture_output=True)


def flags(case, extra_batch=0):
    return [
        f"--{bound}Shapes=" + ",".join(f"{name}:{'x'.join(map(str, shape))}" for name in case.inputs)
        for bound, shape in case.ranges(extra_batch)
    ]


def build(server, case, path, *more, extra_batch=0):
    engine_path = path.with_name(f"{extra_batch}.engine")
    done = server.cli("build", path, *flags(case, extra_batch), f"--saveEngine={engine_path}", *more)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)


def write_new_model(source, path):
    """Appends a doc_string field, so that the server has never seen this content."""
    path.write_bytes(source.read_bytes() + b"\x32\x20" + secrets.token_hex(16).encode())


def one_round(case, source, path, servers):
    """Yields each measure's name, its time, and the time of the Polygraphy run beside it."""
    write_new_model(source, path)
    for store, server in servers.items():
        peer_s = timed_s(partial(polygraphy, case, path))
        run = partial(build, server, case, path)
        yield f"New model, first build; blobs in the {store}", timed_s(run), peer_s
        yield f"Known model, --no-cache; blobs in the {store}", timed_s(partial(run, "--no-cache")), peer_s
        if store == "database":
            yield "The same request again", timed_s(run), peer_s
            ask = partial(server.client.submit, server.client.upload_model(path), trtexec=" ".join(flags(case)))
            yield "The API's answer to that alone", timed_s(ask), peer_s


def eight_builds(case, path, server):
    batches = range(1, PARALLEL_BUILDS + 1)
    peer_s = timed_s(lambda: [polygraphy(case, path, extra) for extra in batches])
    with ThreadPoolExecutor(PARALLEL_BUILDS) as pool:
        own_s = timed_s(lambda: list(pool.map(lambda extra: build(server, case, path, extra_batch=extra), batches)))
    return "Eight different builds on two workers", own_s, peer_s


def measure(case, source, rounds):
    times_s = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        path, servers = Path(scratch, case.filename), {}
        for store in STORES:
            blob_url = Path(scratch, "blobs") if store == "folder" else None
            servers[store] = Server(Path(scratch, store), workers=2, blob_url=blob_url)
            stack.callback(servers[store].stop)
            servers[store].start()
        for _ in range(rounds):
            for name, *pair in (*one_round(case, source, path, servers), eight_builds(case, path, servers["database"])):
                times_s[name].append(pair)
    return {name: [median(column) for column in zip(*pairs, strict=True)] for name, pairs in times_s.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for each in CASES:
        for work, (service_s, polygraphy_s) in measure(
            each, arguments.folder / each.filename, arguments.rounds
        ).items():
            ratio = service_s / polygraphy_s
            print(f"{each.filename} | {work} | {service_s:.3f} s | {polygraphy_s:.3f} s | {ratio:.3f}", flush=True)
