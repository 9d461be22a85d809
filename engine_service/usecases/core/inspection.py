"""Reads users' models and logs in child processes, under the server's limits."""

import errno
import os
import tempfile
import threading
import time

from engine_service.children.tasks import ChildContext, ChildDied, Result, Task, run_task
from engine_service.errors import Evidence, ServiceError
from engine_service.settings import limit_exceeded
from engine_service.usecases.core.service import Service

_child_slots = threading.BoundedSemaphore(max(os.cpu_count() or 1, 4))


def inspect(service: Service, task: Task[Result], what: str = "model") -> Result:
    """Runs the task in a child process, and turns that one's death into a refusal which says `what` it read."""
    settings = service.settings
    with _child_slots, tempfile.TemporaryFile(dir=service.scratch_dir) as output:
        deadline = time.monotonic() + settings.inspect_timeout_s
        try:
            limits = (settings.inspect_memory_bytes, lambda: time.monotonic() > deadline)
            return run_task(task, ChildContext(service.scratch_dir, output, *limits))
        except ChildDied as died:
            if died.child_exit.stopped or died.child_exit.over_memory:
                setting = "inspect_timeout_s" if died.child_exit.stopped else "inspect_memory_bytes"
                raise limit_exceeded(f"Reading the {what}", setting, getattr(settings, setting)) from died
            if died.found_disk_full:
                raise OSError(errno.ENOSPC, "No space left on device") from died
            raise ServiceError(
                "inspection-crashed",
                f"The process that reads the {what} died ({died}).",
                "The file is probably malformed; make it again. For a model, onnx.checker may say what is wrong.",
                [Evidence(line) for line in died.last_lines[-1:]],
            ) from died
