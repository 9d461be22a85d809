"""Ties the messages that we understand to the functions that read them."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from engine_service.buildlog.messages import Message
from engine_service.buildlog.run_state import RunState

KEY_CHARS = 5
"""A message's first characters select the few rules worth trying."""

Match = re.Match[str]
Handler = Callable[[RunState, Match, Message], None]
Opens = Callable[[RunState, Message], bool]


@dataclass(frozen=True, slots=True)
class Rule:
    match: Callable[[str], Match | None]
    read: Handler
    opens: Opens | None
    """Whether, given the run so far, this message belongs to the next one."""
    proof: bool
    """Only TensorRT and its tools write it. Other rules apply once something has proved that much."""


class Rules:
    def __init__(self) -> None:
        self.by_start: list[tuple[str, Rule]] = []
        self.by_phrase: list[tuple[str, Rule]] = []

    def starting(
        self, start: str | tuple[str, ...], rest: str = "", *, opens: Opens | None = None, proof: bool = True
    ) -> Callable[[Handler], Handler]:
        """Registers a handler for messages that begin with fixed words, which become group 1, and then match `rest`."""
        starts = (start,) if isinstance(start, str) else start
        pattern = re.compile(f"({'|'.join(map(re.escape, starts))}){rest}", re.ASCII)

        def register(read: Handler) -> Handler:
            rule = Rule(pattern.match, read, opens, proof)
            self.by_start += [(key, rule) for key in {words[:KEY_CHARS] for words in starts}]
            return read

        return register

    def containing(self, phrase: str, rest: str = "") -> Callable[[Handler], Handler]:
        """Registers a handler for messages that begin with a name, which is all that precedes the match."""
        pattern = re.compile(re.escape(phrase) + rest, re.ASCII)

        def register(read: Handler) -> Handler:
            self.by_phrase.append((phrase, Rule(pattern.search, read, None, True)))
            return read

        return register


def name_before(match: Match) -> str:
    return match.string[: match.start()].rstrip()
