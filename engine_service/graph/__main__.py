"""The fork server for graph tasks."""

import json
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from engine_service.children.fork_server import serve
from engine_service.errors import ServiceError
from engine_service.graph import contracts

_TASKS = {
    "UnpackRequest": ("archives", "unpack"),
    "DescribeRequest": ("describe", "describe"),
    "PreflightRequest": ("preflight.run", "preflight"),
    "EngineOutputsRequest": ("engine_outputs", "compare_engine_outputs"),
    "PrepareRequest": ("prepare", "prepare"),
}


def run(request_file: str, answer_file: str) -> None:
    question = json.loads(Path(request_file).read_bytes())
    module, function = _TASKS[question["task"]]
    request = getattr(contracts, question["task"]).model_validate(question["request"])
    try:
        result = getattr(import_module(f"engine_service.graph.{module}"), function)(request)
        answer = {"result": result.model_dump(mode="json")}
    except ServiceError as error:
        answer = {"error": asdict(error.problem), "status": error.status}
    Path(answer_file).write_text(json.dumps(answer), encoding="utf-8")


if __name__ == "__main__":
    import_module("engine_service.graph.preflight.run")  # ONNX Runtime is left to each child: it may start threads
    serve(run)
