"""Predicts the nodes that DLA will not take. NVIDIA's lists differ at the edges, so these are only warnings."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from engine_service.errors import Evidence, Finding
from engine_service.graph.preflight.faults import Fault
from engine_service.graph.preflight.sites import Site
from engine_service.graph.preflight.subject import Subject

_ON_DLA = {
    *("Abs", "Add", "AveragePool", "BatchNormalization", "Clip", "Concat", "Conv", "ConvTranspose", "Equal", "Gemm"),
    *("GlobalAveragePool", "LeakyRelu", "LRN", "MatMul", "Max", "MaxPool", "Min", "Mul", "PRelu", "Relu", "Reshape"),
    *("Resize", "Sigmoid", "Slice", "Softmax", "Split", "Sub", "Sum", "Tanh", "Transpose", "Flatten"),
}
_ON_NEWER_DLA = {"Div", "Sin", "Cos", "Greater", "Less", "GlobalMaxPool"}
_MAKE_NO_LAYER = {"Constant", "Identity", "Dropout", "Shape"}
_LARGEST_AXIS = 8192


def _outside(what: str, values: Sequence[Any] | None, low: int, high: int) -> str | None:
    fits = all(low <= value <= high for value in values or () if isinstance(value, int))
    return None if fits else f"DLA takes {what} from {low} to {high}"


def _kernel(site: Site) -> list[Any]:
    return list(site.attribute("kernel_shape") or (site.input_shape(1) or [])[2:])


def _convolution(site: Site) -> str | None:
    kernel, pads = _kernel(site), site.attribute("pads", [])
    if len(kernel) > 2:
        return "DLA convolves in two dimensions only"
    if any(isinstance(size, int) and pad >= size for pad, size in zip(pads, kernel * 2, strict=False)):
        return "DLA needs padding below the kernel size"
    return (
        _outside("kernel sizes", kernel, 1, 32)
        or _outside("convolution strides", site.attribute("strides"), 1, 8)
        or _outside("dilations", site.attribute("dilations"), 1, 32)
        or _outside("groups", [site.attribute("group", 1)], 1, _LARGEST_AXIS)
    )


def _deconvolution(site: Site) -> str | None:
    if site.attribute("group", 1) > 1:
        return "DLA takes no deconvolution with more than one group"
    if any(site.attribute("pads", [])):
        return "DLA takes no deconvolution with padding"
    return "DLA deconvolves in two dimensions only" if len(_kernel(site)) > 2 else None


def _pooling(site: Site) -> str | None:
    window = (site.input_shape(0) or [])[2:] if site.operator.startswith("Global") else _kernel(site)
    if len(window) > 2:
        return "DLA pools in two dimensions only"
    return (
        _outside("pooling windows", window, 1, 8)
        or _outside("pooling strides", site.attribute("strides"), 1, 16)
        or _outside("pooling padding", site.attribute("pads"), 0, 7)
    )


def _resize(site: Site) -> str | None:
    mode = site.attribute("mode", "nearest")
    if mode == "cubic":
        return "DLA has no cubic resize"
    scales = site.constant(2 if len(site.node.input) > 2 else 1)
    if scales is None or not scales.size:
        return None
    most = 32 if mode == "nearest" else 4
    fits = len(scales) == 4 and list(scales[:2]) == [1, 1] and all(s % 1 == 0 and 1 <= s <= most for s in scales[2:])
    return None if fits else f"DLA resizes height and width only, by whole factors up to {most}"


def _axis(site: Site, default: int) -> int | None:
    axis, shape = int(site.attribute("axis", default)), site.input_shape(0)
    return axis if axis >= 0 else axis + len(shape) if shape else None


def _concat(site: Site) -> str | None:
    return None if _axis(site, 1) in (None, 1) else "DLA concatenates along channels only"


def _softmax(site: Site) -> str | None:
    return "DLA takes no softmax over the batch" if _axis(site, -1) == 0 else None


def _slice(site: Site) -> str | None:
    shape, steps = site.input_shape(0), site.constant(4)
    if shape is not None and len(shape) != 4:
        return "DLA slices 4-D tensors only"
    return "DLA slices with a step of 1 only" if steps is not None and (steps != 1).any() else None


def _lrn(site: Site) -> str | None:
    return None if site.attribute("size") in (3, 5, 7, 9) else "DLA takes LRN windows of 3, 5, 7 or 9"


def _constant_operand(site: Site) -> str | None:
    return "DLA needs its second input as a constant" if site.is_fed_at_run_time(1) else None


_LIMITS: dict[str, Callable[[Site], str | None]] = {
    "Conv": _convolution,
    "ConvTranspose": _deconvolution,
    **dict.fromkeys(("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"), _pooling),
    "Resize": _resize,
    "Concat": _concat,
    "Softmax": _softmax,
    "Slice": _slice,
    "LRN": _lrn,
    **dict.fromkeys(("Gemm", "MatMul", "PRelu"), _constant_operand),
}


def _reason(site: Site, operators: set[str]) -> str | None:
    if site.operator not in operators:
        return "DLA does not have this operator"
    too_large = _outside("axis sizes", (site.input_shape(0) or [])[1:], 1, _LARGEST_AXIS)
    return (_LIMITS[site.operator](site) if site.operator in _LIMITS else None) or too_large


def check_dla_nodes(subject: Subject) -> Iterator[Fault]:
    if subject.options.dla_core is None:
        return
    operators = _ON_DLA | (_ON_NEWER_DLA if subject.target.version_numbers >= (8, 6, 12) else set())
    if subject.options.gpu_fallback:
        outcome, hint = "so it will run on the GPU", "Each stretch on the GPU costs two copies; replace it if you can."
    else:
        outcome, hint = "and the GPU may not step in", "Replace it, or add --allowGPUFallback."
    for site in subject.sites:
        # What is computed from weights and shapes alone is folded before placement.
        computes = site.is_built and any(map(site.is_fed_at_run_time, range(len(site.node.input))))
        if computes and site.operator not in _MAKE_NO_LAYER and (reason := _reason(site, operators)):
            yield Fault(site, "dla-fallback-predicted", "warning", f"{reason}, {outcome}", hint)


def check_dla_shapes(subject: Subject) -> Iterator[Finding]:
    options = subject.options
    ranging = sorted({name for profile in options.profiles for name, span in profile.items() if span.min != span.max})
    if options.dla_core is not None and ranging:
        yield Finding(
            "dla-dynamic-shapes",
            "warning" if options.gpu_fallback else "error",
            f"DLA takes fixed shapes only, so nothing that depends on {', '.join(ranging)} can run there.",
            "Give one shape with --shapes instead of a range.",
            [Evidence("its min and max shapes differ", name) for name in ranging],
        )
