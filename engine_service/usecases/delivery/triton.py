"""Writes Triton's config.pbtxt for an engine."""

from engine_service.errors import ServiceError
from engine_service.options.build_options import IOFormat
from engine_service.wire.common import file_stem
from engine_service.wire.manifest import EngineTensor, Manifest

_TYPES = {
    "FLOAT": "FP32",
    "HALF": "FP16",
    **{name: name for name in ("BF16", "INT8", "UINT8", "INT32", "INT64", "BOOL")},
}


def _quoted(text: str) -> str:
    return (
        '"'
        + "".join(chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in text.encode())
        + '"'
    )


def _require_loadable(manifest: Manifest) -> None:
    options = manifest.options
    odd_types = sorted({tensor.type for tensor in manifest.inputs + manifest.outputs} - _TYPES.keys())
    for applies, reason in (
        (manifest.target.builder != "tensorrt", "it is a TensorRT-RTX engine, and Triton loads standard TensorRT ones"),
        (options.dla_standalone, "it is a standalone DLA loadable"),
        (options.strip_weights, "its weights are stripped"),
        (manifest.timing_only, "it is a timing-only engine, whose outputs are meaningless"),
        (bool(odd_types), f"Triton has no type for its {', '.join(odd_types)} tensors"),
    ):
        if applies:
            hint = "Build an ordinary engine for a TensorRT target whose version is that of your Triton release."
            raise ServiceError(
                "not-for-triton", f"Triton cannot serve build {manifest.build}: {reason}.", hint, status=409
            )


def _tensors(kind: str, tensors: list[EngineTensor], formats: list[IOFormat]) -> list[str]:
    blocks = []
    for index, tensor in enumerate(tensors):
        fields = [
            f"name: {_quoted(tensor.name)}",
            f"data_type: TYPE_{_TYPES[tensor.type]}",
            f"dims: {tensor.shape or [1]}",
        ]
        fields += [] if tensor.shape else ["reshape { }"]  # Triton's spelling of a scalar
        fields += ["is_shape_tensor: true"] if tensor.is_shape_tensor else []
        fields += (
            ["is_non_linear_format_io: true"] if formats and "chw" not in formats[index % len(formats)].formats else []
        )
        blocks.append("\n  ".join([f"{kind} {{", *fields]) + "\n}")
    return blocks


def triton_config(manifest: Manifest) -> str:
    """Returns config.pbtxt. With `max_batch_size: 0` the batch axis is an ordinary one, which suits any engine."""
    _require_loadable(manifest)
    options = manifest.options
    instance = ["kind: KIND_GPU", *(f'profile: "{index}"' for index in range(len(options.profiles)))]
    if options.dla_core is not None:
        instance.append(f"secondary_devices {{ kind: KIND_NVDLA device_id: {options.dla_core} }}")
    lines = [f"# Needs: {' '.join(manifest.loads_with.split())}"]
    if options.version_compatible:
        lines.append("# Start Triton with --backend-config=tensorrt,version-compatible=true")
    lines += [f"name: {_quoted(file_stem(manifest.name))}", 'platform: "tensorrt_plan"', "max_batch_size: 0"]
    lines += _tensors("input", manifest.inputs, options.input_formats)
    lines += _tensors("output", manifest.outputs, options.output_formats)
    return "\n".join([*lines, "\n  ".join(["instance_group {", *instance]), "}", ""])
