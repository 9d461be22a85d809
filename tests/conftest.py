import pytest
from hypothesis import settings

from tests.servers import Server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Shared by many tests, which must not depend on what else it holds."""
    running = Server(tmp_path_factory.mktemp("server"))
    yield running.start()
    running.stop()


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture
def start_server(tmp_path):
    """For tests that need a server to themselves."""
    started = []

    def start(**settings):
        started.append(Server(tmp_path / f"server-{len(started)}", **settings))
        return started[-1].start()

    yield start
    for running in started:
        running.stop()
