"""Judges measured outputs against a build's threshold. It needs no ONNX, so a stored result can be judged again."""

from engine_service.errors import Evidence, Finding
from engine_service.graph.contracts import Accuracy, OutputError
from engine_service.options.build_options import BuildOptions

CHECK_IS_OFF = "check_accuracy is off."
VERDICT_CODES = ("accuracy-too-low", "accuracy-low-on-synthetic-inputs")


def not_run(compared: str, reason: str) -> Accuracy:
    return Accuracy(status="not-run", compared=compared, reason=reason)


def apply_threshold(measured: Accuracy, options: BuildOptions) -> tuple[Accuracy, list[Finding]]:
    """Returns the measurement with the verdict that these options give it, and a finding for a miss."""
    if measured.status == "not-run":
        return measured, []
    if not options.check_accuracy:
        return not_run(measured.compared, CHECK_IS_OFF), []
    misses = [output for output in measured.outputs if output.cosine is None or output.cosine < options.min_cosine]
    verdict = {"status": "failed" if misses else "passed", "min_cosine": options.min_cosine}
    return measured.model_copy(update=verdict), [_too_low(misses, options)] if misses else []


def describe_error(output: OutputError) -> Evidence:
    if output.cosine is None:
        return Evidence("NaN or infinity appears, or differs from the original's", subject=output.name)
    if output.max_abs_error is None:
        return Evidence("its shape differs from the original's", subject=output.name)
    return Evidence(f"cosine {output.cosine:.6f}, largest error {output.max_abs_error:.3g}", subject=output.name)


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
