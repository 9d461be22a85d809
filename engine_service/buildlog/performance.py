"""What trtexec measured: latency, throughput and the per-layer profile."""

import re

from engine_service.buildlog.messages import Message
from engine_service.buildlog.report import Latency, Performance, ProfileRow
from engine_service.buildlog.rules import Match, Rules
from engine_service.buildlog.run_state import RunState
from engine_service.buildlog.values import NUMBER

RULES = Rules()

_METRICS = {
    "Latency": "latency",
    "Host Latency": "latency",
    "Host latency": "latency",
    "Enqueue Time": "enqueue",
    "H2D Latency": "host_to_device",
    "D2H Latency": "device_to_host",
    "GPU Compute Time": "gpu_compute",
    "GPU Compute": "gpu_compute",
}
_STATISTIC = re.compile(rf"(min|max|mean|median|percentile\(({NUMBER})%\)) = ({NUMBER}) ms", re.ASCII)
_FIGURE = re.compile(NUMBER, re.ASCII)


def _performance(state: RunState) -> Performance:
    state.run.performance = state.run.performance or Performance()
    return state.run.performance


@RULES.starting(("Throughput", "throughput"), rf": ({NUMBER}) qps", proof=False)
def _throughput(state: RunState, match: Match, message: Message) -> None:
    # 7.x prints 0 for every explicit-batch network, which is no measurement.
    _performance(state).throughput_qps = float(match[2]) or None


@RULES.starting(tuple(_METRICS), r"(?:$|: (min = .*))", proof=False)
def _metric(state: RunState, match: Match, message: Message) -> None:
    if message.prefix.foreign and not match[2]:
        return
    latency = state.latency = Latency(line=message.line, column=message.column)
    setattr(_performance(state), _METRICS[match[1]], latency)
    for name, percentile, time_ms in _STATISTIC.findall(match[2] or ""):
        if percentile:
            latency.percentiles_ms[percentile] = float(time_ms)
        else:
            setattr(latency, f"{name}_ms", float(time_ms))


@RULES.starting(
    ("min: ", "max: ", "mean: ", "median: ", "percentile: "), rf"({NUMBER}) ms(?: at ({NUMBER})%)?", proof=False
)
def _statistic(state: RunState, match: Match, message: Message) -> None:
    """Reads one figure of TensorRT 7, which gives each a line under the metric's name."""
    if state.latency is None:
        return
    if match[1] != "percentile: ":
        setattr(state.latency, f"{match[1][:-2]}_ms", float(match[2]))
    elif match[3]:
        state.latency.percentiles_ms[match[3]] = float(match[2])


@RULES.starting("=== Profile (", r"\d+ iterations")
def _profile_heading(state: RunState, match: Match, message: Message) -> None:
    state.run.layer_profile, state.block, state.profile_columns = [], "profile", None
    state.loaded = True


def read_profile_row(state: RunState, message: Message) -> bool:
    """Reads the heading or a row of the profile table; False once it has ended."""
    text = message.text
    if state.profile_columns is None:
        if "Time" not in text:
            return not text
        state.profile_columns = (text.startswith("Layer"), "Median" in text)
        return True
    name_first, has_median = state.profile_columns
    count = 3 + has_median
    cells = text.rsplit(None, count) if name_first else text.split(None, count)
    if len(cells) <= count:
        return False
    name = cells.pop(0 if name_first else -1)
    if name == "Total" or not all(_FIGURE.fullmatch(cell) for cell in cells):
        return False
    total_ms, average_ms, *median_ms, percent = map(float, cells)
    state.run.layer_profile.append(ProfileRow(name, total_ms, average_ms, median_ms[0] if median_ms else None, percent))
    return True
