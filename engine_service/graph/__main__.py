"""The child's side of a graph task: `python -m engine_service.graph TASK REQUEST_FILE ANSWER_FILE`."""

import json
import sys
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from engine_service.errors import ServiceError
from engine_service.graph import contracts

# Imported on demand: ONNX Runtime, which only some tasks need, is slow to load.
_TASKS = {
    "UnpackRequest": ("archives", "unpack"),
    "DescribeRequest": ("describe", "describe"),
    "PreflightRequest": ("preflight.run", "preflight"),
    "EngineOutputsRequest": ("engine_outputs", "compare_engine_outputs"),
    "PrepareRequest": ("prepare", "prepare"),
}


def main(task: str, request_file: str, answer_file: str) -> None:
    module, function = _TASKS[task]
    request = getattr(contracts, task).model_validate_json(Path(request_file).read_bytes())
    try:
        result = getattr(import_module(f"engine_service.graph.{module}"), function)(request)
        answer = {"result": result.model_dump(mode="json")}
    except ServiceError as error:
        answer = {"error": asdict(error.problem), "status": error.status}
    Path(answer_file).write_text(json.dumps(answer), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
