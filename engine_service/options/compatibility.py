"""What a machine needs in order to load an engine."""

from collections.abc import Sequence

from engine_service.options.build_options import BuildOptions
from engine_service.options.targets import Target


def _dotted(compute_capability: int | None) -> str:
    return "unknown" if compute_capability is None else f"{compute_capability // 10}.{compute_capability % 10}"


def describe_requirements(target: Target, options: BuildOptions, compute_capabilities: Sequence[int]) -> str:
    if target.builder == "tensorrt-rtx":
        return (
            f"The TensorRT-RTX {target.version} runtime, on an RTX GPU of compute capability "
            f"{', '.join(map(_dotted, compute_capabilities))}. It does not load in standard TensorRT."
        )
    if options.dla_standalone:
        return f"cuDLA on {target.gpu}. It is a standalone DLA loadable, which TensorRT does not load."
    gpu = {
        "none": f"{target.gpu} (compute capability {_dotted(target.compute_capability)})",
        "same_compute_capability": f"a GPU of compute capability {_dotted(target.compute_capability)}",
        "ampere_plus": "a GPU of compute capability 8.0 or later",
    }[options.hardware_compatibility]
    version = f"{target.version} or a later compatible release" if options.version_compatible else target.version
    platform = "windows-amd64" if options.runtime_platform == "windows_amd64" else target.platform
    extras = [
        (options.dla_core is not None, "It needs a DLA core."),
        (options.strip_weights, "Its weights are stripped: refit it before use."),
        (options.version_compatible and not options.exclude_lean_runtime, "Set engine_host_code_allowed to load it."),
        *((name not in options.embed_plugins, f"Load the plugin library {name} first.") for name in options.plugins),
    ]
    return " ".join([f"TensorRT {version} on {platform}, with {gpu}.", *(text for applies, text in extras if applies)])
