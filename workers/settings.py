"""A worker's settings. Each is an `ENGINE_SERVICE_*` variable and a flag of the same name."""

from dataclasses import dataclass

from engine_service.options.sizes import GIB
from engine_service.settings import setting


@dataclass(frozen=True)
class WorkerSettings:
    builder_pythons: str = setting("", "Pythons to look for builders in, separated by ':'. Default: this one.")
    plugin_dir: str = setting("", "Folder of plugin libraries that builds may ask for by name.")
    build_memory_bytes: int = setting(0, "Memory limit of a build's child process. Default: 90% of the host's.")
    model_cache_bytes: int = setting(8 * GIB, "Disk space in which the workers of one process keep recent models.")
