"""Builds on a loopback fleet while its parts are killed and its object store breaks, then audits what is stored.

    python -m benchmarks.chaos [--builds 1000] [--seed 1]

The seed fixes the requests and the order of the faults, but not the moment at which each fault strikes.
It needs PostgreSQL and Redis or Valkey, as the tests do. The exit status is 1 if the audit finds a violation.
"""

import argparse
import hashlib
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import obstore
from obstore.store import S3Store
from sqlalchemy import func, select

from engine_service.client import Client
from engine_service.errors import ServiceError
from engine_service.store.blobs import is_unreferenced
from engine_service.store.tables import AttemptRow, BlobRow, JobRow, LogSegmentRow, LooseKeyRow
from engine_service.wire.names import ACTIVE_STATES
from tests import models
from tests.backends import S3, Broker, FlakyS3, LoadBalancer, Postgres
from tests.fleet import ADMIN_TOKEN, Fleet
from tests.servers import eventually

REPLICAS, WORKERS, CLIENTS, MODELS = 2, 4, 10, 3
LEASE_S = 6
PATIENCE_S = 300
WORKER_FAULTS = ["kill_worker"] * 4 + ["freeze_worker"]
STORE_FAULTS = ["store_down", "store_forgets", "store_flips_bits", "store_flickers"]
SERVER_FAULTS = ["kill_replica"] * 3 + ["crash_database", "empty_broker"]
REQUESTS_PER_DUPLICATE = 30


