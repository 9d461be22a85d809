"""Steers the builder to the tactics of an earlier build. The server reports the layers that did not follow."""

from __future__ import annotations

import re
from typing import Any

from . import dialect as names
from .console import say

_OPERATION = re.compile(r"Autotuning op (.+?)\(key: (0x[0-9a-fA-F]{32})\)")
_TACTIC_ROW = re.compile(r"\b\d+, *([0-9.e+-]+), *[^,]+, *[^,]+, *([^,]+), *(0x[0-9a-fA-F]+)")


def make_selector(trt: Any, pins: list[dict[str, Any]]) -> Any:
    """Returns a selector that pins tactics, for versions without an editable timing cache."""
    by_name: dict[str, list[dict[str, Any]]] = {}
    for pin in pins:
        if pin["tactic_id"]:
            by_name.setdefault(pin["name"], []).append(pin)

    class Selector(trt.IAlgorithmSelector):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IAlgorithmSelector.__init__(self)

        def select_algorithms(self, context: Any, choices: list[Any]) -> list[int]:
            wanted = by_name.get(context.name, [])
            tactics = {int(pin["tactic_id"], 16) for pin in wanted}
            types = {names.DATA_TYPES.get(pin["precision"]) for pin in wanted}
            same_tactic = [i for i, choice in enumerate(choices) if choice.algorithm_variant.tactic % 2**64 in tactics]
            # Small ids, such as 0, recur across precisions.
            same_type = [i for i in same_tactic if choices[i].get_algorithm_io_info(0).dtype.name in types]
            return same_type or same_tactic or list(range(len(choices)))

        def report_algorithms(self, contexts: list[Any], choices: list[Any]) -> None:
            say(f"The algorithm selector was told of {len(choices)} final choices.", "V")

    return Selector()


class TacticTable:
    """Each operation's cache key and tactics, as the log names them with an editable timing cache."""

    def __init__(self) -> None:
        self._operations: dict[str, str] = {}
        self._tactics: dict[str, list[tuple[int, str, float]]] = {}
        self._key: str | None = None

    def read(self, message: str) -> None:
        for line in message.splitlines():
            if operation := _OPERATION.search(line):
                self._key = operation[2]
                self._operations[operation[2]] = operation[1].strip()
            elif "Autotuning op " in line:
                self._key = None
            elif self._key and (row := _TACTIC_ROW.search(line)):
                self._tactics.setdefault(self._key, []).append((int(row[3], 16), row[2].strip(), float(row[1])))

    def apply(self, trt: Any, cache: Any, pins: list[dict[str, Any]]) -> int:
        """Returns how many entries now name another tactic than before."""
        changed = 0
        for key_text, tactics in self._tactics.items():
            # A layer that the compiler made is named after its operation, plus _myl and some numbers.
            own_name = re.compile(re.escape(self._operations[key_text]) + r"(_myl\d+_\d+)?")
            wanted = [pin for pin in pins if own_name.fullmatch(pin["name"])]
            ids = {int(pin["tactic_id"], 16) for pin in wanted if pin["tactic_id"]}
            kernels = {pin["tactic_name"] for pin in wanted}
            fitting = [t for t in tactics if t[0] in ids] or [t for t in tactics if t[1] in kernels]
            if not fitting:
                continue
            key = trt.TimingCacheKey.parse(key_text)
            if cache.query(key).tacticHash not in {tactic[0] for tactic in fitting}:
                changed += bool(cache.update(key, trt.TimingCacheValue(fitting[0][0], fitting[0][2])))
        say(f"Pinning changed {changed} of {len(self._tactics)} timing cache entries.")
        return changed
