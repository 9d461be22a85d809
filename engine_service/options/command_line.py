"""Splits a pasted trtexec command line into its flags."""

import re
import shlex

from engine_service.errors import ServiceError

_CONTINUATION = re.compile(r"[\\^`][ \t]*\r?\n")
_PROGRAM = re.compile(r"""(?:^|[\s/\\"'])(?:trtexec|tensorrt_rtx)(?:\.exe)?["']?(?=\s|$)""")
_FIRST_FLAG = re.compile(r"""(?:^|\s)["']?--\w""")
_SHELL_OPERATOR = re.compile(r"\d?[<>]|[|;&#]")
_TYPOGRAPHY = str.maketrans(
    {0x2018: "'", 0x2019: "'", 0x201C: '"', 0x201D: '"', 0xA0: " ", 0xFEFF: "", 0x200B: ""},
)
_LONG_DASH = re.compile(r"(?<!\S)[\u2013\u2014]-?(?=\w)")


def split_command_line(text: str) -> list[str]:
    """Drop the prompt, banner or program before the flags, and any redirection or pipe after them."""
    text = _LONG_DASH.sub("--", _CONTINUATION.sub(" ", text.translate(_TYPOGRAPHY)))
    first_flag = _FIRST_FLAG.search(text)
    programs = list(_PROGRAM.finditer(text)) if not first_flag else list(_PROGRAM.finditer(text[: first_flag.start()]))
    if programs:
        text = text[programs[-1].end() :]
    # A backslash only escapes a quote or a space, so that Windows paths survive.
    text = re.sub(r"""\\(?!['" ])""", r"\\\\", text)
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise ServiceError(
            "invalid-options", f"The trtexec flags cannot be split: {error}.", "Close every quotation mark."
        ) from error
    end = next((index for index, word in enumerate(words) if _SHELL_OPERATOR.match(word)), len(words))
    if any(word.startswith("--") for word in words[end:]):
        raise ServiceError(
            "invalid-options",
            f"Flags follow {words[end]!r}, where a shell would end the command.",
            "Remove that part of the line, or move the flags before it.",
        )
    return words[:end]
