"""What the build was asked for, as trtexec, Polygraphy and Ultralytics print it."""

import re

from engine_service.buildlog.draft import Draft, Stage
from engine_service.buildlog.messages import Message
from engine_service.buildlog.rules import Match, Rules
from engine_service.buildlog.values import MIB, NUMBER, byte_count

RULES = Rules()

_MAX_OPTIONS = 300
_TRTEXEC_OPTION = re.compile(r"([A-Za-z][\w ()/-]{1,80}?) ?: ?(.*)")
_POLYGRAPHY_OPTION = re.compile(r"([A-Z][\w ]{1,40}?) +\| (.*)")
_WORKSPACE_MIB = re.compile(rf"(?i)workspace: ({NUMBER}) Mi?B", re.ASCII)


def _is_second_block(draft: Draft, message: Message) -> bool:
    return not (draft.framed and draft.verdict is None) and (draft.ended or draft.stage > Stage.SETUP)


@RULES.starting("=== Model Options ===", opens=_is_second_block)
@RULES.starting(("=== Build Options", "=== System Options", "=== Inference Options", "=== Reporting Options"))
def _options_heading(draft: Draft, match: Match, message: Message) -> None:
    draft.run.tool = draft.run.tool or "trtexec"
    draft.framed = True
    # A later invocation that only loads the engine prints defaults, which are not what it was built with.
    draft.block = "options" if draft.stage == Stage.SETUP else None


def read_option(draft: Draft, message: Message) -> bool:
    """Reads a line of an options block; False once the block has ended."""
    if not message.text:
        return draft.block == "options"
    if draft.block == "options":
        match = None if message.prefix.library or message.prefix.level != "I" else _TRTEXEC_OPTION.match(message.text)
    else:
        match = _POLYGRAPHY_OPTION.match(message.text)
    if not match or match[1] in ("Selected Device", "TensorRT version"):
        return False
    _set_option(draft, match[1], match[2])
    return True


def read_joined_options(draft: Draft, text: str) -> None:
    """Polygraphy's table where line breaks were lost, and only the indentation parts its rows."""
    for row in re.split(r"(?<=\S) {2,}(?=[A-Z])", text):
        if match := _POLYGRAPHY_OPTION.match(row):
            _set_option(draft, match[1], match[2])


def _set_option(draft: Draft, name: str, value: str) -> None:
    options, value = draft.run.options, value[:2000]
    if value and len(options) < _MAX_OPTIONS:
        # Shapes take a line for each input.
        options[name] = f"{options[name]}, {value}"[:2000] if "shape" in name and name in options else value
    if workspace := _WORKSPACE_MIB.search(f"{name}: {value}"):
        draft.run.memory.workspace_limit_bytes = byte_count(workspace[1], MIB)


@RULES.starting("TensorRT: building ", r"(\w+) engine")
def _ultralytics_precision(draft: Draft, match: Match, message: Message) -> None:
    draft.run.options["Precision"] = match[2]
    draft.reach(Stage.OPTIMIZING)


@RULES.starting("TensorRT: enabling DLA on core ", r"(\d+)")
def _ultralytics_dla(draft: Draft, match: Match, message: Message) -> None:
    draft.run.options["DLACore"] = match[2]
