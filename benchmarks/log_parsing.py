"""The log parser, beside a loop that applies one regular expression to each line."""

import io
import re
from functools import partial

from benchmarks.figures import Figure, medians, timed_s
from engine_service.findings.explain import explain
from tests.generated_logs import generated_log

# The yardstick depends on the expression, so there are two: one that mostly skips a line, and one that reads it.
EXPRESSIONS = {
    "searches each line for a timing": re.compile(r"Tactic: (\S+) Time: (\S+)"),
    "splits each line's prefix from its text": re.compile(r"^((?:\[[^\]]*\] )*)(.*)"),
}
LOST_BREAK = re.compile(rb" (?=\[\d\d/\d\d/\d{4}-|\[TensorRT\] )")


def scan(expression, logs):
    for log in logs:
        for line in io.TextIOWrapper(io.BytesIO(log), errors="replace"):
            expression.search(line)


def parse(logs):
    for log in logs:
        explain([log])


def measure(scratch, arguments):
    logs = [path.read_bytes() for path in arguments.logs.glob("*.log")] if arguments.logs else [generated_log(900, 100)]
    logs = [log for log in logs if any(run.verbose for run in explain([log]).runs)]
    # The loop needs lines, so it gets lost breaks back for free; the parser reads each file as it is.
    lined = [LOST_BREAK.sub(b"\n", log) if log.count(b"\n") < 10 else log for log in logs]
    subject = f"{sum(map(len, logs)) / 1e6:.1f} MB of {'logs' if arguments.logs else 'generated log'}"
    return medians(
        Figure(f"{subject}; the loop {name}", timed_s(partial(parse, logs)), timed_s(partial(scan, each, lined)), 10)
        for _ in range(arguments.rounds * 3)
        for name, each in EXPRESSIONS.items()
    )
