"""What the release stored opens whole."""

import pytest

from tests.released.make_installation import summarise
from tests.servers import refusal

# These describe the moment of asking, not what is stored.
PASSING_FIELDS = {"waiting", "progress"}


def as_far_as(actual, expected):
    """`actual` without the fields that later releases added, to compare with `expected`."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        kept = {name: as_far_as(value, expected[name]) for name, value in actual.items() if name in expected}
        return kept | {name: expected[name] for name in PASSING_FIELDS & expected.keys()}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(as_far_as, actual, expected))
    return actual


def assert_whole(server, installation):
    for path, expected in installation.answers.items():
        assert as_far_as(summarise(server.http.get(path)), expected) == expected, path


@pytest.mark.parametrize("kind", ["sqlite", "sqlite+folder", "postgresql", "postgresql+folder"])
def test_it_answers_as_it_did_and_goes_on_working(start_server, unpack_installation, kind):
    installation = unpack_installation(kind)
    server = start_server(token=installation.tokens["admin"], workers="0", **installation.settings)
    assert_whole(server, installation)
    revoked = {"Authorization": f"Bearer {installation.tokens['revoked']}"}
    refusal(server.http.get("/builds", headers=revoked), 401, "unauthenticated")

    client, builds = server.client, {build.name: build for build in server.client.builds()}
    assert {build.state for build in builds.values()} == {"succeeded", "failed", "cancelled", "queued", "incomplete"}
    for name in ("pinned", "split", "converted"):
        build = builds[name]
        pages = [f"/builds/{build.id}{tab}" for tab in ("", "/layers", "/graph", "/log")] + [
            f"/models/{build.model.id}"
        ]
        assert {server.http.get(server.url + page).status_code for page in pages} == {200}
    for name in ("pinned", "split"):
        again = client.submit(builds[name].model.id)
        assert (again.cached, again.engine.sha256) == (True, builds[name].engine.sha256)
    assert client.gc(grace_s=0).blobs == 0
    refusal(server.http.delete(f"/builds/{builds['pinned'].id}"), 409, "wrong-state")

    with server.remote_worker(installation.tokens["worker"]):
        assert client.wait(builds["queued"].id, 60).state == "succeeded"
