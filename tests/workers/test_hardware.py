"""`pytest -m gpu`: what only real TensorRT on a real GPU can show. Set TEST_BUILDER_PYTHONS to try another Python's."""

import json
import os

import pytest

from engine_service.graph.example import write_example_with_samples
from tests import models
from tests.servers import Server, run_cli

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(3600)]
PYTHONS = os.environ.get("TEST_BUILDER_PYTHONS")


@pytest.fixture(scope="module")
def target():
    report = json.loads(run_cli("doctor", "--json", builder_pythons=PYTHONS).stdout)
    for found in report["targets"]:
        if found["builder"] == "tensorrt":
            return found
    return pytest.skip(f"there is no TensorRT with a GPU ({report['missing'][0].partition(': ')[2]})")


@pytest.fixture(scope="module")
def build(target, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("gpu"), builder_pythons=PYTHONS).start()

    def succeed(path, options=None, **fields):
        built = server.client.build(path, options, target=target["id"], **fields)
        assert built.state == "succeeded", built.error
        return built

    succeed.client = server.client
    yield succeed
    server.stop()


def test_the_self_test_passes(target):
    results = json.loads(run_cli("doctor", "--self-test", "--json", builder_pythons=PYTHONS).stdout)["self_test"]
    assert [row for row in results if row["result"] == "failed"] == []
    assert any(row["result"] == "passed" for row in results)


def test_layers_have_tactics_candidates_and_times(build, tmp_path):
    built = build(models.small(tmp_path, batch="n"), {"dims": {"n": "1:4:8"}, "shared_timing_cache": False})
    assert built.measurement.accuracy.status == "passed" and 0 < built.measurement.median_ms <= built.measurement.p99_ms
    assert any(layer.tactic_name and layer.profile_time_ms for layer in build.client.layers(built.id))
    assert any(candidate.time_ms for candidate in build.client.candidates(built.id))


def test_the_shared_timing_cache_spares_the_second_build_its_timing(build):
    first, second = (build(models.LIGHT / "light_squeezenet.onnx", cache=False).timing_cache for _ in range(2))
    assert first.contributed and second.started_from == "shared"
    assert second.tactics_timed < first.tactics_timed / 2


def test_pinned_tactics_are_followed(build, tmp_path):
    path = models.small(tmp_path)
    pinned = build(path, {"pin_tactics": build(path, {"shared_timing_cache": False}).id})
    assert "tactics-followed" in [finding.code for finding in pinned.findings]


def test_a_calibration_cache_can_stand_in_for_the_samples(build, target, tmp_path):
    if target["strongly_typed_only"]:
        pytest.skip("this TensorRT has no calibrator")
    model_path, samples_path = write_example_with_samples(tmp_path)
    samples = build.client.upload_file(samples_path).sha256
    calibrated = build(model_path, {"precision": "int8", "samples": samples, "min_cosine": 0.98})
    again = build(model_path, {"precision": "int8", "calibration_cache": calibrated.files["calibration-cache"].sha256})
    assert again.measurement.accuracy.outputs[0].cosine > 0.98


def test_dla_takes_layers_and_makes_a_loadable(build, target, tmp_path):
    if not target["dla_cores"]:
        pytest.skip("this GPU has no DLA")
    path = models.small(tmp_path)
    assert list(build.client.layers(build(path, {"dla_core": 0, "gpu_fallback": True}).id, device="DLA"))
    formats = "--inputIOFormats=fp16:chw16 --outputIOFormats=fp16:chw16"
    loadable = build(path, trtexec=f"--useDLACore=0 --fp16 --buildDLAStandalone --cut-outputs=r2 {formats}")
    assert "cuDLA" in build.client.manifest(loadable.id).loads_with
