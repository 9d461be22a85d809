"""Never build twice."""

import pytest

from engine_service.client import Client
from tests import models
from tests.servers import eventually, refusal


def test_the_same_request_comes_from_the_cache_with_its_own_record(server, client, tmp_path):
    first = client.build(models.small(tmp_path), {"workspace": "1G"}, labels={"run": "1"})
    again = {
        "model": first.model.id,
        "trtexec": "--memPoolSize=workspace:1024MiB --verbose",
        "name": "again",
        "priority": 9,
    }
    response = server.http.post("/builds", json=again)
    second = response.json()
    assert (response.status_code, second["state"], second["cached"], second["attempts"]) == (200, "succeeded", True, [])
    assert (second["name"], second["labels"], second["engine"]["sha256"]) == ("again", {}, first.engine.sha256)
    assert second["id"] != first.id

    client.delete(first.id)
    refusal(server.http.get(f"/builds/{first.id}"), 404, "not-found")
    assert client.download_engine(second["id"], tmp_path).stat().st_size == first.engine.size_bytes
    assert list(client.layers(second["id"])) and b"".join(client.log(second["id"]))


@pytest.mark.parametrize("change", [{"cache": False}, {"trtexec": "--noTF32"}, {"trtexec": "--workspace=700"}])
def test_what_shapes_the_engine_builds_anew(client, tmp_path, change):
    path = models.small(tmp_path)
    client.build(path)
    second = client.build(path, **change)
    assert (second.state, second.cached, len(second.attempts)) == ("succeeded", False, 1)


def test_a_failure_is_not_reused_and_a_retry_is_a_new_build(client):
    failed = client.build(models.LIGHT / "light_squeezenet.onnx", {"workspace_bytes": 2}, labels={"kept": "yes"})
    retried = client.wait(client.retry(failed.id).id)
    assert (retried.state, retried.cached, retried.labels) == ("failed", False, {"kept": "yes"})
    assert retried.id != failed.id and retried.attempts[0].started_at > failed.attempts[0].started_at


def test_requests_in_flight_share_work_until_the_last_one_cancels(server, client, tmp_path):
    model = client.upload_model(models.slow(tmp_path))
    first, second = client.submit(model), client.submit(model)
    impatient = client.submit(model, timeout_s=0.5)
    assert (first.shared, second.shared) == (False, True)
    server.wait_until_building(first.id)

    assert client.cancel(first.id).state == "cancelled"
    assert client.wait(impatient.id).error.code == "timeout"
    still_going = client.get(second.id)
    assert (still_going.state, [attempt.outcome for attempt in still_going.attempts]) == ("running", [None])

    client.cancel(second.id)
    assert eventually(lambda: client.get(second.id).attempts[0].outcome) == "cancelled"


def test_a_cancelled_sharer_gets_none_of_the_result(client, tmp_path):
    blocker = client.submit(client.upload_model(models.slow(tmp_path)))
    model = client.upload_model(models.small(tmp_path))
    leaver, stayer = client.submit(model), client.submit(model)
    client.cancel(leaver.id)
    client.cancel(blocker.id)
    assert client.wait(stayer.id).state == "succeeded"
    assert (client.get(leaver.id).state, client.get(leaver.id).engine) == ("cancelled", None)


def test_a_known_model_is_not_uploaded_again(server, tmp_path):
    transfers = []
    path = models.small(tmp_path)
    with Client(server.url, server.token, progress=lambda title, *_: transfers.append(title)) as client:
        first = client.upload_model(path)
        assert transfers == ["Uploading model.onnx"]
        assert client.upload_model(path).id == first.id
    assert len(transfers) == 1
    assert server.http.post("/models", content=path.read_bytes()).json()["id"] == first.id
