"""Shapes as trtexec writes them."""

import re
from collections.abc import Sequence

_SHAPE = re.compile(r"-?\d{1,18}(?:x-?\d{1,18})*", re.ASCII)


def parse_shape(text: str) -> list[int]:
    cleaned = text.strip().lower().replace("\N{MULTIPLICATION SIGN}", "x")
    if cleaned == "scalar":
        return []
    if not _SHAPE.fullmatch(cleaned):
        raise ValueError(f"{text!r} is not a shape; write it as 1x3x224x224, or 'scalar' for rank 0")
    return [int(size) for size in cleaned.split("x")]


def format_shape(shape: Sequence[int | str | None]) -> str:
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"
