import re
import shlex

import pytest

from tests.graph.preflight.asking import check, codes, said

TEXT = "(int64[batch,seq] ids, float[batch,seq] mask, float[3] bias) => (float[] y) { y = Relu(mask) }"
IMAGES = "(float[batch,3,8,8] pixels) => (float[] y) { a = Relu(pixels) y = Neg(a) }"
TRIM = "(float[batch] x, int64[1] n) => (float[] y) <int64[1] z = {0}> { y = Slice(x, z, n, z) }"


def pasted_shapes(result):
    shapes = {}
    for flag in shlex.split(" ".join(re.findall(r"\S*--\w+Shapes=\S+", result.findings[0].hint))):
        for item in flag.partition("=")[2].split(","):
            name, _, sizes = item.rpartition(":")
            shapes.setdefault(name, {})[flag[2:5]] = sizes
    return shapes


@pytest.mark.parametrize("body", [TEXT, IMAGES, TRIM])
def test_the_flags_that_it_prints_clear_the_refusal(tmp_path, body):
    refused = check(tmp_path, body)
    assert "missing-range" in codes(refused)
    assert refused.options.profiles == []
    assert check(tmp_path, body, shapes=pasted_shapes(refused)).findings == []


def test_the_flags_keep_the_sizes_already_given(tmp_path):
    result = check(tmp_path, TEXT, shapes={"ids": "2x7"})
    assert pasted_shapes(result)["mask"] == {"min": "2x7", "opt": "2x7", "max": "2x7"}


def test_the_only_candidate_is_suggested_however_unlike(tmp_path):
    result = check(tmp_path, IMAGES, shapes={"data": "5x3x8x8"})
    assert codes(result) == ["unknown-input", "missing-range"]
    assert "Did you mean pixels?" in said(result) and "--optShapes=pixels:5x3x8x8" in said(result)


@pytest.mark.parametrize(("shape", "words"), [("1x4x8x8", "fixed at 3"), ("3x8x8", "4 dimensions"), ("-1x3x8x8", "-1")])
def test_a_range_must_fit_the_input(tmp_path, shape, words):
    result = check(tmp_path, IMAGES, shapes={"pixels": shape})
    assert codes(result) == ["range-conflict"] and words in said(result)


def test_a_shape_tensor_takes_one_range_for_each_value(tmp_path):
    assert codes(check(tmp_path, TRIM, shapes={"x": "4", "n": "1x2"})) == ["range-conflict"]


def test_an_unknown_rank_is_never_guessed(tmp_path):
    body = "(float[] x) => (float[] y) { y = Relu(x) }"
    assert codes(check(tmp_path, body), "warning") == ["unknown-rank"]
    assert codes(check(tmp_path, body, shapes={"x": "1x3"})) == ["range-conflict"]
    assert check(tmp_path, body, fixed_shapes={"x": "1x3"}).findings == []


def test_equivalent_spellings_give_equal_options(tmp_path):
    shape_range = {"min": "1x16", "opt": "4x16", "max": "8x16"}
    by_axis = check(tmp_path, TEXT, dims={"batch": "1:4:8", "seq": 16})
    by_input = check(tmp_path, TEXT, shapes={"mask": shape_range, "ids": shape_range, "bias": "3"})
    assert by_axis.findings == []
    assert by_axis.options.model_dump_json() == by_input.options.model_dump_json()


def test_axes_fill_every_profile_but_overrule_none(tmp_path):
    result = check(tmp_path, TRIM, dims={"batch": 4}, profiles=[{"n": "1"}, {"n": "2", "x": "6"}])
    assert [(profile["x"].max, profile["n"].max) for profile in result.options.profiles] == [([4], [1]), ([6], [2])]


def test_an_unknown_axis_gets_a_suggestion(tmp_path):
    result = check(tmp_path, TEXT, dims={"batch": 1, "length": 8})
    assert codes(result) == ["unknown-axis", "missing-range"] and "Did you mean seq?" in said(result)


def test_ranges_of_inputs_that_a_cut_removes_are_dropped(tmp_path):
    result = check(tmp_path, IMAGES, cut_inputs=["a"], shapes={"pixels": "1x3x8x8", "a": "2x3x8x8"})
    assert result.findings == [] and list(result.options.profiles[0]) == ["a"]
