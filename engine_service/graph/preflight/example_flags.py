"""Writes shape flags that a user can paste and then adjust. The sizes are examples; no build assumes them."""

import re
import shlex
from collections.abc import Mapping, Sequence

from engine_service.graph.contracts import TensorInfo
from engine_service.graph.preflight.profiles import BOUNDS, is_dynamic, value_count
from engine_service.options.reproduce import shape_flags
from engine_service.options.shapes import AxisRange, Profile, ShapeRange

_Sizes = tuple[int, ...]
_MOST_VALUES = 64
_BATCH, _LENGTH, _CHANNELS, _PIXELS = (1, 4, 8), (8, 128, 256), (3, 3, 3), (224, 224, 640)


def example_flags(
    missing: Sequence[TensorInfo], given: Profile, inputs: Mapping[str, TensorInfo], dims: Mapping[str, AxisRange]
) -> str:
    """Repeats the ranges already given, and keeps each named axis equal across inputs."""
    profile = {name: found for name, found in given.items() if name in inputs}
    by_axis: dict[str, _Sizes] = {name: (axis.min, axis.opt, axis.max) for name, axis in dims.items()}
    for name, found in profile.items():
        for size, *sizes in zip(inputs[name].shape or (), found.min, found.opt, found.max, strict=False):
            if isinstance(size, str):
                by_axis.setdefault(size, tuple(sizes))
    misnamed = [found for name, found in given.items() if name not in inputs]
    for info in missing:
        shape = info.shape or []
        if len(misnamed) == len(missing) == 1 and is_dynamic(info) and _fits(misnamed[0], shape):
            profile[info.name] = misnamed[0]
            continue
        if is_dynamic(info):
            axes = [_example_sizes(shape, index, by_axis) for index in range(len(shape))]
        elif value_count(info) <= _MOST_VALUES:  # a shape tensor: one range for each of its values
            axes = [_BATCH] * value_count(info)
        else:
            continue
        bounds = {bound: [sizes[place] for sizes in axes] for place, bound in enumerate(BOUNDS)}
        profile[info.name] = ShapeRange.model_validate(bounds)
    return shlex.join(shape_flags(profile))


def _fits(given: ShapeRange, shape: list[int | str | None]) -> bool:
    axes = zip(shape, given.min, given.max, strict=False)
    return len(shape) == len(given.min) and all(
        not isinstance(size, int) or size == low == high for size, low, high in axes
    )


def _example_sizes(shape: list[int | str | None], index: int, by_axis: dict[str, _Sizes]) -> _Sizes:
    size = shape[index]
    if isinstance(size, int):
        return (size, size, size)
    if re.search("seq|len|time|token", size or "", re.IGNORECASE):
        sizes = _LENGTH
    elif index == 0:
        sizes = _BATCH
    elif len(shape) == 4:
        sizes = _CHANNELS if index == 1 and shape[3] != 3 else _PIXELS
    else:
        sizes = _LENGTH
    return by_axis.setdefault(size, sizes) if size else sizes
