"""Carries out one task and writes its answer."""

from __future__ import annotations

import json
import os
import sys
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

from . import tasks
from .failure import DISK_FULL_ERRNOS, DISK_FULL_STATUS, BuildFailure


def answer(request: dict[str, Any]) -> dict[str, Any]:
    task = getattr(tasks, request["task"].rpartition(":")[2])(**request["fields"])
    module, function = task.function.split(":")
    try:
        result = getattr(import_module(f"{__package__}.{module}"), function)(task)  # only some modules need NumPy
        return {"result": result and asdict(result)}
    except BuildFailure as failure:
        return {"error": failure.problem}
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS:
            raise
        os._exit(DISK_FULL_STATUS)  # there may be no room for an answer either


def main(request_file: str, answer_file: str) -> None:
    Path(answer_file).write_text(json.dumps(answer(json.loads(Path(request_file).read_bytes()))), encoding="utf-8")
    sys.stdout.flush()
    sys.stderr.flush()
    # The work is done. Tearing down TensorRT and CUDA in Python's order takes time and can crash.
    os._exit(0)
