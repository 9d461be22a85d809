"""A scratch folder that outlives its process only until the next one starts."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from engine_service.processes.data_folder import try_lock


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Each folder's owner holds a lock in it, so those of killed processes can be told apart and removed."""
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for lock_path in parent.glob("*/in-use"):
        with suppress(OSError), lock_path.open("rb") as other:
            if try_lock(other):
                shutil.rmtree(lock_path.parent)
    with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder:
        pending = Path(folder, "claiming")
        with pending.open("wb") as lock:
            try_lock(lock)
            pending.rename(pending.with_name("in-use"))
            yield Path(folder)
