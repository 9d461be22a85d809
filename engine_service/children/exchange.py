"""Asks a child process one question, through a JSON file each way."""

import json
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from engine_service.children.supervise import Child, ChildExit, start_command, supervise

_LAST_WORDS_BYTES = 2000


class ChildDied(Exception):
    """The child gave no answer."""

    def __init__(self, child_exit: ChildExit, last_lines: list[str]) -> None:
        super().__init__(child_exit.describe())
        self.child_exit = child_exit
        self.last_lines = last_lines

    @property
    def found_disk_full(self) -> bool:
        return any("No space left on device" in line for line in self.last_lines)


@dataclass(frozen=True)
class ChildContext:
    scratch_dir: Path
    output: IO[bytes]
    """Takes all that the child prints; open for reading too."""
    memory_limit_bytes: int
    should_stop: Callable[[], bool]


Starter = Callable[[list[str], Path, IO[bytes]], Child]
"""Starts a child with these arguments, working folder and output."""


def by_command(*command: str, environment: Mapping[str, str] | None = None) -> Starter:
    return lambda arguments, cwd, output: start_command([*command, *arguments], cwd, output, environment=environment)


def ask_child(start: Starter, request: object, context: ChildContext) -> dict[str, Any]:
    """The child's arguments are the request's file and the answer's."""
    with tempfile.TemporaryDirectory(dir=context.scratch_dir) as folder:
        request_path, answer_path = Path(folder, "request.json"), Path(folder, "answer.json")
        request_path.write_text(json.dumps(request), encoding="utf-8")
        # `python -m` imports from the working folder, so that must hold none of the user's files.
        child = start([str(request_path), str(answer_path)], Path(folder), context.output)
        child_exit = supervise(child, context.memory_limit_bytes, context.should_stop)
        if child_exit.status != 0 or not answer_path.exists():
            context.output.seek(max(context.output.seek(0, 2) - _LAST_WORDS_BYTES, 0))
            raise ChildDied(child_exit, context.output.read().decode(errors="replace").splitlines()[-3:])
        answer: dict[str, Any] = json.loads(answer_path.read_bytes())
        return answer
