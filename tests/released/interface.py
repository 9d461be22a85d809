"""Lists what a program can rely on, one fact to a line. Run in a release's source, it writes `interface.txt`.

cd RELEASE && PYTHONPATH=. python CLONE/tests/released/interface.py > CLONE/tests/released/interface.txt
"""

import dataclasses
import inspect
import re
import tempfile
from importlib import import_module
from pathlib import Path

import click
import httpx
from pydantic import BaseModel

from engine_service.errors import ServiceError
from engine_service.options.trtexec import parse_flags
from tests.servers import Server

# "*" stands for all the public classes and functions that the module defines.
PYTHON_NAMES = {
    "client": "Client ServerUnreachable ServiceError",
    "errors": "*",
    "settings": "*",
    "api.app": "create_api",
    "api.access": "Access",
    "builds.service": "Service",
    "dashboard.pages": "add_dashboard",
    "options.json_text": "read_options_file",
    "options.validation": "validated",
    "buildlog.reader": "read_report",
    "buildlog.report": "*",
    "findings.difference": "*",
    "findings.explain": "explain explain_own_build",
    "findings.gates": "apply_gates",
    "findings.render": "render_report",
    "graph.contracts": "Accuracy ExternalFile ModelDescription OutputError Repair TensorInfo",
    "options.trtexec": "ParsedFlags parse_flags",
    **{f"options.{name}": "*" for name in ("build_options", "command_line", "compatibility", "reproduce")},
    **{f"options.{name}": "*" for name in ("routing", "shape_text", "shapes", "sizes", "support", "targets")},
    **{f"wire.{name}": "*" for name in ("admin", "builds", "common", "delivery", "layers", "manifest", "models")},
    **{f"wire.{name}": "*" for name in ("names", "requests", "sweeps", "tactics", "work")},
}
# What a method's ** parameter takes.
KEYWORD_TYPES = {
    **dict.fromkeys(("submit", "check", "build"), "wire.requests.BuildRequest"),
    **dict.fromkeys(("list_builds", "builds"), "wire.requests.BuildFilter"),
    **dict.fromkeys(("tactics", "layer_history"), "wire.tactics.TacticQuery"),
    **dict.fromkeys(("layers", "export_csv"), "wire.layers.LayerFilter"),
    "candidates": "wire.layers.CandidateFilter",
    "gc": "wire.admin.CleanUpRequest",
    "sweep": "wire.sweeps.SweepRequest",
    "rebuild": "wire.sweeps.RebuildRequest",
}
PAGES = "/ /new /models /sweeps /tactics /workers /reference /compare /sign-in /example.onnx /static/style.css"


def route_facts(url):
    document = httpx.get(f"{url}/api/v1/openapi.json", trust_env=False).json()
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            title = f"route {method.upper()} {re.sub(r'{[a-z_0-9]+}', '{}', path)}"
            yield from (f"{title} answers {status}" for status in route["responses"] if status.startswith("2"))
            yield from (f"{title} takes {each['name']}" for each in route.get("parameters", ()) if each["in"] != "path")
    yield from (f"page {page}" for page in PAGES.split() if httpx.get(url + page, trust_env=False).status_code != 404)


def command_facts(command, title="command"):
    yield title
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            yield from (f"{title} {flag}" for flag in parameter.opts)
            yield from [f"{title} reads {parameter.envvar}"] if parameter.envvar else []
    for name in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from command_facts(command.get_command(None, name), f"{title} {name}")


def flag_facts():
    """Tries each word in the source of `options` as a flag of `build`."""
    sources = Path(inspect.getfile(parse_flags)).parent.glob("*.py")
    words = {word for path in sources for word in re.findall(r"[A-Za-z][\w-]+", path.read_text())}
    for word in words | {f"{bound}Shapes{use}" for bound in ("min", "opt", "max") for use in ("", "Calib")}:
        try:
            parse_flags([f"--{word}"])
        except ServiceError as error:
            if "needs a value" not in str(error):
                continue
        yield f"flag --{word}"


def _look_up(name):
    module, _, member = f"engine_service.{name}".rpartition(".")
    return getattr(import_module(module), member)


def _parameter_facts(title, function):
    yield title
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            kind = KEYWORD_TYPES[function.__name__]
            names = _look_up(kind).model_fields.keys() - ({"model"} if kind.endswith("Request") else set())
            yield from (f"{title} takes {name}" for name in names)
            continue
        yield f"{title} takes {parameter.name}"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{title} takes {parameter.name} at {position}"
        if parameter.default is not parameter.empty:
            yield f"{title} can do without {parameter.name}"


def _class_facts(title, kind):
    if issubclass(kind, BaseModel):
        for name, field in kind.model_fields.items():
            yield from [f"{title}.{name}"] + ([] if field.is_required() else [f"{title} can do without {name}"])
    elif "__init__" in dir(kind) and inspect.isfunction(kind.__init__):
        yield from _parameter_facts(title, kind.__init__)
    if dataclasses.is_dataclass(kind):
        yield from (f"{title}.{field.name}" for field in dataclasses.fields(kind))
    for owner in (base for base in kind.__mro__ if base.__module__.startswith("engine_service")):
        for name, member in vars(owner).items():
            if not name.startswith(("_", "model_")):
                yield from (
                    _parameter_facts(f"{title}.{name}", member) if inspect.isfunction(member) else [f"{title}.{name}"]
                )


def python_facts():
    for path, names in PYTHON_NAMES.items():
        module = import_module(f"engine_service.{path}")
        own = [name for name, member in vars(module).items() if getattr(member, "__module__", "") == module.__name__]
        for name in (
            name for name in (own if names == "*" else names.split()) if name.isidentifier() and name[0] != "_"
        ):
            title, member = f"python {path}.{name}", getattr(module, name)
            yield title
            if inspect.isclass(member):
                yield from _class_facts(title, member)
            elif inspect.isfunction(member):
                yield from _parameter_facts(title, member)


def all_facts(url):
    from engine_service.cli.main import cli

    return {*route_facts(url), *command_facts(cli), *flag_facts(), *python_facts()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), workers="0") as server:
        print("\n".join(sorted(all_facts(server.url))))
