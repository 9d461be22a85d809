"""Text to messages: one for each line, or for each stretch that was a line before its breaks were lost."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from engine_service.buildlog.prefixes import CARRIER, NO_PREFIX, Prefix, find_prefixes, split_homemade_prefix

MAX_MESSAGE_CHARS = 1 << 17

_COLOUR = re.compile(r"(?:\x1b|#033|\u241b)\[[0-9;?]{0,40}[A-Za-z]")
_MASK_DIGITS = str.maketrans("123456789", "000000000")
_DOCKER_JSON = '{"log":"'
# Lines that have no prefix, so that only their first words show where they began.
_LINE_OPENERS = [
    (words, re.compile(pattern))
    for words, pattern in [
        ("&&&& ", r"&&&& [RPF]"),
        ("Layer(", r"Layer\(\w+\): "),
        (", LayerType: ", r"Name: (?<!\{ Name: )(?<!TacticName: )(?=[^,]*(?:,(?! \w+: )[^,]*){0,64}, LayerType: )"),
        (", IOMode: ", r"Name: (?=[^,]{0,500}, IOMode: )"),
        ("Bindings:", r"Bindings:"),
        ("I/O Tensors:", r"I/O Tensors:"),
        (" out of ", r"\*{15} Autotuning (?<!\] \*{15} Autotuning )(?<!: \*{15} Autotuning )"),
        ("Input filename:", r"Input filename:"),
        ("Traceback (most", r"Traceback \(most"),
        ("In node ", r"In node \d+ (?:\(|with name)"),
        ("TensorRT: ", r"TensorRT: (?:starting export|export |input |output |building |enabling )"),
        ("Ultralytics ", r"Ultralytics (?:YOLOv)?\d"),
        ("Segmentation fault", r"Segmentation fault"),
        ("Aborted (core", r"Aborted \(core"),
        ("terminate called", r"terminate called"),
        ("Killed", r"Killed\s*$"),
    ]
]


@dataclass(slots=True)
class Message:
    text: str
    prefix: Prefix
    line: int
    column: int | None = None
    """Set where the line holds more than one message."""


def read_messages(texts: Iterable[str]) -> Iterator[Message]:
    splitter = _LineSplitter()
    number = 0
    unfinished = ""
    consumed_chars = 0  # of the unfinished line, where it is too long to hold
    lead, prefix = "\n", NO_PREFIX
    for text in chain(texts, ["\n"]):
        text = unfinished + text
        if "\x1b" in text or "#033" in text or "\u241b" in text:
            text = _COLOUR.sub("", text)
        lines = text.split("\n")
        unfinished = lines.pop()
        for line in lines:
            number += 1
            # Most lines repeat the prefix of the one before, down to the second.
            if line.startswith(lead) and not consumed_chars:
                body = line[len(lead) :]
                if "] " not in body and "\r" not in body and "&&&&" not in body and "]:" not in body:
                    yield Message(body.strip(), prefix, number)
                    continue
            if line or consumed_chars:
                yield from splitter.split(line, number, consumed_chars)
                lead, prefix, consumed_chars = splitter.lead, splitter.prefix, 0
            else:
                yield Message("", NO_PREFIX, number)
        if len(unfinished) > MAX_MESSAGE_CHARS:
            cut = _last_message_start(unfinished)
            yield from splitter.split(unfinished[:cut], number + 1, consumed_chars, unbroken=True)
            unfinished = unfinished[cut:]
            consumed_chars += cut


def _last_message_start(text: str) -> int:
    """Where to cut an overlong line so that no message is torn, unless one message is itself overlong."""
    for window_chars in (4096, MAX_MESSAGE_CHARS):
        offset = max(0, len(text) - window_chars)
        tail = text[offset:]
        # The last start may be the first half of a prefix, and the first one the second half.
        starts = [start for start, _, _ in find_prefixes(tail)][1:] or _opener_positions(tail)[1:]
        if starts:
            return offset + starts[-2 if len(starts) > 1 else -1]
    return len(text) - min(256, MAX_MESSAGE_CHARS // 2)


def _opener_positions(text: str) -> list[int]:
    return sorted(match.start() for words, opener in _LINE_OPENERS if words in text for match in opener.finditer(text))


class _LineSplitter:
    """Splits the lines that need a closer look, and learns what the log's carrier puts before each line."""

    def __init__(self) -> None:
        self.lead = "\n"
        """All that came before the text of the last ordinary message."""
        self.prefix = NO_PREFIX
        self._carrier_shape = ""

    def split(self, line: str, number: int, offset: int, *, unbroken: bool = False) -> Iterator[Message]:
        if line.startswith(_DOCKER_JSON):
            line = _unwrap_docker_json(line)
        if "\r" in line:
            for part in line.split("\r"):
                if part:
                    yield from self.split(part, number, offset, unbroken=unbroken)
                offset += len(part) + 1
            return
        spans = find_prefixes(line)
        if unbroken or offset or len(spans) > 1 or ("&&&& " in line and spans):
            yield from self._split_unbroken(line, spans, number, offset)
        elif not spans:
            yield self._unprefixed(line, number, None)
        else:
            start, end, prefix = spans[0]
            self._carrier_shape = line[:start].translate(_MASK_DIGITS) if start < 200 else ""
            if start and not CARRIER.fullmatch(line, 0, start) and line[:start].strip():
                yield self._unprefixed(line[:start], number, None, learned=False)
            elif prefix.tool != "triton":
                self.lead, self.prefix = line[:end], prefix
            yield Message(_unquote(line[end:].strip(), prefix), prefix, number)

    def _split_unbroken(
        self, line: str, spans: list[tuple[int, int, Prefix]], number: int, offset: int
    ) -> Iterator[Message]:
        text_starts = {end for _, end, _ in spans}
        openers = [(start, start, NO_PREFIX) for start in _opener_positions(line) if start not in text_starts]
        if openers:
            spans = sorted(spans + openers, key=lambda span: span[0])
        start, end, prefix = 0, 0, NO_PREFIX
        for following in chain(spans, [(len(line), 0, NO_PREFIX)]):
            if text := line[end : following[0]].strip():
                if prefix is NO_PREFIX:
                    yield self._unprefixed(text, number, offset + start + 1)
                else:
                    yield Message(_unquote(text, prefix) if prefix.tool else text, prefix, number, offset + start + 1)
            start, end, prefix = following

    def _unprefixed(self, text: str, number: int, column: int | None, *, learned: bool = True) -> Message:
        shape = self._carrier_shape
        if learned and shape and text[: len(shape)].translate(_MASK_DIGITS).ljust(len(shape)) == shape:
            text = text[len(shape) :]
        elif carrier := CARRIER.match(text):
            text = text[carrier.end() :]
        prefix, text = split_homemade_prefix(text.strip())
        return Message(text, prefix, number, column)


def _unquote(text: str, prefix: Prefix) -> str:
    """Recent Triton versions write each message as a quoted string."""
    if prefix.tool == "triton" and len(text) > 1 and text[0] == text[-1] == '"':
        return text[1:-1].replace('\\"', '"')
    return text


def _unwrap_docker_json(line: str) -> str:
    try:
        text: str = json.JSONDecoder().raw_decode(line, len(_DOCKER_JSON) - 1)[0]
    except ValueError:
        return line
    return _COLOUR.sub("", text.rstrip("\r\n")).replace("\0", "").encode(errors="replace").decode()
