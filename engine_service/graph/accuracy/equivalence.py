"""Checks that edits and repairs, unlike conversions, leave a model's results as they were."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from onnx import ModelProto, ValueInfoProto

from engine_service.errors import Evidence, Finding, ServiceError
from engine_service.graph.accuracy.comparison import (
    NO_EVIDENCE,
    UNCHECKED_HINT,
    deviations,
    has_evidence,
    require_repeatable,
)
from engine_service.graph.accuracy.feeds import Feeds, synthetic_batch
from engine_service.graph.accuracy.reference import ReferenceSession, is_small
from engine_service.graph.accuracy.runtime import CannotRun, Session
from engine_service.graph.accuracy.samples import Arrays
from engine_service.graph.accuracy.threshold import describe_error, not_run
from engine_service.graph.contracts import Accuracy, Repair
from engine_service.graph.model_files import WeightStore, copy_of
from engine_service.graph.structure import drop_unused, normalise, remove_where
from engine_service.graph.walk import all_nodes, runtime_inputs
from engine_service.options.build_options import BuildOptions

_MOST_BATCHES = 4
_TOLERANCE = 1e-4
_HALF_TOLERANCE = 1e-2  # a rule's own constants are rounded to the model's type
_QUANTIZED_RELATIVE_ERROR = 0.05  # integer and float kernels round a tie differently, and later layers spread that
_REPAIRS_COMPARED = "the repaired graph against the one before any repair, under "


class Baseline:
    """A model's results before it is changed, or the reason why there are none."""

    def __init__(self, compared: str, feeds: Feeds, store: WeightStore) -> None:
        self._compared, self._feeds, self._store = compared, feeds, store
        self._cases: list[tuple[Arrays, Arrays]] = []
        self._inputs = feeds.kind
        self._why_none: str | None = None
        self._original: ModelProto | None = None
        self._used_reference = False

    @classmethod
    def before_repairs(cls, model: ModelProto, feeds: Feeds, store: WeightStore) -> "Baseline":
        baseline = cls(f"{_REPAIRS_COMPARED}ONNX Runtime", feeds, store)
        baseline._original = model
        try:
            require_repeatable(model)
            batches = feeds.batches()[:_MOST_BATCHES]
            baseline._cases = list(zip(batches, baseline._run(model, batches)[0], strict=True))
        except CannotRun as error:
            baseline._why_none = str(error)
        return baseline

    @classmethod
    def before_edits(
        cls, original: ModelProto, edited: ModelProto, options: BuildOptions, feeds: Feeds, store: WeightStore
    ) -> "Baseline":
        """Has the original compute the edited model's new inputs as well as its outputs."""
        baseline = cls("the edited graph against the same tensors of the original, under ONNX Runtime", feeds, store)
        old_inputs = {value.name for value in runtime_inputs(original.graph)}
        new_inputs = [value.name for value in runtime_inputs(edited.graph) if value.name not in old_inputs]
        outputs = [value.name for value in edited.graph.output]
        probed = _computing(original, [*new_inputs, *outputs])
        try:
            require_repeatable(probed)
            session = Session(probed, store, rounds=False)
            for seed, batch in enumerate(feeds.batches()[:_MOST_BATCHES]):
                feed = synthetic_batch(probed, options, seed) | batch if new_inputs else batch
                results = session.run(feed)
                feed = feed | {name: results[name] for name in new_inputs}
                baseline._cases.append((feed, {name: results[name] for name in outputs}))
        except CannotRun as error:
            baseline._why_none = str(error)
        if new_inputs:
            baseline._inputs = "synthetic"
        return baseline

    def check(self, model: ModelProto, changes: Sequence[Repair], *, are_edits: bool = False) -> list[Finding]:
        """Fills in each change's `check`. Raises a ServiceError if the results differ."""
        accuracy = self._compare(model, changes, are_edits)
        for change in changes:
            change.check = accuracy
        if accuracy.status != "not-run":
            return []
        message = f"The change {_codes(changes)} could not be compared with the original: {accuracy.reason}"
        return [Finding("repair-not-checked", "warning", message, UNCHECKED_HINT, _evidence(changes))]

    def _run(self, model: ModelProto, batches: list[Arrays]) -> tuple[list[Arrays], bool]:
        """Returns the outputs for each batch, and whether the model has FP16 or BF16 tensors."""
        try:
            session = Session(model, self._store, rounds=False)
            return list(map(session.run, batches)), session.has_half_types
        except CannotRun as error:
            if self._original is None or not is_small(model, batches):
                raise
            with suppress(CannotRun):
                reference = ReferenceSession(model)
                results = list(map(reference.run, batches))
                self._used_reference = True
                self._compared = f"{_REPAIRS_COMPARED}ONNX's reference where ONNX Runtime fails"
                return results, reference.has_half_types
            raise CannotRun(str(error), lacks_kernel=error.lacks_kernel or self._used_reference) from error

    def _overflows(self, model: ModelProto) -> bool:
        """Returns whether the model, rounded to its own types, gives NaN or infinity."""
        with suppress(CannotRun):
            return not _is_finite(Session(model, self._store).run(self._cases[0][0]))
        return False

    def _compare(self, model: ModelProto, changes: Sequence[Repair], are_edits: bool) -> Accuracy:
        if self._why_none is not None:
            return not_run(self._compared, self._why_none)
        try:
            results, has_half_types = self._run(model, [batch for batch, _ in self._cases])
            found = deviations(lambda _: results.pop(0), self._cases)
        except CannotRun as error:
            # An edit may rightly refuse the original's tensors, as when a cut input is given another shape.
            if error.lacks_kernel or are_edits:
                return not_run(self._compared, str(error))
            raise _changed_results(changes, [Evidence(str(error))], are_edits) from error
        if not has_evidence(found):
            return not_run(self._compared, NO_EVIDENCE)
        tolerance = _HALF_TOLERANCE if has_half_types else _TOLERANCE
        quantizes = not are_edits and any(node.op_type == "QuantizeLinear" for node in all_nodes(model))
        misses = [
            each.result()
            for each in found
            if not (each.is_within(tolerance) or (quantizes and each.is_near(_QUANTIZED_RELATIVE_ERROR)))
        ]
        if misses:
            raise _changed_results(changes, list(map(describe_error, misses)), are_edits)
        if (
            has_half_types
            and self._original
            and _is_finite(self._cases[0][1])
            and self._overflows(model)
            and not self._overflows(self._original)
        ):
            raise _changed_results(changes, [Evidence("the repaired graph overflows its own precision")], are_edits)
        return Accuracy(
            status="passed",
            compared=self._compared,
            inputs=self._inputs,
            sample_count=self._feeds.samples_in(len(self._cases)),
            outputs=[deviation.result() for deviation in found],
        )


def _is_finite(outputs: Arrays) -> bool:
    return all(np.isfinite(values).all() for values in outputs.values())


def _computing(model: ModelProto, tensors: Sequence[str]) -> ModelProto:
    """Returns only the part of the model that those tensors need, as ONNX Runtime may lack what is cut off."""
    part = copy_of(model)
    del part.graph.output[:]
    part.graph.output.extend(ValueInfoProto(name=name) for name in dict.fromkeys(tensors))
    normalise(part)
    needed = drop_unused(part.graph)
    remove_where(part.graph.input, lambda value: value.name not in needed)
    return part


def _codes(changes: Sequence[Repair]) -> str:
    return ", ".join(dict.fromkeys(change.code for change in changes))


def _evidence(changes: Sequence[Repair]) -> list[Evidence]:
    return [Evidence(change.message, subject=next(iter(change.nodes), None)) for change in changes]


def _changed_results(changes: Sequence[Repair], evidence: list[Evidence], are_edits: bool) -> ServiceError:
    return ServiceError(
        "edit-changed-results" if are_edits else "repair-changed-results",
        f"The change {_codes(changes)} altered the model's results, so nothing was built.",
        "Make this change in the model's source and export it again.",
        [*_evidence(changes), *evidence],
    )
