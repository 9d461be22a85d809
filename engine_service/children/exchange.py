"""Asks a child process one question, through a JSON file each way."""

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from engine_service.children.supervise import ChildExit, run_child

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


def ask_child(
    command: Sequence[str], request: object, context: ChildContext, environment: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """The command gets two more arguments: the request's file and the answer's."""
    with tempfile.TemporaryDirectory(dir=context.scratch_dir) as folder:
        request_path, answer_path = Path(folder, "request.json"), Path(folder, "answer.json")
        request_path.write_text(json.dumps(request), encoding="utf-8")
        child_exit = run_child(
            [*command, str(request_path), str(answer_path)],
            cwd=Path(folder),  # `python -m` imports from here, so it must hold none of the user's files
            output=context.output,
            memory_limit_bytes=context.memory_limit_bytes,
            should_stop=context.should_stop,
            environment=environment,
        )
        if child_exit.status != 0 or not answer_path.exists():
            context.output.seek(max(context.output.seek(0, 2) - _LAST_WORDS_BYTES, 0))
            raise ChildDied(child_exit, context.output.read().decode(errors="replace").splitlines()[-3:])
        answer: dict[str, Any] = json.loads(answer_path.read_bytes())
        return answer
