"""The docs name everything that a user can meet, and their commands work."""

import ast
import os
import re
import subprocess
from dataclasses import fields
from pathlib import Path

import pytest

from engine_service.cli.main import cli
from engine_service.options.build_options import BuildOptions
from engine_service.settings import Settings
from tests.servers import COMMAND, environment
from workers.settings import WorkerSettings

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
CODED = {"ServiceError", "Problem", "Finding", "BuildFailure", "Fault", "Cause", "Repair"}


def codes_in_the_source():
    for path in (*ROOT.glob("engine_service/**/*.py"), *ROOT.glob("workers/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) in CODED:
                arguments = [*node.args[:2], *(keyword.value for keyword in node.keywords if keyword.arg == "code")]
                texts = [argument.value for argument in arguments if isinstance(argument, ast.Constant)]
                yield from (text for text in texts[:1] if re.fullmatch(r"[a-z0-9-]+", str(text)))


def test_every_code_is_documented():
    codes, text = set(codes_in_the_source()), "".join(PAGES.values())
    assert len(codes) > 100
    assert {code for code in codes if f"`{code}`" not in text} == set()


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("settings.md", [field.name.upper() for kind in (Settings, WorkerSettings) for field in fields(kind)]),
        ("options.md", list(BuildOptions.model_fields)),
        ("cli.md", cli.list_commands(None)),
    ],
    ids=["settings", "options", "commands"],
)
def test_every_name_is_documented(page, names):
    assert [name for name in names if not re.search(f"`{name}[` ]", PAGES[ROOT / "docs" / page])] == []


def test_links_lead_somewhere():
    links = [
        (path.parent / target) for path, text in PAGES.items() for target in re.findall(r"]\((?!http|#)([^)#]+)", text)
    ]
    assert [link for link in links if not link.exists()] == []
    assert set(ROOT.glob("docs/*.md")) <= set(links)


def test_the_readmes_commands_and_the_python_example_run(server, tmp_path):
    (commands,) = re.findall(r"```sh\n(.*?)```", PAGES[ROOT / "README.md"], re.DOTALL)
    (program,) = re.findall(r"```python\n(.*?)```", PAGES[ROOT / "docs/cli.md"], re.DOTALL)
    (tmp_path / "example.py").write_text(program)
    settings = environment(url=server.url) | {"PATH": f"{Path(COMMAND).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = subprocess.check_output(
        ["sh", "-ec", f"{commands}python example.py"], cwd=tmp_path, env=settings, text=True
    )
    assert "(from the cache)" in printed and "fp16 __myl_" in printed
    assert (tmp_path / "example.engine").read_bytes().startswith(b"vtrt")
