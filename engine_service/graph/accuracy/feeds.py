"""The inputs on which one build's models are measured and compared."""

from pathlib import Path
from typing import Literal

from onnx import ModelProto

from engine_service.graph.accuracy.runtime import CannotRun
from engine_service.graph.accuracy.samples import Arrays, load_samples
from engine_service.graph.accuracy.synthetic import synthetic_batch
from engine_service.graph.describe import tensor_info
from engine_service.graph.walk import runtime_inputs
from engine_service.options.build_options import BuildOptions

_SYNTHETIC_BATCHES = 2


class Feeds:
    def __init__(self, model: ModelProto, options: BuildOptions, samples_path: Path | None) -> None:
        self.kind: Literal["samples", "synthetic"] = "synthetic" if samples_path is None else "samples"
        self._batches: list[Arrays] = []
        self._why_none = ""
        if samples_path is not None:
            samples = load_samples(samples_path, list(map(tensor_info, runtime_inputs(model.graph))), options)
            self._batches, self.sample_count = samples.batches, samples.count
            return
        self.sample_count = _SYNTHETIC_BATCHES
        try:
            self._batches = [synthetic_batch(model, options, seed) for seed in range(_SYNTHETIC_BATCHES)]
        except CannotRun as error:
            self._why_none = str(error)

    def batches(self) -> list[Arrays]:
        if not self._batches:
            raise CannotRun(self._why_none)
        return self._batches

    def samples_in(self, batch_count: int) -> int:
        return -(-self.sample_count * batch_count // len(self._batches))
