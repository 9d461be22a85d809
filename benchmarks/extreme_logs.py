"""Processor time and peak memory of the log parser on a 300 MB log, a 50 MB line and a gzip bomb.

usage: python -m benchmarks.extreme_logs LOG    the large inputs are made of copies of LOG
"""

import gzip
import resource
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from engine_service.errors import ServiceError
from engine_service.findings.explain import explain

MB = 1_000_000


def copies(piece: bytes, size_bytes: int) -> Iterator[bytes]:
    return (piece for _ in range(size_bytes // len(piece) + 1))


def bomb() -> Iterator[bytes]:
    member = gzip.compress(b"\n" * 10 * MB)
    return (member for _ in range(1000))


def measure(name: str, log: bytes) -> str:
    inputs = {
        "300 MB log": lambda: copies(log, 300 * MB),
        "300 MB, nothing to keep": lambda: copies(b"[V] [TRT] Searching for input: x\n" * 9999, 300 * MB),
        "50 MB line of messages": lambda: copies(log.replace(b"\n", b" "), 50 * MB),
        "50 MB line of one letter": lambda: copies(b"a" * MB, 50 * MB),
        "10 GB gzip bomb": bomb,
    }
    started = time.process_time()
    try:
        result = f"{sum(len(run.candidates) for run in explain(inputs[name]()).runs):,} candidates"
    except ServiceError as refusal:
        result = refusal.problem.code
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    return f"{name:26} {time.process_time() - started:6.1f} s {peak_mb:5.0f} MB  {result}"


def large(path: Path) -> None:
    names = ("300 MB log", "300 MB, nothing to keep", "50 MB line of messages", "50 MB line of one letter")
    for name in (*names, "10 GB gzip bomb"):
        # A process each, since peak memory never falls.
        with ProcessPoolExecutor(1) as pool:
            print(pool.submit(measure, name, path.read_bytes()).result(), flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    large(Path(sys.argv[1]))
