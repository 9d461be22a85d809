"""Reads the JSON that people write, and says what is wrong with it in their terms."""

import json
import re
from pathlib import Path
from typing import Any

from engine_service.errors import ServiceError

# What stands where the parser stopped, what that is, and what to do about it. The first that fits is reported.
_SLIPS = (
    (r"\Z", "it ends too soon", "Check that the text is whole, and that every bracket is closed."),
    (r"```", "it has a Markdown code fence", "Remove the ``` lines."),
    (r"//|/\*|#", "it has a comment", "Remove the comment; JSON has none."),
    (r",\s*[]}]", "a comma follows the last item", "Remove that comma."),
    (r"['\u2018\u2019\u201c\u201d]", "it has single or curly quotes", 'Put names and text in plain " quotes.'),
    (r"[\xa0\u200b]", "it has a no-break or zero-width space", "Type the spaces again; web pages add such ones."),
    (r"(?:True|False|None)\b", "it has a Python constant", "Write true, false or null."),
    (r"\\", "it has a lone backslash", r"Write \\ for each backslash in text, or use / in paths."),
    (
        r"[^\W\d]",
        "a word has no quotes",
        'Put names and text in " quotes, and check that the shell does not remove them.',
    ),
)


class _RepeatedKeyError(ValueError):
    pass


def read_options_file(path: Path) -> dict[str, Any]:
    return read_json_object(path.read_bytes(), str(path), "invalid-options")


def read_json_object(content: bytes | str, source: str, code: str = "invalid-request") -> dict[str, Any]:
    """Bytes may be UTF-8, UTF-16 or UTF-32. `source` names the content at the start of a refusal."""
    try:
        text = content.removeprefix("\ufeff") if isinstance(content, str) else content
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        problem, hint = _describe(error)
        raise ServiceError(code, f"{source} is not valid JSON: {problem}.", hint) from error
    except _RepeatedKeyError as error:
        raise ServiceError(code, f"{source} gives {error} two different values.", "Keep one of them.") from error
    except UnicodeDecodeError as error:
        raise ServiceError(code, f"{source} is not UTF-8 text.", "Save the JSON as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        message = f"{source} is nested too deeply, or has a number with too many digits."
        raise ServiceError(code, message, "Check that it is the right JSON.") from error
    if not isinstance(value, dict):
        raise ServiceError(code, f"{source} is not a JSON object.", 'Write it as {"name": value, ...}.')
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would keep the last value of a repeated key, and so drop an option silently."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members and members[key] != value:
            raise _RepeatedKeyError(repr(key[:100]))
        members[key] = value
    return members


def _describe(error: json.JSONDecodeError) -> tuple[str, str]:
    if not error.doc.strip():
        return "it is empty", "Check the command that wrote it; an object with nothing in it is {}."
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    # Before Python 3.13, the parser stops after a trailing comma instead of at it.
    if before.endswith(",") and rest.startswith(("]", "}")):
        rest = f",{rest}"
    problem, hint = next(
        ((problem, hint) for pattern, problem, hint in _SLIPS if re.match(pattern, rest)),
        (error.msg.lower().removesuffix(" at"), "Correct the JSON there."),
    )
    return f"{problem} at line {error.lineno}, column {error.colno}", hint
