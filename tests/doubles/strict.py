"""Builds a module that has only the names that the real one has, from the lists in api/."""

import enum
import json
import types
from pathlib import Path


class _Member(enum.Enum):
    """Not an IntEnum: a plain number must not pass for a member."""

    def __int__(self):
        return self.value


def _no_behaviour(name):
    def method(*_):
        raise NotImplementedError(f"{name} exists, but the double has no behaviour for it")

    return method


def _stored_property(name, is_writable, ignored):
    def store(self, value):
        if name not in ignored:  # as the real setters refuse: in silence
            self._values[name] = value[::-1] if name == "plugins_to_serialize" else value  # it keeps no order

    return property(lambda self: self._values[name], store if is_writable else None)


def _strict_class(name, names, behaviour, ignored):
    """Private names and protocols come from the behaviour; public ones only if the real class has them."""
    members = {
        key: value for key, value in vars(behaviour).items() if key[0] == "_" and key not in ("__dict__", "__weakref__")
    }
    for method in names["methods"]:
        if not method.startswith("_"):
            members[method] = vars(behaviour).get(method) or _no_behaviour(f"{name}.{method}")
    for attribute in names["properties"] + names["readonly_properties"]:
        members[attribute] = _stored_property(attribute, attribute in names["properties"], ignored)

    def set_known_attribute(self, attribute, value):
        if type(self) is strict and attribute[0] != "_" and attribute not in members:
            raise AttributeError(f"{name} has no attribute {attribute}")
        object.__setattr__(self, attribute, value)

    strict = type(name, (), members | {"__setattr__": set_known_attribute})
    return strict


def strict_module(api_name, make_behaviours, ignored=()):
    api = json.loads((Path(__file__).parent / "api" / f"{api_name}.json").read_text())
    module = types.ModuleType(api_name)
    module.__version__ = api["version"]
    behaviours = make_behaviours(module)
    for name, names in api["classes"].items():
        behaviour = behaviours.get(name, type(name, (), {}))
        is_error = issubclass(behaviour, Exception)
        setattr(module, name, behaviour if is_error else _strict_class(name, names, behaviour, ignored))
    for name, members in api["enums"].items():
        owner, _, own_name = name.rpartition(".")
        setattr(getattr(module, owner) if owner else module, own_name, _Member(own_name, members))
    for name in api["functions"]:
        setattr(module, name, behaviours.get(name) or _no_behaviour(name))
    return module
