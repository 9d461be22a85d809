"""The deployment files, as Compose reads them. Nothing here needs a Docker engine."""

import json
import os
import re
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from engine_service.cli.commands.serve import serve, worker
from engine_service.settings import Settings, variable_name

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[1]
SECRETS = ["POSTGRES_PASSWORD", "BROKER_PASSWORD", "ADMIN_TOKEN", "WORKER_TOKEN"]
WORKERS = ["rtx-worker", "gpu-worker"]
REMOTE = ["--file", "compose.remote-workers.yaml"]


def make_env(path):
    return subprocess.run([ROOT / "docker/make-env.sh", path], capture_output=True, text=True)


def read_env(path):
    return dict(line.split("=") for line in path.read_text().splitlines())


def instruction(image, name):
    text = (ROOT / f"docker/{image}.Dockerfile").read_text().replace("\\\n", "")
    return re.findall(rf"^{name} (.*)$", text, re.MULTILINE)[-1]


@pytest.fixture(scope="module")
def compose():
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]):
            version = subprocess.run([*command, "version", "--short"], capture_output=True, text=True)
            if version.returncode == 0 and not version.stdout.startswith("1."):
                return command
    pytest.skip("needs Compose 2 or later, as `docker compose` or `docker-compose`")


@pytest.fixture
def secrets(tmp_path):
    make_env(tmp_path / "generated").check_returncode()
    return read_env(tmp_path / "generated")


@pytest.fixture
def config(compose, tmp_path):
    def run(variables, *flags):
        (tmp_path / "env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
        return subprocess.run(
            [*compose, "--env-file", tmp_path / "env", "--file", "compose.yaml", *flags, "config", "--format=json"],
            cwd=ROOT,
            env={name: os.environ[name] for name in ("PATH", "HOME", "DOCKER_CONFIG") if name in os.environ},
            capture_output=True,
            text=True,
        )

    return run


def parsed(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def project(config, secrets):
    return parsed(config(secrets, "--profile", "gpu"))


def published(project):
    return {
        name: [(port["host_ip"], port["target"]) for port in service["ports"]]
        for name, service in project["services"].items()
        if "ports" in service
    }


def test_secrets_are_private_long_and_never_the_same(tmp_path):
    values = []
    for path in (tmp_path / "one", tmp_path / "two"):
        result = make_env(path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert list(read_env(path)) == SECRETS
        assert not any(value in result.stdout + result.stderr for value in read_env(path).values())
        values += read_env(path).values()
    assert len(set(values)) == 2 * len(SECRETS)
    assert all(re.fullmatch("[0-9a-f]{64}", value) for value in values)


def test_an_existing_env_file_is_left_alone(tmp_path):
    (tmp_path / "env").write_text("MINE=1\n")
    assert make_env(tmp_path / "env").returncode == 1
    assert (tmp_path / "env").read_text() == "MINE=1\n"


@pytest.mark.parametrize("name", SECRETS)
def test_compose_refuses_a_missing_or_empty_secret(config, secrets, name):
    del secrets[name]
    for result in (config(secrets), config(secrets | {name: ""})):
        assert result.returncode != 0
        assert name in result.stderr and "docker/make-env.sh" in result.stderr


def test_gpu_workers_come_only_with_their_profile(config, secrets, project):
    assert set(parsed(config(secrets))["services"]) == {"api", "postgres", "valkey", "rtx-worker"}
    assert project["services"]["gpu-worker"]["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"


def test_only_the_api_is_published(project):
    assert published(project) == {"api": [("127.0.0.1", 8000)]}


def test_the_override_opens_the_broker_with_its_password_on_a_chosen_address(config, secrets):
    assert "BROKER_ADDRESS" in config(secrets, *REMOTE).stderr
    project = parsed(config(secrets | {"BROKER_ADDRESS": "127.0.0.2"}, *REMOTE))
    valkey = project["services"]["valkey"]
    assert published(project) == {"api": [("127.0.0.1", 8000)], "valkey": [("127.0.0.2", 6379)]}
    assert valkey["command"][-2:] == ["--requirepass", secrets["BROKER_PASSWORD"]]
    assert set(valkey["networks"]) == {"workers", "outside"}


@pytest.mark.parametrize("name", WORKERS)
def test_a_worker_has_no_way_to_the_database_and_no_secret_but_its_own(project, secrets, name):
    service = project["services"][name]
    assert not set(service["networks"]) & set(project["services"]["postgres"]["networks"])
    assert all(project["networks"][network]["internal"] for network in service["networks"])
    assert {key for key, value in secrets.items() if value in json.dumps(service)} == {
        "BROKER_PASSWORD",
        "WORKER_TOKEN",
    }


@pytest.mark.parametrize("name", WORKERS)
def test_a_worker_can_drain_for_a_whole_build_while_the_api_is_still_up(project, name):
    service = project["services"][name]
    hours, minutes = re.fullmatch(r"(\d+)h(\d+)m0s", service["stop_grace_period"]).groups()
    assert int(hours) * 3600 + int(minutes) * 60 > Settings().default_timeout_s
    assert service["init"] and "api" in service["depends_on"]


@pytest.mark.parametrize(("name", "command"), [("api", serve), *((name, worker) for name in WORKERS)])
def test_each_container_is_given_only_variables_and_flags_that_its_command_reads(project, name, command):
    assert set(project["services"][name]["environment"]) <= {parameter.envvar for parameter in command.params}
    word, *flags = json.loads(instruction(name, "CMD"))
    assert word == command.name
    assert {flag for flag in flags if flag.startswith("--")} <= {opt for each in command.params for opt in each.opts}


@pytest.mark.parametrize("image", ["api", *WORKERS, "jetson-worker"])
def test_each_image_takes_its_base_is_not_root_and_starts_without_a_shell(image):
    assert instruction(image, "FROM") == "${BASE_IMAGE}"
    assert int(instruction(image, "USER")) > 0
    assert json.loads(instruction(image, "ENTRYPOINT")) == ["engine-service"]


@pytest.mark.parametrize("image", [*WORKERS, "jetson-worker"])
def test_a_worker_is_healthy_only_while_it_reaches_the_server(image, tmp_path):
    def healthy():
        check = instruction(image, "HEALTHCHECK").partition(" CMD ")[2]
        variables = {"PATH": os.defpath, variable_name("data_dir"): str(tmp_path)}
        return subprocess.run(["sh", "-c", check], env=variables, capture_output=True).returncode == 0

    online = tmp_path / "work/scratch/online"
    online.parent.mkdir(parents=True)
    assert not healthy()
    online.touch()
    assert healthy()
    os.utime(online, (0, online.stat().st_mtime - 180))
    assert not healthy()
