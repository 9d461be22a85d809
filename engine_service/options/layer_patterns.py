"""How the names in per-layer options match layers."""

import re

LAYER_OPTIONS = ("layer_precisions", "layer_output_types", "layer_devices")


def matches(pattern: str, name: str) -> bool:
    """Returns whether the pattern matches the name, in linear time. `*` is the only wildcard."""
    first, *rest = re.split(r"\*+", pattern)
    if not rest:
        return name == first
    if not name.startswith(first):
        return False
    position = len(first)
    for piece in rest[:-1]:
        if (found := name.find(piece, position)) < 0:
            return False
        position = found + len(piece)
    return name[position:].endswith(rest[-1])
