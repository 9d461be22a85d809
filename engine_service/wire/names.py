"""States, result roles and labels, as they are spelt. Importing this does not import pydantic."""

from collections.abc import Iterable
from typing import Literal

BuildState = Literal["queued", "running", "succeeded", "failed", "cancelled", "incomplete"]
AttemptOutcome = Literal["succeeded", "failed", "cancelled", "released", "lost"]
ACTIVE_STATES = ("queued", "running")
OUTPUT_FILENAMES = {
    "prepared-model": "prepared.onnx",
    "prepared-data": "prepared.onnx.data",
    "calibration-cache": "calibration.cache",
    "timing-cache": "timing.cache",
    "layer-info": "layers.json",
}
"""What a build can produce beside its engine, by role."""


def split_labels(pairs: Iterable[str]) -> dict[str, str]:
    """From KEY=VALUE texts."""
    return dict(pair.partition("=")[::2] for pair in pairs)
