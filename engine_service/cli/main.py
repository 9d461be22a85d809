"""The entry point: finds the command, and turns every refusal into one shape and an exit status."""

import sys
from importlib import import_module

import click

from engine_service.cli.output import print_error
from engine_service.errors import ServiceError

EXIT_REFUSED, EXIT_UNREACHABLE, EXIT_INTERRUPTED = 2, 3, 130

_COMMANDS = {
    "build": "build:build",
    "cancel": "history:cancel",
    "check": "build:check",
    "delete": "history:delete",
    "diff": "diff:diff",
    "doctor": "doctor:doctor",
    "download": "results:download",
    "example": "example:example",
    "explain": "explain:explain",
    "export": "delivery:export",
    "gc": "retention:gc",
    "import": "imports:import_log",
    "layers": "results:layers",
    "list": "history:list_builds",
    "logs": "results:logs",
    "move": "admin:move",
    "pin": "retention:pin",
    "pull": "delivery:pull",
    "rebuild": "sweeps:rebuild",
    "reparse": "imports:reparse",
    "retry": "history:retry",
    "serve": "serve:serve",
    "show": "history:show",
    "sweep": "sweeps:sweep",
    "sweeps": "sweeps:sweeps",
    "tactics": "tactics:tactics",
    "targets": "fleet:targets",
    "token": "admin:token",
    "verify": "admin:verify",
    "worker": "worker:worker",
    "workers": "fleet:workers",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, name = _COMMANDS[cmd_name].split(":")
        command: click.Command = getattr(import_module(f"engine_service.cli.{module}"), name)
        return command


@click.group(cls=_LazyGroup, context_settings={"max_content_width": 110})
@click.version_option(package_name="engine-service")
def cli() -> None:
    """Turns ONNX models into TensorRT engines, and remembers why each engine is the way it is."""


def _run(arguments: list[str]) -> int:
    try:
        return cli.main(arguments or ["--help"], "engine-service", standalone_mode=False) or 0
    except click.ClickException as error:
        command = error.ctx.command_path if isinstance(error, click.UsageError) and error.ctx else "engine-service"
        raise ServiceError("invalid-request", error.format_message(), f"See `{command} --help`.") from error
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
        raise ServiceError("file-error", message, "Check the path, its permissions and the free space.") from error


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] == ["--json"]:
        arguments = [*arguments[1:], "--json"]
    try:
        status = _run(arguments)
    except ServiceError as error:
        print_error(error.problem, as_json="--json" in arguments)
        status = EXIT_UNREACHABLE if error.status == 503 else EXIT_REFUSED
    except click.Abort:
        status = EXIT_INTERRUPTED
    sys.exit(status)
