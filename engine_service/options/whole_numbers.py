"""Whole numbers as scripts and templates write them in JSON."""

import re
from typing import Any

from pydantic import BeforeValidator

_DIGITS = re.compile(r"\s*-?\d{1,19}\s*", re.ASCII)


def _as_integer(value: Any) -> Any:
    if isinstance(value, str) and not _DIGITS.fullmatch(value):
        raise ValueError(f"{value[:50]!r} is not a whole number; write it in digits alone")
    return int(value) if isinstance(value, str) or (isinstance(value, float) and value.is_integer()) else value


WHOLE_NUMBER = BeforeValidator(_as_integer)
"""Lets a strict integer be `4.0`, `2e9` or `"4"`. Unlike pydantic's lax mode, it refuses `true` and `"1.000"`."""
