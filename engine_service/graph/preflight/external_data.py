"""Checks that the files that hold a model's weights came with it, and whole."""

import math
from collections.abc import Iterator, Mapping

from onnx import ModelProto, TensorProto, helper

from engine_service.errors import Evidence, Finding
from engine_service.graph.describe import OUTLINE_LOCATION, type_name
from engine_service.graph.locations import safe_location
from engine_service.graph.walk import all_tensors


def check_external_data(model: ModelProto, file_sizes_bytes: Mapping[str, int]) -> Iterator[Finding]:
    for location, (needed_bytes, tensor) in sorted(_last_tensors(model).items()):
        evidence = [Evidence(f"Tensor {tensor} ends at byte {needed_bytes:,} of {location}", subject=location)]
        if location not in file_sizes_bytes:
            yield Finding(
                "external-data-missing",
                "error",
                f"The model keeps weights in {location}, which did not come with it.",
                f"Put {location} beside the model and upload both, or save the model with its weights inside.",
                evidence,
            )
        elif (size_bytes := file_sizes_bytes[location]) < needed_bytes:
            yield Finding(
                "external-data-short",
                "error",
                f"{location} has {size_bytes:,} bytes, but the model reads {needed_bytes:,} from it.",
                "Copy the file again in full. If it is a Git LFS pointer, run `git lfs pull` first.",
                evidence,
            )


def _last_tensors(model: ModelProto) -> dict[str, tuple[int, str]]:
    """Returns for each file the byte at which its last tensor ends, and that tensor's name."""
    last: dict[str, tuple[int, str]] = {}
    for tensor in all_tensors(model):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if tensor.data_location == TensorProto.EXTERNAL and entries.get("location") != OUTLINE_LOCATION:
            location = safe_location(entries.get("location", ""))
            end_bytes = int(entries.get("offset") or 0) + (int(entries.get("length") or 0) or _least_bytes(tensor))
            last[location] = max(last.get(location, (0, "")), (end_bytes, tensor.name))
    return last


def _least_bytes(tensor: TensorProto) -> int:
    """Returns the tensor's stated length, or the one that its shape implies."""
    count = math.prod(tensor.dims)
    if any(bits in type_name(tensor.data_type) for bits in ("INT2", "INT4", "FLOAT4", "FLOAT6")):
        return count // 4
    return int(count * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)
