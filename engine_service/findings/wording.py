"""Figures and names as findings and reports word them."""

from collections.abc import Sequence


def size(size_bytes: int) -> str:
    for unit, unit_bytes in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size_bytes >= unit_bytes:
            return f"{size_bytes / unit_bytes:,.1f}".removesuffix(".0") + f" {unit}"
    return count(size_bytes, "byte")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], shown: int = 5) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")


def shorten(text: str, max_chars: int) -> str:
    """Shortens text by cutting out its middle, since generated names differ at their ends."""
    if len(text) <= max_chars:
        return text
    head_chars = (max_chars - 3) // 2
    return f"{text[:head_chars]}...{text[head_chars + 3 - max_chars :]}"
