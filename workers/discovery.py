"""Finds the builders that this host has."""

import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from engine_service.children.exchange import ChildContext, ask_child
from engine_service.options.sizes import GIB
from engine_service.options.targets import Target

_ENTRY_POINT = Path(__file__).with_name("builder") / "run.py"
_PROBE_TIMEOUT_S = 120


@dataclass(frozen=True)
class Installation:
    """A target, and the way to start its builder on this host."""

    target: Target
    python: str

    @property
    def command(self) -> list[str]:
        return [self.python, str(_ENTRY_POINT)]


def discover(scratch_dir: Path) -> list[Installation]:
    deadline = time.monotonic() + _PROBE_TIMEOUT_S
    with tempfile.TemporaryFile(dir=scratch_dir) as output:
        context = ChildContext(scratch_dir, output, 8 * GIB, lambda: time.monotonic() > deadline)
        answer = ask_child([sys.executable, str(_ENTRY_POINT)], {"task": "probe", "builder": "tensorrt-rtx"}, context)
    return [Installation(Target.model_validate(target), sys.executable) for target in answer["result"]["targets"]]
