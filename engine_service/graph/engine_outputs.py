"""Compares what an engine computed with what ONNX Runtime computes for the unconverted model."""

from pathlib import Path

import numpy as np

from engine_service.graph.accuracy.comparison import NO_EVIDENCE, deviations, has_evidence, judge
from engine_service.graph.accuracy.samples import Arrays
from engine_service.graph.accuracy.threshold import not_run
from engine_service.graph.contracts import EngineOutputsRequest, Verdict


def compare_engine_outputs(request: EngineOutputsRequest) -> Verdict:
    outputs = iter(request.outputs)
    cases = ((_load(batch.inputs), _load(batch.expected)) for batch in request.batches)
    found = deviations(lambda _: _load(next(outputs)), cases)
    if not has_evidence(found):
        return Verdict(accuracy=not_run(request.COMPARED, NO_EVIDENCE))
    accuracy, findings = judge(found, request.COMPARED, request.options, len(request.batches))
    return Verdict(accuracy=accuracy, findings=findings)


def _load(paths: dict[str, Path]) -> Arrays:
    return {name: np.load(path) for name, path in paths.items()}
