"""A measured figure beside its yardstick, and how it is timed and printed."""

import time
from collections import defaultdict
from dataclasses import dataclass
from statistics import median

TABLE_HEAD = "| Work | Measured | Yardstick | Ratio | Goal |\n| --- | --- | --- | --- | --- |"


@dataclass(frozen=True)
class Figure:
    work: str
    measured: float
    yardstick: float
    goal_ratio: float | None
    unit: str = "s"

    def __str__(self):
        ratio = self.measured / self.yardstick
        goal = f"{self.goal_ratio:g}, {'met' if ratio <= self.goal_ratio else 'missed'}" if self.goal_ratio else "none"
        measured, yardstick = (self._spelled(value) for value in (self.measured, self.yardstick))
        return f"| {self.work} | {measured} | {yardstick} | {ratio:.{3 if ratio < 0.1 else 2}f} | {goal} |"

    def _spelled(self, value):
        if self.unit != "s":
            return f"{value:.0f} {self.unit}"
        return f"{value:.2f} s" if value >= 0.2 else f"{value * 1000:.1f} ms"


def timed_s(work):
    started_at = time.perf_counter()
    work()
    return time.perf_counter() - started_at


def medians(figures):
    """One figure for each kind of work, from all its rounds."""
    by_work = defaultdict(list)
    for figure in figures:
        by_work[figure.work].append(figure)
    for work, rounds in by_work.items():
        measured, yardstick = median(each.measured for each in rounds), median(each.yardstick for each in rounds)
        yield Figure(work, measured, yardstick, rounds[0].goal_ratio, rounds[0].unit)
