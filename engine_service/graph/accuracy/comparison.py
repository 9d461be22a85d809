"""Compares a changed model's outputs with those of the model that it came from."""

from collections import Counter
from collections.abc import Callable, Iterable

from onnx import ModelProto

from engine_service.errors import Evidence, Finding
from engine_service.graph.accuracy.feeds import Feeds
from engine_service.graph.accuracy.measures import Deviation
from engine_service.graph.accuracy.runtime import CannotRun, Session
from engine_service.graph.accuracy.samples import Arrays
from engine_service.graph.contracts import Accuracy, OutputError
from engine_service.graph.model_files import WeightStore
from engine_service.graph.walk import all_nodes
from engine_service.options.build_options import BuildOptions

CONVERSION = "the converted graph against the original, under ONNX Runtime"
NO_EVIDENCE = "on these inputs the original's outputs are empty or hold no finite value."
UNCHECKED_HINT = "Compare the engine's outputs with the original model's before relying on it."
_RANDOM_OPERATORS = (
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Multinomial",
    "Bernoulli",
)


def not_run(compared: str, reason: str) -> Accuracy:
    return Accuracy(status="not-run", compared=compared, reason=reason)


def require_repeatable(model: ModelProto) -> None:
    if node := next((node for node in all_nodes(model) if node.op_type in _RANDOM_OPERATORS), None):
        raise CannotRun(f"the model draws random numbers ({node.op_type}), so no two runs agree.")


def deviations(run: Callable[[Arrays], Arrays], cases: Iterable[tuple[Arrays, Arrays]]) -> list[Deviation]:
    """Each case is a batch and the outputs expected for it."""
    found: dict[str, Deviation] = {}
    for batch, expected in cases:
        first_axes = Counter(values.shape[0] for values in batch.values() if values.ndim > 1)
        batch_size = first_axes.most_common(1)[0][0] if first_axes else 1
        actual = run(batch)
        for name, values in expected.items():
            deviation = found.setdefault(name, Deviation(name))
            if name in actual:
                deviation.add(values, actual[name], batch_size)
            else:
                deviation.changed_shape = True
    return list(found.values())


def has_evidence(found: Iterable[Deviation]) -> bool:
    return any(deviation.compared_values or deviation.changed_shape for deviation in found)


def describe_error(output: OutputError) -> Evidence:
    if output.cosine is None:
        return Evidence("NaN or infinity appears, or differs from the original's", subject=output.name)
    if output.max_abs_error is None:
        return Evidence("its shape differs from the original's", subject=output.name)
    return Evidence(f"cosine {output.cosine:.6f}, largest error {output.max_abs_error:.3g}", subject=output.name)


def check_conversion(
    original: ModelProto, converted: ModelProto, options: BuildOptions, feeds: Feeds, store: WeightStore
) -> tuple[Accuracy, list[Finding]]:
    try:
        require_repeatable(original)
        reference = Session(original, store)
        found = deviations(Session(converted, store).run, ((batch, reference.run(batch)) for batch in feeds.batches()))
        if not has_evidence(found):
            raise CannotRun(NO_EVIDENCE)
    except CannotRun as error:
        message = f"The converted model's accuracy was not checked: {error}"
        return not_run(CONVERSION, str(error)), [Finding("accuracy-not-checked", "warning", message, UNCHECKED_HINT)]
    return judge(found, CONVERSION, options, feeds.sample_count)


def judge(
    found: list[Deviation], compared: str, options: BuildOptions, sample_count: int
) -> tuple[Accuracy, list[Finding]]:
    outputs = [deviation.result() for deviation in found]
    misses = [output for output in outputs if output.cosine is None or output.cosine < options.min_cosine]
    accuracy = Accuracy(
        status="failed" if misses else "passed",
        compared=compared,
        inputs="samples" if options.samples else "synthetic",
        sample_count=sample_count,
        min_cosine=options.min_cosine,
        outputs=outputs,
    )
    return accuracy, [_too_low(misses, options)] if misses else []


def _too_low(misses: list[OutputError], options: BuildOptions) -> Finding:
    evidence = [describe_error(output) for output in misses]
    on_samples = options.samples is not None
    message = (
        f"In {options.precision_label}, the output {misses[0].name} misses the least cosine of {options.min_cosine} "
        f"on {'your samples' if on_samples else 'synthetic inputs'}: {evidence[0].text}."
    )
    if on_samples:
        hint = "Use a higher precision, keep sensitive nodes in fp32 with layer_precisions, or lower min_cosine."
        return Finding("accuracy-too-low", "error", message, hint, evidence)
    hint = "Synthetic inputs can mislead. Give real ones with --samples=FILE.npz to know."
    return Finding("accuracy-low-on-synthetic-inputs", "warning", message, hint, evidence)
