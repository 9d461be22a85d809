"""Carries out one request and writes its answer."""

from __future__ import annotations

import json
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from .failure import DISK_FULL_ERRNOS, DISK_FULL_STATUS, BuildFailure

# Imported on demand, since only some tasks need NumPy.
_TASKS = {
    "devices": ("cuda", "list_devices"),
    "probe": ("probe", "probe"),
    "probe_plugin": ("probe", "probe_plugin"),
    "runtimes": ("probe", "list_runtimes"),
    "build": ("build", "build"),
    "merge_caches": ("timing_cache", "merge_caches"),
    "measure": ("measure", "measure"),
}


def answer(request: dict[str, Any]) -> dict[str, Any]:
    module, function = _TASKS[request["task"]]
    try:
        return {"result": getattr(import_module(f"{__package__}.{module}"), function)(request)}
    except BuildFailure as failure:
        return {"error": failure.problem, "error_is_fallback": failure.see_log}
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
