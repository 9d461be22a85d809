"""Samples as people save them, synthetic inputs, and the error measures."""

import subprocess
import sys

import numpy as np
import pytest

from engine_service.graph.accuracy.feeds import synthetic_batch
from engine_service.graph.accuracy.measures import Deviation
from engine_service.graph.accuracy.samples import check_samples, load_samples
from engine_service.graph.contracts import TensorInfo
from engine_service.options.build_options import BuildOptions
from tests.graph.precision.preparing import refused, save_samples
from tests.models import from_text

X = TensorInfo(name="x", type="FLOAT", shape=["batch", 3])
IDS = TensorInfo(name="ids", type="INT64", shape=["batch", 3])
LIMIT = TensorInfo(name="limit", type="FLOAT", shape=[1])
RANGE = {"min": "2x3", "opt": "4x3", "max": "8x3"}
OPTIONS = BuildOptions(shapes={"x": RANGE, "ids": RANGE})
ROWS = np.arange(30.0).reshape(10, 3)


@pytest.mark.parametrize(
    ("arrays", "first_values"),
    [
        (ROWS, [[0, 3, 6, 9], [12, 15, 18, 21], [18, 21, 24, 27]]),
        ({"arr_0": ROWS[:3]}, [[0, 3, 6]]),
        ({"x": np.asfortranarray(ROWS[:4], ">f4"), "labels": np.arange(4)}, [[0, 3, 6, 9]]),
        ({"x": ROWS[:4].reshape(2, 2, 3)}, [[0, 3], [6, 9]]),
    ],
)
def test_samples_become_batches_that_fit_the_profile(tmp_path, arrays, first_values):
    batches = load_samples(save_samples(tmp_path, arrays), [X], OPTIONS).batches
    assert [batch["x"][:, 0].tolist() for batch in batches] == first_values
    assert batches[0]["x"].dtype == np.float32


def test_inputs_stay_aligned_and_a_setting_goes_into_every_batch(tmp_path):
    path = save_samples(tmp_path, {"x": ROWS, "ids": ROWS.astype(np.int32), "limit": [0.5]})
    samples = load_samples(path, [X, IDS, LIMIT], OPTIONS)
    assert (samples.count, len(samples.batches)) == (10, 3)
    for batch in samples.batches:
        assert batch["ids"].dtype == np.int64 and (batch["ids"] == batch["x"]).all() and batch["limit"] == [0.5]


@pytest.mark.parametrize(
    ("arrays", "inputs", "mentioned"),
    [
        ({"input": ROWS}, [X], "no array for x; they hold input"),
        (ROWS, [X, IDS], "one unnamed array"),
        (ROWS.T, [X], "shape 3x10, but in this build the input takes 2..8 x 3"),
        (ROWS[:1], [X], "shape 1x3"),
        (ROWS[:0], [X], "shape 0x3"),
        (ROWS.astype(np.uint8), [X], "uint8"),
        (ROWS, [IDS], "float64"),
        (np.array([[1], [1, 2]], object), [X], "pickled"),
        ({"x": ROWS, "ids": np.ones((4, 3), int)}, [X, IDS], "x has 10, ids has 4"),
        ({"x": ROWS[:8], "ids": np.ones((4, 3), int)}, [X, IDS], "x has 8, ids has 4"),
        ({"x": ROWS[:3], "ids": np.ones((4, 3), int)}, [X, IDS], "x has 3, ids has 4"),
    ],
)
def test_samples_that_do_not_suit_the_model_are_refused(tmp_path, arrays, inputs, mentioned):
    path = save_samples(tmp_path, arrays)
    assert mentioned in refused("samples-mismatch", check_samples, path, inputs, OPTIONS).message


@pytest.mark.parametrize("arrays", [ROWS, {"x": ROWS}])
@pytest.mark.parametrize("kept_bytes", [0, 20, 200])
def test_a_truncated_file_is_refused(tmp_path, arrays, kept_bytes):
    path = save_samples(tmp_path, arrays)
    path.write_bytes(path.read_bytes()[:kept_bytes])
    assert ".npz" in refused("samples-unreadable", check_samples, path, [X], OPTIONS).message


@pytest.mark.parametrize("value", [np.nan, 1e300])
def test_values_that_do_not_fit_are_refused(tmp_path, value):
    path = save_samples(tmp_path, np.full((4, 3), value))
    assert "x" in refused("samples-mismatch", load_samples, path, [X], OPTIONS).message


def test_checking_samples_does_not_load_onnx_runtime():
    code = "import sys, engine_service.graph.accuracy.samples; sys.exit('onnxruntime' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_synthetic_inputs_are_seeded_and_plausible():
    model = from_text("""g (int64[b,n] ids, int64[b,n] attention_mask, int64[2] size) => (float[] y)
        <float[5,1] table = {1, 2, 3, 4, 5}> { e = Gather (table, ids)  y = Reshape (e, size) }""")
    options = BuildOptions(shapes={"ids": "4x16", "attention_mask": "4x16", "size": "8x8"})
    batch = synthetic_batch(model, options, seed=0)
    assert set(batch["ids"].flat) == {0, 1, 2, 3, 4} and batch["size"].tolist() == [8, 8]
    assert batch["attention_mask"][:, :8].all() and not batch["attention_mask"].all()
    assert (batch["ids"] == synthetic_batch(model, options, seed=0)["ids"]).all()


def error_of(expected, actual):
    deviation = Deviation("y")
    deviation.add(np.array(expected), np.array(actual), batch_size=len(expected))
    return deviation.result()


def test_one_bad_sample_in_a_batch_sets_the_cosine():
    assert error_of([[100.0] * 8, [1.0] * 8], [[100.0] * 8, [1.0, -1.0] * 4]).cosine == 0


def test_labels_are_scored_by_the_share_that_agree():
    assert error_of([900, 901, 902, 903], [900, 901, 902, 904]).cosine == 0.75
    assert error_of([False, False], [False, False]).cosine == 1


def test_only_new_infinities_count_against_an_output():
    assert error_of([1.0, -np.inf], [1.0, -np.inf]).cosine == 1
    assert error_of([1.0, 2.0], [1.0, np.inf]).cosine is None
