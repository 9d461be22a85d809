"""Writes the engine to disk, and checks what can be checked without a GPU."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import Any

from .dialect import Dialect
from .failure import BuildFailure

_RTX_CAPABILITY_BITS = (75, 80, 86, 89, 120, 121)


def build_to_file(dialect: Dialect, builder: Any, network: Any, config: Any, path: Path) -> bool:
    """Streams where the version can, so that the engine is not held in memory twice."""
    with path.open("wb") as file:
        if not dialect.has("Builder", "build_serialized_network_to_stream"):
            engine = builder.build_serialized_network(network, config)
            return engine is not None and file.write(engine) > 0
        write_errors: list[OSError] = []

        class Writer(dialect.trt.IStreamWriter):  # type: ignore[misc,name-defined]
            def __init__(self) -> None:
                dialect.trt.IStreamWriter.__init__(self)

            def write(self, data: bytes) -> int:
                try:
                    return file.write(data)
                except OSError as error:  # it would not get past TensorRT
                    write_errors.append(error)
                    return -1

        built = bool(builder.build_serialized_network_to_stream(network, config, Writer()))
        if write_errors:
            raise write_errors[0]
        return built


def check_header(dialect: Dialect, path: Path) -> list[int]:
    """Returns the compute capabilities that an RTX header claims. The layouts are observed, not promised."""
    with path.open("rb") as file:
        header = file.read(64)
    if len(header) < 64 or header[:4] not in ((b"vtrt",) if dialect.is_rtx else (b"ftrt", b"ptrt")):
        raise _malformed(f"it starts with {header[:4]!r}")
    if not dialect.is_rtx:
        return []
    size_bytes, capability_mask = struct.unpack_from("<Q8xI", header, 16)
    if size_bytes != path.stat().st_size:
        raise _malformed(f"its header promises {size_bytes} bytes, and it has {path.stat().st_size}")
    return [capability for bit, capability in enumerate(_RTX_CAPABILITY_BITS) if capability_mask >> bit & 1]


def _malformed(reason: str) -> BuildFailure:
    return BuildFailure("engine-malformed", f"The builder's output is no engine: {reason}.", "Retry the build.")
