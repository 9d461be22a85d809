"""Whether a target can honour options, and if not, why."""

from collections.abc import Iterator

from engine_service.errors import Evidence
from engine_service.options.build_options import BuildOptions
from engine_service.options.targets import Target

# The service carries these out itself, whatever the builder.
_ALWAYS_HONOURED = {
    *("precision", "profiles", "dims", "fixed_shapes", "cut_inputs", "cut_outputs", "repair"),
    *("samples", "timing_only", "check_accuracy", "min_cosine", "shared_timing_cache", "measure"),
}

_RTX_REASONS = {
    "timing_cache": "TensorRT-RTX times no tactics, so it has no timing cache",
    "error_on_timing_cache_miss": "TensorRT-RTX times no tactics, so it has no timing cache",
    "pin_tactics": "TensorRT-RTX chooses its kernels when the engine is loaded",
    "hardware_compatibility": "TensorRT-RTX ignores it; use compute_capabilities",
    "runtime_platform": "TensorRT-RTX engines already load on both Linux and Windows",
    "version_compatible": "TensorRT-RTX has no lean runtime, and its engines load only in the same release",
    "refit": "TensorRT-RTX needs a GPU to build a refittable engine, and this target has none",
    "strip_weights": "TensorRT-RTX needs a GPU to strip weights, and this target has none",
    "calibration_cache": "TensorRT-RTX has no calibrator; give samples instead",
}


def unmet_options(options: BuildOptions, target: Target) -> list[Evidence]:
    """One entry for each option that the target would drop, ignore or fail on."""
    unmet = [
        Evidence(f"{target.title} cannot build in {precision.upper()}", subject="precision")
        for precision in options.precision
        if precision not in target.precisions
    ]
    for name, value in options.non_defaults().items():
        if name in _ALWAYS_HONOURED:
            continue
        if name not in target.options:
            unmet.append(Evidence(_reason(name, target), subject=name))
        elif name in target.option_values:
            offered = target.option_values[name]
            for item in value if isinstance(value, list | dict) else [value]:
                if str(item) not in offered:
                    text = f"{target.title} offers {', '.join(offered) or 'none'}, not {item}"
                    unmet.append(Evidence(text, subject=name))
    return unmet + list(_unmet_dla(options, target))


def _reason(option: str, target: Target) -> str:
    if "dla" in option or option in ("gpu_fallback", "layer_devices"):
        if target.builder == "tensorrt-rtx":
            return "TensorRT-RTX has no DLA support; it would ignore the request and return a GPU engine"
        if not target.dla_cores:
            return f"{target.title} has no DLA core"
    if target.builder == "tensorrt-rtx" and option in _RTX_REASONS:
        return _RTX_REASONS[option]
    return f"{target.title} does not offer it"


def _unmet_dla(options: BuildOptions, target: Target) -> Iterator[Evidence]:
    if options.dla_core is None or not target.dla_cores:
        return
    if options.dla_core >= target.dla_cores:
        yield Evidence(f"{target.title} has DLA cores 0 to {target.dla_cores - 1}", subject="dla_core")
