"""Sizes as people write them."""

import re
from decimal import Decimal

MIB = 1 << 20
GIB = 1 << 30
_UNIT_BYTES = {"b": 1, "k": 1 << 10, "m": MIB, "g": GIB, "t": 1 << 40}
_SIZE = re.compile(
    r"\s*(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:(b)|([kmgt])(?:i?b|i)?)?\s*", re.IGNORECASE | re.ASCII
)


def parse_size_bytes(size: str | float) -> int:
    """Reads `2G`, `1024MiB` or `1.5 GB`, all in powers of two; a bare number is MiB, as in trtexec."""
    match = _SIZE.fullmatch(str(size))
    if not match:
        raise ValueError(f"{size!r} is not a size; write it as 2G, 1024MiB, 512K, 1B, or a bare number of MiB")
    number, in_bytes, prefix = match.groups()
    return int(Decimal(number) * _UNIT_BYTES[(in_bytes or prefix or "m").lower()])


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size_bytes) < 1024:
            return f"{size_bytes:.0f} B" if unit == "B" else f"{size_bytes:.1f} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.1f} TiB"