class Chaos:
    def __init__(self, fleet, postgres, store, stack):
        self.fleet, self.postgres, self.store, self.blob_url = fleet, postgres, store, store.s3.new_bucket()
        self.store_is_sound = threading.Lock()
        self.replicas = [fleet.replica(lease_s=LEASE_S, blob_url=self.blob_url) for _ in range(REPLICAS)]
        ports = [replica.port for replica in self.replicas]
        # Each balancer prefers another replica, so that both carry load.
        self.urls = [stack.enter_context(closing(LoadBalancer(order))).url for order in (ports, ports[::-1])]
        self.clients = [stack.enter_context(Client(url, ADMIN_TOKEN)) for url in self.urls]
        self.workers = [fleet.worker(self.urls[number % REPLICAS]) for number in range(WORKERS)]
        self.faults, self.gc_runs = [], 0
        self.load_ended = threading.Event()

    def kill_worker(self, worker):
        _kill_and_restart(worker)

    def kill_replica(self, replica):
        with self.store_is_sound:  # a replica refuses to start without its store
            _kill_and_restart(replica)

    def store_down(self, _):
        self._break_store(lambda method, path: 503)

    def store_forgets(self, _):
        self._break_store(lambda method, path: 404)

    def store_flips_bits(self, _):
        self._break_store(lambda method, path: "flip" if method == "GET" and random.random() < 0.3 else None)

    def store_flickers(self, _):
        self._break_store(lambda method, path: random.choice([404, 500]) if random.random() < 0.2 else None)

    def _break_store(self, fault):
        with self.store_is_sound:
            self.store.fault = fault
            time.sleep(3)
            self.store.fault = lambda method, path: None
        time.sleep(5)

    def freeze_worker(self, worker):
        worker.process.send_signal(signal.SIGSTOP)
        time.sleep(LEASE_S * 1.5)
        worker.process.send_signal(signal.SIGCONT)

    def crash_database(self, _):
        self.postgres.crash()
        time.sleep(1)
        self.postgres.start()

    def empty_broker(self, _):
        self.fleet.broker.close()
        time.sleep(1)
        self.fleet.broker.start()

    def strike(self, deck, victims, seed):
        """Deals from a shuffled deck, so that every kind of fault occurs."""
        dice = random.Random(seed)
        while True:
            for fault in dice.sample(deck, len(deck)):
                if self.load_ended.wait(dice.uniform(1, 5)):
                    return
                getattr(self, fault)(dice.choice(victims))
                self.faults.append(fault)

    def collect_garbage(self):
        """With no grace, so that it also clears uploads that are under way."""
        while not self.load_ended.wait(3):
            _through_outages(self.clients[self.gc_runs % REPLICAS].gc, grace_s=0)
            self.gc_runs += 1

    def request(self, model_ids, number, seed):
        dice = random.Random(f"{seed}/request {number}")
        client, model_id, flags = dice.choice(self.clients), dice.choice(model_ids), ""
        if is_duplicate := dice.random() < 0.2:  # neighbours ask for the same, so that some join work in flight
            level, model_index = divmod(number // REQUESTS_PER_DUPLICATE, MODELS)
            model_id, flags = model_ids[model_index], f"--builderOptimizationLevel={level % 4}"
        asked = {"trtexec": flags, "cache": is_duplicate, "name": f"request {number}"}
        build = _through_outages(client.submit, model_id, idempotency_key=f"{seed}-{number}", **asked)
        if dice.random() < 0.1:
            time.sleep(dice.uniform(0, 8))
            try:
                _through_outages(client.cancel, build.id)
            except ServiceError as error:
                if error.problem.code != "wrong-state":  # it had ended already
                    raise
        ended = client.wait(build.id, PATIENCE_S)
        if ended.engine:  # through the faults too; the client checks the hash
            _through_outages(client.download_engine, ended.id, self.fleet.folder / f"{number}.engine").unlink()
        return ended

    def tracebacks(self):
        paths = self.fleet.folder.glob("*/*.log")
        return sum(path.read_text(errors="replace").count("Traceback (most recent") for path in paths)


def _kill_and_restart(process):
    process.stop(signal.SIGKILL)
    process.log_path.rename(process.folder / f"killed-{process.process.pid}.log")
    process.start()


def _through_outages(request, *arguments, **fields):
    deadline = time.monotonic() + PATIENCE_S
    while True:
        try:
            return request(*arguments, **fields)
        except ServiceError as error:
            if error.status != 503 or time.monotonic() > deadline:
                raise
        time.sleep(0.5)


def _count(service, table, *conditions):
    with service.database.read() as session:
        return session.scalar(select(func.count()).select_from(table).where(*conditions))


def audit_builds(client, builds, answered):
    """`answered` is each build as its requester last saw it."""
    final_states, violations = {build.id: build.state for build in builds}, []
    violations += [f"{seen.id} changed or vanished" for seen in answered if final_states.get(seen.id) != seen.state]
    violations += [
        f"{name} made {count} builds" for name, count in Counter(b.name for b in builds).items() if count > 1
    ]
    for build in builds:
        endings = [event.state for event in build.events if event.state not in ACTIVE_STATES]
        if endings != [build.state] or build.events[-1].state != build.state:
            violations.append(f"{build.id} is {build.state}, with the endings {endings}")
        if build.state == "failed" and build.error.code != "worker-lost":
            violations.append(f"{build.id} failed with {build.error.code}: {build.error.message}")
        if build.state == "succeeded":
            with client.transport.stream("GET", f"/builds/{build.id}/engine") as response:
                if hashlib.sha256(response.read()).hexdigest() != build.engine.sha256:
                    violations.append(f"the engine of {build.id} does not match its hash")
            if client.report(build.id).outcome != "succeeded":
                violations.append(f"the log of {build.id} stops short")
    return violations


def audit_storage(service, stored_keys):
    with service.database.read() as session:
        sha256s = session.scalars(select(BlobRow.sha256)).all()
        listed_keys = set(session.scalars(select(BlobRow.storage_key)))
    counts = {
        "orphaned blobs": _count(service, BlobRow, is_unreferenced()),
        "orphaned objects": sum(not key.startswith("installation-") for key in stored_keys - listed_keys),
        "blobs marked as damaged": _count(service, BlobRow, BlobRow.damaged),
        "loose keys": _count(service, LooseKeyRow),
        "open attempts": _count(service, AttemptRow, AttemptRow.outcome.is_(None)),
        "wrong blobs": sum(hashlib.sha256(b"".join(service.blobs.read(key))).hexdigest() != key for key in sha256s),
    }
    return [f"{count} {what}" for what, count in counts.items() if count]


def apply_load(chaos, build_count, seed):
    paths = [models.small(chaos.fleet.folder, f"{batch}.onnx", batch) for batch in range(1, MODELS + 1)]
    # A first build holds each model; otherwise a clean-up with no grace would remove it.
    answered = [chaos.clients[0].build(path) for path in paths]
    model_ids = [build.model.id for build in answered]
    # Faults overlap, since each front has its own thread.
    fronts = [(SERVER_FAULTS, chaos.replicas), (WORKER_FAULTS, chaos.workers[:2]), (WORKER_FAULTS, chaos.workers[2:])]
    fronts.append((STORE_FAULTS, [None]))
    with ThreadPoolExecutor(len(fronts) + 1) as background, ThreadPoolExecutor(CLIENTS) as clients:
        beside = [background.submit(chaos.strike, *front, f"{seed}/front {n}") for n, front in enumerate(fronts)]
        beside.append(background.submit(chaos.collect_garbage))
        try:
            for build in clients.map(lambda n: chaos.request(model_ids, n, seed), range(MODELS, build_count)):
                answered.append(build)
                if len(answered) % 25 == 0:
                    print(f"{len(answered)} builds, {len(chaos.faults)} faults", file=sys.stderr)
        finally:
            chaos.load_ended.set()
    for task in beside:
        task.result()
    return answered


def run(chaos, build_count, seed):
    started_at, replica = time.monotonic(), chaos.replicas[0]
    answered = apply_load(chaos, build_count, seed)
    load_s = time.monotonic() - started_at
    with replica.stores() as service:
        with suppress(AssertionError):  # the audit names whatever has not come to rest
            eventually(lambda: not _count(service, JobRow, JobRow.state.in_(ACTIVE_STATES)))
            eventually(lambda: not _count(service, LogSegmentRow))
        time.sleep(3)  # the other replica may still be sealing a log
        last_gc = replica.cli("gc", "--grace-s", "0", "--json")
        last_gc.check_returncode()
        builds = list(replica.client.builds())  # also those whose acceptance never reached the requester
        stored_keys = {item["path"] for item in obstore.list(S3Store.from_url(chaos.blob_url)).collect()}
        violations = audit_storage(service, stored_keys) + audit_builds(replica.client, builds, answered)
        with service.database.read() as session:
            outcomes = Counter(session.scalars(select(AttemptRow.outcome)))
    return {
        "seed": seed,
        "load_s": round(load_s),
        "requests": len(answered),
        "builds": len(builds),
        "states": Counter(build.state for build in builds),
        "errors": Counter(build.error.code for build in builds if build.error),
        "cached": sum(build.cached for build in builds),
        "shared": sum(build.shared for build in builds),
        "attempts": outcomes,
        "faults": Counter(chaos.faults),
        "gc_runs_beside_load": chaos.gc_runs,
        "last_gc": json.loads(last_gc.stdout),
        "tracebacks_in_logs": chaos.tracebacks(),
        "violations": violations,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--builds", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep-logs", action="store_true", help="They are kept anyway after a violation.")
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"The processes log to {folder}", file=sys.stderr)
    with ExitStack() as stack:
        postgres, broker = stack.enter_context(closing(Postgres())), stack.enter_context(closing(Broker()))
        fleet = stack.enter_context(closing(Fleet(folder, postgres.new_database(), broker)))
        store = stack.enter_context(closing(FlakyS3(stack.enter_context(closing(S3())))))
        os.environ.update(store.s3.environment, AWS_ENDPOINT=store.endpoint)
        figures = run(Chaos(fleet, postgres, store, stack), arguments.builds, arguments.seed)
    print(json.dumps(figures, indent=2))
    if not (figures["violations"] or arguments.keep_logs):
        shutil.rmtree(folder)
    return 1 if figures["violations"] else 0


if __name__ == "__main__":
    sys.exit(main())
