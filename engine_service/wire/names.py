"""States, result roles and labels, as they are spelt. Importing this does not import pydantic."""

from collections.abc import Iterable, Mapping
from typing import Literal

BuildState = Literal["queued", "running", "succeeded", "failed", "cancelled", "incomplete"]
AttemptOutcome = Literal["succeeded", "failed", "cancelled", "released", "lost"]
IDEMPOTENCY_HEADER = "Idempotency-Key"
ACTIVE_STATES = ("queued", "running")
OUTPUT_FILENAMES = {
    "prepared-model": "prepared.onnx",
    "prepared-data": "prepared.onnx.data",
    "calibration-cache": "calibration.cache",
    "timing-cache": "timing.cache",
    "layer-info": "layers.json",
}
"""What a build can produce beside its engine, by role."""


def join_labels(labels: Mapping[str, str] | Iterable[str]) -> list[str]:
    """Returns labels as KEY=VALUE texts, from a mapping or from one or several such texts."""
    if isinstance(labels, Mapping):
        return [f"{key}={value}" for key, value in labels.items()]
    return [labels] if isinstance(labels, str) else list(labels)


def split_labels(pairs: Iterable[str]) -> dict[str, str]:
    """Reads labels from KEY=VALUE texts."""
    return dict(pair.partition("=")[::2] for pair in pairs)
