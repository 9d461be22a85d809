"""Measures the values that flow through a model's main graph."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from engine_service.graph.accuracy.runtime import Session
from engine_service.graph.accuracy.samples import Arrays
from engine_service.graph.model_files import WeightStore, copy_of
from engine_service.graph.precision.element_types import FP32, TensorTypes
from engine_service.graph.precision.int8 import INT8_MAX
from engine_service.graph.queries import opset_of
from engine_service.graph.structure import Names, drop_unused, set_nodes

_FIRST_OPSET_WITH_WHERE = 9
_HISTOGRAM_BINS = 2048


def measure_peaks(
    model: ModelProto, types: TensorTypes, batches: Iterable[Arrays], store: WeightStore
) -> dict[str, float]:
    """Returns each FP32 tensor's largest finite magnitude. The graph reduces them, so none has to be kept."""
    probed, names = copy_of(model), Names.of(model)
    infinity, zero = names.new("infinity"), names.new("zero")
    for name, value in ((infinity, np.inf), (zero, 0)):
        probed.graph.initializer.append(numpy_helper.from_array(np.array(value, np.float32), name))
    probes: dict[str, str] = {}

    def probe(tensors: Iterable[str]) -> Iterator[NodeProto]:
        for tensor in (name for name in tensors if types.get(name) == FP32):
            size, is_finite, finite, peak = (names.new(f"{tensor}_probe") for _ in range(4))
            probes[peak] = tensor
            yield helper.make_node("Abs", [tensor], [size])
            if opset_of(model) >= _FIRST_OPSET_WITH_WHERE:
                yield helper.make_node("Less", [size, infinity], [is_finite])
                yield helper.make_node("Where", [is_finite, size, zero], [finite])
                size = finite
            yield helper.make_node("ReduceMax", [size], [peak], keepdims=0)

    nodes = list(probe(value.name for value in model.graph.input))
    for node in model.graph.node:
        nodes += [node, *probe(node.output)]
    if not probes:
        return {}
    set_nodes(probed.graph, nodes)
    session = _session_for(probed, probes, store)
    peaks = dict.fromkeys(probes.values(), 0.0)
    for batch in batches:
        for name, peak in session.run(batch).items():
            peaks[probes[name]] = max(peaks[probes[name]], float(peak))
    return peaks


def calibrate(
    model: ModelProto, tensors: Collection[str], batches: Sequence[Arrays], store: WeightStore
) -> dict[str, float]:
    """Returns for each tensor the magnitude that INT8's largest step should stand for."""
    session = _session_for(copy_of(model), tensors, store)
    histograms = {name: _Histogram() for name in tensors}
    for batch in batches:
        for name, values in session.run(batch).items():
            histograms[name].add(values)
    return {name: histogram.best_limit() for name, histogram in histograms.items()}


def _session_for(model: ModelProto, outputs: Iterable[str], store: WeightStore) -> Session:
    """Returns a session that computes only the wanted tensors, so that a plugin after them is no obstacle."""
    del model.graph.output[:]
    model.graph.output.extend(ValueInfoProto(name=name) for name in outputs)
    drop_unused(model.graph)
    return Session(model, store)


class _Histogram:
    """A histogram of magnitudes other than zero. Its range doubles as needed, so one pass is enough."""

    def __init__(self) -> None:
        self._counts: NDArray[Any] = np.zeros(_HISTOGRAM_BINS)
        self._top = self._peak = 0.0

    def add(self, values: NDArray[np.float32]) -> None:
        sizes = np.abs(values[np.isfinite(values) & (values != 0)])
        if not sizes.size:
            return
        self._peak = max(self._peak, float(sizes.max()))
        self._top = self._top or self._peak
        while self._top < self._peak:
            self._counts = np.pad(self._counts.reshape(-1, 2).sum(axis=1), (0, _HISTOGRAM_BINS // 2))
            self._top *= 2
        bins = np.minimum((sizes / np.float64(self._top) * _HISTOGRAM_BINS).astype(np.intp), _HISTOGRAM_BINS - 1)
        self._counts += np.bincount(bins, minlength=_HISTOGRAM_BINS)

    def best_limit(self) -> float:
        """Returns the limit at which clipping and rounding together give the least squared error."""
        if not self._peak:
            return 1.0
        centres = (np.arange(_HISTOGRAM_BINS) + 0.5) * self._top / _HISTOGRAM_BINS
        limits = np.linspace(1, 0.05, 96)[:, None] * self._peak
        steps = limits / INT8_MAX
        errors = (np.minimum(np.round(centres / steps), INT8_MAX) * steps - centres) ** 2 @ self._counts
        return float(limits[errors.argmin(), 0])
