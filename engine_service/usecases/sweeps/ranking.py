"""Marks the best trade-offs among a sweep's builds, from what was measured."""

from collections import defaultdict
from collections.abc import Callable

from engine_service.wire.builds import Build
from engine_service.wire.sweeps import SweepCell

# Lower is better in each.
_COSTS: dict[str, Callable[[SweepCell], float | None]] = {
    "latency": lambda cell: cell.latency_ms,
    "size": lambda cell: cell.size_bytes,
    "accuracy": lambda cell: -cell.cosine if cell.cosine is not None else -1.0 if cell.is_reference else None,
}


def _interchangeable(build: Build) -> str:
    """Engines for other hardware, shapes or parts of the model are no alternatives to each other."""
    assert build.options is not None and build.target is not None
    fields = {"compute_capabilities", "profiles", "fixed_shapes", "cut_inputs", "cut_outputs"}
    return build.target.id + build.options.model_dump_json(include=fields)


def rank(cells: list[SweepCell]) -> list[str]:
    """Fills in each cell's figures and `best`, and returns the figures that were used."""
    groups: dict[str, list[SweepCell]] = defaultdict(list)
    for cell in cells:
        build = cell.build
        if build and build.engine and build.options:
            cell.latency_ms, cell.size_bytes, cell.cosine = (
                build.latency_ms,
                build.engine.size_bytes,
                build.worst_cosine,
            )
            cell.is_reference = not (build.options.reduced_precisions or build.accuracy or build.measurement)
            if build.missed_checks:
                cell.best = False
            elif not build.options.timing_only:
                groups[_interchangeable(build)].append(cell)
    used: set[str] = set()
    for group in groups.values():
        measured = {
            "latency": any(c.latency_ms for c in group),
            "size": True,
            "accuracy": any(c.cosine is not None for c in group),
        }
        names = [name for name in _COSTS if measured[name]]
        used.update(names)
        costs = [(cell, [cost for name in names if (cost := _COSTS[name](cell)) is not None]) for cell in group]
        complete = [(cell, own) for cell, own in costs if len(own) == len(names)]
        for cell, own in complete:
            cell.best = not any(
                other != own and all(a <= b for a, b in zip(other, own, strict=True)) for _, other in complete
            )
    return [name for name in _COSTS if name in used]
