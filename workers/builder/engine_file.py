"""Writes the engine to disk, and checks what can be checked without a GPU."""

from __future__ import annotations

import hashlib
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Callable

from .dialect import Dialect
from .failure import BuildFailure

_RTX_CAPABILITY_BITS = (75, 80, 86, 89, 120, 121)


def build_to_file(dialect: Dialect, builder: Any, network: Any, config: Any, path: Path) -> str | None:
    """Returns the engine's SHA-256, or None if there is none. It streams where it can, to hold no second copy."""
    digest = hashlib.sha256()
    with path.open("wb") as file, ThreadPoolExecutor(1) as hasher:

        def save(data: bytes) -> int:
            hashing = hasher.submit(digest.update, data)
            try:
                return file.write(data)
            finally:
                hashing.result()

        if dialect.has("Builder", "build_serialized_network_to_stream"):
            built = _build_to_stream(dialect, builder, network, config, save)
        else:
            engine = builder.build_serialized_network(network, config)
            built = engine is not None and save(engine) > 0
    return digest.hexdigest() if built else None


def _build_to_stream(dialect: Dialect, builder: Any, network: Any, config: Any, save: Callable[[bytes], int]) -> bool:
    write_errors: list[OSError] = []

    class Writer(dialect.trt.IStreamWriter):  # type: ignore[misc,name-defined]
        def __init__(self) -> None:
            dialect.trt.IStreamWriter.__init__(self)

        def write(self, data: bytes) -> int:
            try:
                return save(data)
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
