"""Reads the JSON that people write."""

import json
from pathlib import Path
from typing import Any

from engine_service.errors import ServiceError


class _RepeatedKeyError(ValueError):
    pass


def read_options_file(path: Path) -> dict[str, Any]:
    return read_json_object(path.read_bytes(), str(path), "invalid-options")


def read_json_object(content: bytes | str, source: str, code: str = "invalid-request") -> dict[str, Any]:
    """Parses a JSON object from text, UTF-8, UTF-16 or UTF-32. `source` names it in a refusal."""
    try:
        text = content.removeprefix("\ufeff") if isinstance(content, str) else content
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        found = error.doc[error.pos : error.pos + 20]
        message = (
            f"{source} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}, before {found!r}."
        )
        hint = 'JSON has plain " quotes around all names and text, and no comments or trailing commas.'
        raise ServiceError(code, message, hint) from error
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
    """Refuses a key with two values, of which `json` would silently keep the last."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members and members[key] != value:
            raise _RepeatedKeyError(repr(key[:100]))
        members[key] = value
    return members
