"""The whole `engine-service build` command, beside `polygraphy convert` on the same builder."""

import os
import random
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import onnx

from benchmarks.figures import Figure, timed_s
from benchmarks.real_models import fetch_real_models
from tests.servers import Server

FIRST_AND_KNOWN_GOALS = {"the database": (1.6, 1.35), "a folder": (1.35, 1.15)}
PARALLEL_BUILDS = 8
EIGHT, PEER, PEER_EIGHT_TIMES = "eight builds on two workers", "Polygraphy", "Polygraphy eight times"
SETTLING_S = 4  # for the server to seal the log, and SQLite to make its checkpoint


def shapes_by_bound(model, extra_batch):
    low, usual, high = model.min_opt_max
    return {"min": low, "opt": usual, "max": (high[0] + extra_batch, *high[1:])}.items()


def polygraphy(model, extra_batch=0):
    command = [Path(sys.executable).with_name("polygraphy"), "convert", model.path, "--convert-to", "trt"]
    command += ["-o", model.path.with_name(f"{extra_batch}.engine")]
    for bound, shape in shapes_by_bound(model, extra_batch):
        command += [f"--trt-{bound}-shapes", *(f"{name}:[{','.join(map(str, shape))}]" for name in model.inputs)]
    subprocess.run(command, env=os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": "1"}, check=True, capture_output=True)


def flags(model, extra_batch=0):
    return [
        f"--{bound}Shapes=" + ",".join(f"{name}:{'x'.join(map(str, shape))}" for name in model.inputs)
        for bound, shape in shapes_by_bound(model, extra_batch)
    ]


def build(server, model, extra_batch=0, more=()):
    engine_path = model.path.with_name(f"{extra_batch}.engine")
    done = server.cli("build", model.path, *flags(model, extra_batch), f"--saveEngine={engine_path}", *more)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)


def from_rest_s(model, work):
    """Neither tool finds an engine to overwrite, or shares the machine with work that the other put off."""
    for engine_path in model.path.parent.glob("*.engine"):
        engine_path.unlink()
    time.sleep(SETTLING_S)
    os.sync()
    return timed_s(work)


def change_a_weight(source, destination):
    """Writes a model that no server has built."""
    model = onnx.load(source)
    weight = max(model.graph.initializer, key=lambda tensor: tensor.ByteSize())
    values = onnx.numpy_helper.to_array(weight).copy()
    values.flat[0] = random.uniform(-0.01, 0.01)
    weight.CopyFrom(onnx.numpy_helper.from_array(values, weight.name))
    onnx.save(model, destination)


def one_round(source, model, servers):
    """Yields each kind of work with its time and its goal."""
    change_a_weight(source, model.path)
    time_s, peer = partial(from_rest_s, model), partial(polygraphy, model)
    for store, server in servers.items():
        (first_goal, known_goal), own = FIRST_AND_KNOWN_GOALS[store], partial(build, server, model)
        yield f"first build, blobs in {store}", time_s(own), first_goal
        yield PEER, time_s(peer), None
        yield f"known model, `--no-cache`, blobs in {store}", time_s(partial(own, more=["--no-cache"])), known_goal
        yield PEER, time_s(peer), None
    server = servers["the database"]
    yield "the same request again", time_s(partial(build, server, model)), 0.25
    ask = partial(server.client.submit, server.client.upload_model(model.path), trtexec=" ".join(flags(model)))
    yield "the API's answer alone", timed_s(ask), 0.01
    batches = range(1, PARALLEL_BUILDS + 1)
    with ThreadPoolExecutor(PARALLEL_BUILDS) as pool:
        yield EIGHT, time_s(lambda: list(pool.map(partial(build, server, model), batches))), 0.8
    yield PEER_EIGHT_TIMES, time_s(lambda: list(map(peer, batches))), None


def measure(scratch, arguments):
    for source in fetch_real_models(arguments.models):
        model, servers, times_s = replace(source, path=scratch / source.path.name), {}, defaultdict(list)
        with ExitStack() as stack:
            for store in FIRST_AND_KNOWN_GOALS:
                folder = scratch / model.title / store
                servers[store] = Server(folder, workers=2, blob_url=folder / "blobs" if store == "a folder" else None)
                stack.enter_context(servers[store])
            for _ in range(arguments.rounds):
                for work, time_s, goal in one_round(source.path, model, servers):
                    times_s[work, goal].append(time_s)
        for (work, goal), own_s in times_s.items():
            if goal:
                peer_s = times_s[PEER_EIGHT_TIMES if work == EIGHT else PEER, None]
                yield Figure(f"{model.title}: {work}", median(own_s), median(peer_s), goal)
