"""Runs graph tasks for the server, under its limits."""

import os
import tempfile
import threading
import time

from pydantic import BaseModel

from engine_service.builds.service import Service
from engine_service.children.exchange import ChildContext, ChildDied
from engine_service.errors import Evidence, ServiceError
from engine_service.graph.tasks import Result, run_task
from engine_service.settings import limit_exceeded

_child_slots = threading.BoundedSemaphore(max(os.cpu_count() or 1, 2))


def inspect_model(service: Service, request: BaseModel, result_type: type[Result]) -> Result:
    settings = service.settings
    with _child_slots, tempfile.TemporaryFile(dir=settings.scratch_dir) as output:
        deadline = time.monotonic() + settings.inspect_timeout_s
        context = ChildContext(
            settings.scratch_dir, output, settings.inspect_memory_bytes, lambda: time.monotonic() > deadline
        )
        try:
            return run_task(request, result_type, context)
        except ChildDied as died:
            if died.child_exit.stopped or died.child_exit.over_memory:
                setting = "inspect_timeout_s" if died.child_exit.stopped else "inspect_memory_bytes"
                raise limit_exceeded("Reading the model", setting, getattr(settings, setting)) from died
            raise ServiceError(
                "inspection-crashed",
                f"The process that reads the model died ({died}).",
                "The file is probably malformed: run onnx.checker on it, or export it again.",
                [Evidence(line) for line in died.last_lines[-1:]],
            ) from died
