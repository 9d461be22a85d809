"""The parent's side of a graph task."""

from typing import TypeVar

from pydantic import BaseModel

from engine_service.children.exchange import ChildContext, ask_child
from engine_service.children.fork_server import ForkServer
from engine_service.errors import Problem, ServiceError

Result = TypeVar("Result", bound=BaseModel)

fork_server = ForkServer("engine_service.graph")


def run_task(request: BaseModel, result_type: type[Result], context: ChildContext) -> Result:
    """The request's class selects the task. A refusal in the child is raised here as a `ServiceError`."""
    question = {"task": type(request).__name__, "request": request.model_dump(mode="json")}
    answer = ask_child(fork_server.start_child, question, context)
    if "error" in answer:
        raise ServiceError.of(Problem.from_json(answer["error"]), status=answer["status"])
    return result_type.model_validate(answer["result"])
