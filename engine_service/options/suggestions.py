"""Suggests the name that was probably meant."""

from collections.abc import Iterable
from difflib import get_close_matches


def did_you_mean(name: str, known_names: Iterable[str]) -> str:
    """A sentence, with a leading space, that suggests the nearest name; or nothing."""
    by_lowercase = {known.lower(): known for known in known_names}
    nearest = get_close_matches(name.lower()[:200], by_lowercase, n=1)
    return f" Did you mean {by_lowercase[nearest[0]]}?" if nearest else ""
