"""Keeps recent models on a worker's disk, so that the next build of one needs no download."""

import shutil
from collections.abc import Callable
from pathlib import Path

from engine_service.graph.locations import safe_location
from engine_service.wire.common import StoredFile
from engine_service.wire.work import Assignment


class ModelCache:
    """Belongs to one worker, which builds one model at a time, and lasts only as long as it does."""

    def __init__(self, folder: Path, capacity_bytes: int) -> None:
        self._folder = folder
        self._capacity_bytes = capacity_bytes
        self._sizes_bytes: dict[str, int] = {}  # least recently used first

    def fetch(self, assignment: Assignment, download: Callable[[StoredFile, Path], None]) -> Path:
        model_dir = self._folder / safe_location(assignment.model_id)
        # Named by its hash, which no external data file of that same model can be.
        onnx_name = f"{assignment.onnx.sha256}.onnx"
        files = {onnx_name: assignment.onnx, **assignment.external_files}
        size_bytes = sum(file.size_bytes for file in files.values())
        self._sizes_bytes.pop(assignment.model_id, None)
        self.shrink(self._capacity_bytes - size_bytes)
        self._sizes_bytes[assignment.model_id] = size_bytes
        for location, file in files.items():
            path = model_dir / safe_location(location)
            if not path.exists():  # downloads are verified and atomic, so a file that exists is whole
                path.parent.mkdir(parents=True, exist_ok=True)
                download(file, path)
        return model_dir / onnx_name

    def shrink(self, to_bytes: int) -> None:
        while self._sizes_bytes and sum(self._sizes_bytes.values()) > to_bytes:
            oldest = next(iter(self._sizes_bytes))
            del self._sizes_bytes[oldest]
            shutil.rmtree(self._folder / oldest, ignore_errors=True)
