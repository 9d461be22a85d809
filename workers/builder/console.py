"""The build's log and progress. The log is standard output, so what the library prints itself lands in order."""

from __future__ import annotations

import os
import re
import threading
import time
from pathlib import Path
from typing import Any, Callable

_SEVERITY_TAGS = {"INTERNAL_ERROR": "F", "ERROR": "E", "WARNING": "W", "INFO": "I", "VERBOSE": "V"}
_PHASE_INTERVAL_S = 0.2
_write_lock = threading.Lock()


def log_line(source: str, severity_tag: str, text: str) -> bytes:
    return f"[{time.strftime('%m/%d/%Y-%H:%M:%S')}] [{source}] [{severity_tag}] {text}\n".encode(errors="replace")


def _write(line: bytes) -> None:
    with _write_lock:
        while line:  # unbuffered, so that a crash loses nothing
            line = line[os.write(1, line) :]


def say(text: str, severity_tag: str = "I") -> None:
    _write(log_line("engine-service", severity_tag, text))


def make_logger(trt: Any) -> Any:
    tags = {int(getattr(trt.ILogger.Severity, name)): tag for name, tag in _SEVERITY_TAGS.items()}

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []
            self.unreadable_caches = 0
            self.excluded_capabilities: set[int] = set()
            self.listener: Callable[[str], None] | None = None
            self.write_error: OSError | None = None

        def log(self, severity: Any, message: str) -> None:
            tag = tags[int(severity)]
            if self.listener:
                self.listener(message)
            if tag in "EF":
                self.errors.append(message)
            elif "Failed to deserialize timing cache" in message:
                self.unreadable_caches += 1
            elif "will not be able to run on target" in message:  # RTX's header lists these GPUs all the same
                self.excluded_capabilities |= {int(number) for number in re.findall(r"sm_?(\d+)", message)}
            try:
                _write(log_line("TRT", tag, message))
            except OSError as error:  # TensorRT would swallow it, and the log would have a hole
                self.write_error = error

    return Logger()


def show_phase(phase_path: Path, phase: str) -> None:
    pending = phase_path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
    pending.write_text(phase, encoding="utf-8", errors="replace")
    pending.replace(phase_path)


def make_progress_monitor(trt: Any, phase_path: Path) -> Any:
    """Returns a monitor whose thread publishes the latest of its thousands of callbacks a few times a second."""
    open_phases: dict[str, list[int]] = {}

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.finished = threading.Event()

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            open_phases[name] = [0, steps]

        def step_complete(self, name: str, step: int) -> bool:
            open_phases.get(name, [0])[0] = step + 1
            return True

        def phase_finish(self, name: str) -> None:
            open_phases.pop(name, None)

    def publish() -> None:
        while not monitor.finished.wait(_PHASE_INTERVAL_S):
            for name, (done, steps) in list(open_phases.items())[-1:]:
                show_phase(phase_path, f"{name} ({done}/{steps})" if steps > 1 else name)

    monitor = Monitor()
    threading.Thread(target=publish, daemon=True).start()
    return monitor
