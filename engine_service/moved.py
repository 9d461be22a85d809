"""Keeps the import paths of released modules working after they have moved."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_NEW_PATHS = {
    "builds": "usecases",
    "builds.service": "usecases.core.service",  # what `api.app.create_api` serves
    "client.history": "client.client",
    "options.json_text": "json_text",
    "options.suggestions": "errors",
    "options.validation": "validation",
    "options.whole_numbers": "validation",
}


class MovedModules:
    """An import finder and loader that answers an old path with the module at its new one."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, path = name.partition(".")
        return ModuleSpec(name, self) if package == __package__ and path in _NEW_PATHS else None  # type: ignore[arg-type]

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(f"{__package__}.{_NEW_PATHS[module.__name__.partition('.')[2]]}")
