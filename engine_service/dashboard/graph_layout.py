"""Places an engine's layers in rows, so that tensors flow downwards."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

from engine_service.buildlog.report import Layer, Tensor

BOX_WIDTH, BOX_HEIGHT = 232, 42
_ROW_HEIGHT, _GAP, _MARGIN = 70, 20, 24
_PULL_TO_MIDDLE = 0.2


@dataclass(eq=False)
class Box:
    """A layer, or with none the spot where an edge passes through a row."""

    layer: Layer | None
    row: int
    parents: list["Box"] = field(default_factory=list)
    centre_x: float = 0

    @property
    def width(self) -> int:
        return BOX_WIDTH if self.layer else 0

    @property
    def top(self) -> int:
        return _MARGIN + self.row * _ROW_HEIGHT


@dataclass
class Edge:
    path: str
    tensor: Tensor


@dataclass
class Picture:
    boxes: list[Box]
    edges: list[Edge]
    width: int
    height: int


def _connections(layers: Sequence[Layer]) -> dict[tuple[int, int], Tensor]:
    """Returns the tensors between layers, by the positions of producer and consumer. There can be no cycle."""
    # Several layers may write one tensor: that is how a concatenation costs nothing.
    producers: dict[tuple[int | None, str], list[int]] = defaultdict(list)
    found: dict[tuple[int, int], Tensor] = {}
    for position, layer in enumerate(layers):
        for tensor in layer.inputs:
            found |= {(producer, position): tensor for producer in producers[layer.profile, tensor.name]}
        for name in {tensor.name for tensor in layer.outputs if tensor.name}:
            producers[layer.profile, name].append(position)
    return found


def _rows(count: int, links: Sequence[tuple[int, int]]) -> list[int]:
    parents, children = defaultdict(list), defaultdict(list)
    for producer, consumer in links:
        parents[consumer].append(producer)
        children[producer].append(consumer)
    rows: list[int] = []
    for position in range(count):
        # A layer with no known input follows the one that runs before it.
        above = parents[position] or range(position)[-1:]
        rows.append(max((rows[parent] + 1 for parent in above), default=0))
    for position in range(count):
        if children[position] and not parents[position]:
            rows[position] = min(rows[child] for child in children[position]) - 1
    used = {row: number for number, row in enumerate(sorted(set(rows)))}
    return [used[row] for row in rows]


def _mean_of_layers(places: dict[Box, float]) -> float:
    """Averages the layers' positions, and passing edges' only if there is no layer, to keep the main path straight."""
    return fmean([x for box, x in places.items() if box.layer] or list(places.values()) or [0])


def _spread(row: list[Box]) -> None:
    """Places each box as near under its parents as its neighbours allow."""
    wanted = {box: _mean_of_layers({parent: parent.centre_x for parent in box.parents}) for box in row}
    row.sort(key=wanted.__getitem__)
    row[0].centre_x = wanted[row[0]]
    for left, box in pairwise(row):
        box.centre_x = max(wanted[box], left.centre_x + (left.width + box.width) / 2 + _GAP)
    shift = _mean_of_layers({box: box.centre_x - wanted[box] * (1 - _PULL_TO_MIDDLE) for box in row})
    for box in row:
        box.centre_x -= shift


def _path(route: Sequence[Box]) -> str:
    steps = [f"M{route[0].centre_x:.0f} {route[0].top + BOX_HEIGHT}"]
    for upper, lower in pairwise(route):
        middle_y = (upper.top + BOX_HEIGHT + lower.top) // 2
        steps.append(
            f"C{upper.centre_x:.0f} {middle_y} {lower.centre_x:.0f} {middle_y} {lower.centre_x:.0f} {lower.top}"
        )
        steps += [] if lower.layer else [f"v{BOX_HEIGHT}"]
    return "".join(steps)


def lay_out(layers: Sequence[Layer]) -> Picture:
    connections = _connections(layers)
    boxes = [Box(layer, row) for layer, row in zip(layers, _rows(len(layers), list(connections)), strict=True)]
    # All edges from one layer share a trail of spots, or a mask read by every block would widen every row.
    trails = [[box] for box in boxes]
    routes = []
    for (producer, consumer), tensor in connections.items():
        trail, length = trails[producer], boxes[consumer].row - boxes[producer].row
        while len(trail) < length:
            trail.append(Box(None, trail[-1].row + 1, [trail[-1]]))
        boxes[consumer].parents.append(trail[length - 1])
        routes.append(([*trail[:length], boxes[consumer]], tensor))
    placed = [box for trail in trails for box in trail]
    rows = defaultdict(list)
    for box in placed:
        rows[box.row].append(box)
    for number in sorted(rows):
        _spread(rows[number])
    left = min(box.centre_x - box.width / 2 for box in placed) - _MARGIN
    for box in placed:
        box.centre_x = round(box.centre_x - left)
    width = round(max(box.centre_x + box.width / 2 for box in placed)) + _MARGIN
    height = max(box.top for box in boxes) + BOX_HEIGHT + _MARGIN
    return Picture(boxes, [Edge(_path(route), tensor) for route, tensor in routes], width, height)
