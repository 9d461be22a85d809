"""Reads the engine inspector's JSON and trtexec's profile JSON, a row at a time, so a cut-off file gives its rows."""

import json
import re
from collections.abc import Iterator
from typing import Any

from engine_service.buildlog.finishing import loose_ends
from engine_service.buildlog.layers import complete, number_profiles
from engine_service.buildlog.listing import described_tensor
from engine_service.buildlog.network import onnx_nodes_in
from engine_service.buildlog.prefixes import find_prefixes
from engine_service.buildlog.report import Layer, ProfileRow, Run, Tensor
from engine_service.buildlog.values import NUMBER, TACTIC, tactic_id

_LAYERS = re.compile(r'"Layers"\s*:\s*\[')
_BARE_ROWS = re.compile(r'\[(?=\s*\{\s*"(?:count|name|averageMs|Name|Inputs|LayerType)"\s*:)')
_OPENING = re.compile(r'(?:\[\s*)?\{\s*"(?!log")')
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_TACTIC = re.compile(TACTIC, re.ASCII)
_NUMBER = re.compile(NUMBER, re.ASCII)
_SIZE = re.compile(r"(-?\d{1,18})(?:\.0)?", re.ASCII)
_MAX_ROW_CHARS = 4 << 20
_DECODER = json.JSONDecoder(strict=False)


def is_inspector_json(head: str) -> bool:
    return _first_row(head) is not None


def _first_row(head: str) -> re.Match[str] | None:
    """Finds the first row of pasted JSON, which may follow a few lines of text but not a log."""
    opening = _OPENING.search(head, 0, 4096)
    if not opening or find_prefixes(head[: opening.start()]) or "&&&& " in head[: opening.start()]:
        return None
    return _BARE_ROWS.match(head, opening.start()) or _LAYERS.search(head, opening.start())


def read_inspector_json(texts: Iterator[str]) -> list[Run]:
    head = next(texts)
    start = _first_row(head)
    if start is None:
        return []
    rows = _Rows(head[start.end() :], texts)
    run = Run(kind="layer-info")
    for row in rows:
        if isinstance(row, str):
            run.layers.append(Layer(len(run.layers), _text(row)))
        elif isinstance(row, dict) and "LayerType" in row:
            run.layers.append(_layer(len(run.layers), row))
        elif isinstance(row, dict) and "averageMs" in row:
            figures = (_figure(row.get(key)) for key in ("timeMs", "averageMs", "medianMs", "percentage"))
            profiled = ProfileRow(_text(row.get("name")), *figures)
            run.kind = "profile"
            run.layer_profile.append(profiled)
            run.layers.append(Layer(len(run.layers), profiled.layer_name, inferred=True))
            run.layers[-1].profile_time_ms = profiled.average_ms
    run.outcome = "succeeded" if rows.closed else "incomplete"
    run.counts.layers = len(run.layers)
    number_profiles(run, 0)
    _read_bindings(run, head[: start.start()] + rows.rest + next(texts, ""))
    return [run] if run.layers else []


class _Rows:
    """The elements of a JSON array whose opening bracket has been read."""

    def __init__(self, text: str, more: Iterator[str]) -> None:
        self.rest = text
        self.closed = False
        self._more = more

    def __iter__(self) -> Iterator[Any]:
        position = 0
        while True:
            if gap := _BETWEEN_ROWS.match(self.rest, position):
                position = gap.end()
            if self.rest.startswith("]", position):
                self.rest, self.closed = self.rest[position:], True
                return
            try:
                row, position = _DECODER.raw_decode(self.rest, position)
            except (ValueError, RecursionError):
                more = next(self._more, "")
                if not more or len(self.rest) - position > _MAX_ROW_CHARS:
                    self.rest = ""
                    return
                self.rest, position = self.rest[position:] + more, 0
            else:
                yield row


def _text(value: object) -> str:
    """Returns the value as text without NULs or lone surrogates, which databases refuse."""
    return value.replace("\0", "").encode(errors="replace").decode() if isinstance(value, str) else ""


def _figure(value: object) -> float | None:
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        value = float(value)
    return float(value) if isinstance(value, int | float) and 0 <= value < 1e15 else None


def _items(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _dimensions(value: object) -> list[int]:
    """Returns a shape, or none at all if one size is unreadable, since a shorter shape would mislead."""
    sizes = [_SIZE.fullmatch(str(size)) if isinstance(size, int | float | str) else None for size in _items(value)]
    return [max(int(size[1]), -1) for size in sizes if size] if all(sizes) else []


def _tensor(row: dict[str, Any]) -> Tensor:
    return described_tensor(
        _text(row.get("Name")),
        _dimensions(row.get("Dimensions")),
        _text(row.get("Datatype") or row.get("DataType")),
        _text(row.get("Format/Datatype") or row.get("Format")),
    )


def _layer(index: int, row: dict[str, Any]) -> Layer:
    layer = Layer(index, _text(row.get("Name")), _text(row["LayerType"]) or None)
    layer.inputs = [_tensor(tensor) for tensor in _items(row.get("Inputs")) if isinstance(tensor, dict)]
    layer.outputs = [_tensor(tensor) for tensor in _items(row.get("Outputs")) if isinstance(tensor, dict)]
    layer.tactic_name = _text(row.get("TacticName")) or None
    layer.onnx_nodes = onnx_nodes_in(_text(row.get("Metadata")))
    value = row.get("TacticValue")
    if type(value) in (str, int) and _TACTIC.fullmatch(str(value)):
        layer.tactic_id = tactic_id(str(value))
    complete(layer)
    return layer


def _array(text: str, key: str) -> list[Any]:
    start = re.search(rf'"{key}"\s*:\s*\[', text)
    return list(_Rows(text[start.end() :], iter(()))) if start else []


def _read_bindings(run: Run, text: str) -> None:
    for row in _array(text, "I/O Tensors"):
        if isinstance(row, dict):
            (run.inputs if row.get("IOMode") == "Input" else run.outputs).append(_tensor(row))
    consumed = {tensor.name: tensor for layer in run.layers for tensor in layer.inputs}
    produced = {tensor.name: tensor for layer in run.layers for tensor in layer.outputs}
    for name in map(_text, _array(text, "Bindings")):
        if name in produced:
            run.outputs.append(produced[name])
        elif name in consumed:
            run.inputs.append(consumed[name])
    if not (run.inputs or run.outputs):
        run.inputs, run.outputs = loose_ends(run)
