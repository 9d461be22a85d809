"""The parent's side of a graph task."""

import sys
from typing import TypeVar

from pydantic import BaseModel

from engine_service.children.exchange import ChildContext, ask_child
from engine_service.errors import Problem, ServiceError

Result = TypeVar("Result", bound=BaseModel)


def run_task(request: BaseModel, result_type: type[Result], context: ChildContext) -> Result:
    """The request's class selects the task. A refusal in the child is raised here as a `ServiceError`."""
    command = [sys.executable, "-m", "engine_service.graph", type(request).__name__]
    answer = ask_child(command, request.model_dump(mode="json"), context)
    if "error" in answer:
        raise ServiceError.of(Problem.from_json(answer["error"]), status=answer["status"])
    return result_type.model_validate(answer["result"])
