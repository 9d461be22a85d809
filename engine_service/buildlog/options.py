"""What the build was asked for, as trtexec, Polygraphy and Ultralytics print it."""

import re

from engine_service.buildlog.messages import Message
from engine_service.buildlog.rules import Match, Rules
from engine_service.buildlog.run_state import RunState, Stage
from engine_service.buildlog.values import MIB, NUMBER, byte_count

RULES = Rules()

_MAX_OPTIONS = 300
_TRTEXEC_OPTION = re.compile(r"([A-Za-z][\w ()/-]{1,80}?) ?: ?(.*)")
_POLYGRAPHY_OPTION = re.compile(r"([A-Z][\w ]{1,40}?) +\| (.*)")
_WORKSPACE_MIB = re.compile(rf"(?i)workspace: ({NUMBER}) Mi?B", re.ASCII)


def _is_second_block(state: RunState, message: Message) -> bool:
    return not (state.framed and state.verdict is None) and (state.ended or state.stage > Stage.SETUP)


@RULES.starting("=== Model Options ===", opens=_is_second_block)
@RULES.starting(("=== Build Options", "=== System Options", "=== Inference Options", "=== Reporting Options"))
def _options_heading(state: RunState, match: Match, message: Message) -> None:
    state.run.tool = state.run.tool or "trtexec"
    state.framed = True
    # A later invocation that only loads the engine prints defaults, which are not what it was built with.
    state.block = "options" if state.stage == Stage.SETUP else None


def read_option(state: RunState, message: Message) -> bool:
    """Reads a line of an options block; False once the block has ended."""
    if not message.text:
        return state.block == "options"
    if state.block == "options":
        match = None if message.prefix.library or message.prefix.level != "I" else _TRTEXEC_OPTION.match(message.text)
    else:
        match = _POLYGRAPHY_OPTION.match(message.text)
    if not match or match[1] in ("Selected Device", "TensorRT version"):
        return False
    _set_option(state, match[1], match[2])
    return True


def read_joined_options(state: RunState, text: str) -> None:
    """Reads Polygraphy's table where line breaks were lost, and only the indentation parts its rows."""
    for row in re.split(r"(?<=\S) {2,}(?=[A-Z])", text):
        if match := _POLYGRAPHY_OPTION.match(row):
            _set_option(state, match[1], match[2])


def _set_option(state: RunState, name: str, value: str) -> None:
    options, value = state.run.options, value[:2000]
    if value and len(options) < _MAX_OPTIONS:
        # Shapes take a line for each input.
        options[name] = f"{options[name]}, {value}"[:2000] if "shape" in name and name in options else value
    if workspace := _WORKSPACE_MIB.search(f"{name}: {value}"):
        state.run.memory.workspace_limit_bytes = byte_count(workspace[1], MIB)


@RULES.starting("TensorRT: building ", r"(\w+) engine")
def _ultralytics_precision(state: RunState, match: Match, message: Message) -> None:
    state.run.options["Precision"] = match[2]
    state.reach(Stage.OPTIMIZING)


@RULES.starting("TensorRT: enabling DLA on core ", r"(\d+)")
def _ultralytics_dla(state: RunState, match: Match, message: Message) -> None:
    state.run.options["DLACore"] = match[2]
