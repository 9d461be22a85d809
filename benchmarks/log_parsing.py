"""Times the log parser against a loop that applies one regular expression to each line.

usage: log_parsing.py FOLDER        the verbose *.log files in it
       log_parsing.py --large LOG   a 300 MB log made of copies of LOG, a 50 MB line, and a gzip bomb
"""

import gzip
import io
import re
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from engine_service.errors import ServiceError
from engine_service.findings.explain import explain

# The yardstick depends on the expression, so there are two: one that mostly skips a line, and one that reads it.
EXPRESSIONS = {
    "search for a timing": re.compile(r"Tactic: (\S+) Time: (\S+)"),
    "split prefix from text": re.compile(r"^((?:\[[^\]]*\] )*)(.*)"),
}
LOST_BREAK = re.compile(rb" (?=\[\d\d/\d\d/\d{4}-|\[TensorRT\] )")
REPEATS = 7
MB = 1_000_000


def scan(expression: re.Pattern[str], log: bytes) -> int:
    return sum(1 for line in io.TextIOWrapper(io.BytesIO(log), errors="replace") if expression.search(line))


def best_s(work: Callable[[], object]) -> float:
    times_s = []
    for _ in range(REPEATS):
        started = time.process_time()
        work()
        times_s.append(time.process_time() - started)
    return min(times_s)


def compare(folder: Path) -> None:
    total_bytes, total_parse_s, total_scan_s = 0, 0.0, dict.fromkeys(EXPRESSIONS, 0.0)
    for path in sorted(folder.glob("*.log")):
        log = path.read_bytes()
        if not any(run.verbose for run in explain([log]).runs):
            continue
        # The loop needs lines, so it gets its breaks back for free; the parser reads the file as it is.
        lines = LOST_BREAK.sub(b"\n", log) if log.count(b"\n") < 10 else log
        parse_s = best_s(partial(explain, [log]))
        total_bytes += len(log)
        total_parse_s += parse_s
        print(f"{path.name:50} {parse_s * 1000:7.1f} ms", end="")
        for name, expression in EXPRESSIONS.items():
            scan_s = best_s(partial(scan, expression, lines))
            total_scan_s[name] += scan_s
            print(f" {parse_s / scan_s:5.1f}x", end="")
        print()
    print(f"{total_bytes / MB:.1f} MB at {total_bytes / MB / total_parse_s:.1f} MB/s")
    for name, scan_s in total_scan_s.items():
        print(f"{total_parse_s / scan_s:.1f}x the loop: {name}")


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
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    (large if sys.argv[1] == "--large" else compare)(Path(sys.argv[-1]))
