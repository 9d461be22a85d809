"""Whatever comes in, the result is a refusal or a report that can be stored and shown."""

import json
import pickle
import re
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from engine_service.buildlog.report import Report
from engine_service.errors import ServiceError
from engine_service.findings.explain import explain
from engine_service.findings.render import render_report
from tests.buildlog.samples import BUILD, DETAILED_ROW, PARSE_FAILURE, error, verbose
from tests.findings.test_rules import CASES

LINES = (BUILD + PARSE_FAILURE + "".join(body for body, _ in CASES.values())).splitlines()
ODD_NUMBERS = ["0", "-1", "inf", "nan", "1e999", "1e-999", "9" * 5000, "", "²", "\0"]
REPORT = TypeAdapter(Report)


def refusal_or_sound_report(data):
    try:
        report = explain([data])
    except ServiceError as refusal:
        return refusal.problem.code in ("not-a-tensorrt-log", "log-damaged")
    encoded = json.dumps(asdict(report), allow_nan=False, ensure_ascii=False).encode()
    round_trips = REPORT.validate_json(encoded) == pickle.loads(pickle.dumps(report)) == report
    return round_trips and b"\\u0000" not in encoded and "\x1b" not in render_report(report)


@st.composite
def damaged_lines(draw):
    line = draw(st.sampled_from(LINES))
    damage = draw(st.integers(0, 5))
    if damage == 0:
        return line[: draw(st.integers(0, len(line)))]
    if damage == 1:
        return line[:30] + re.sub(r"\d[\d.]*", draw(st.sampled_from(ODD_NUMBERS)), line[30:])
    return line


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(damaged_lines(), max_size=40), st.sampled_from(["\n", " ", "\r"]))
def test_shuffled_and_damaged_lines(lines, separator):
    assert refusal_or_sound_report(separator.join(lines).encode())


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.sampled_from([b"", b"\x1f\x8b\x08", b"\xff\xfe", b'{"Layers": [', b"[E] [TRT] "]), st.binary())
def test_arbitrary_bytes(start, rest):
    assert refusal_or_sound_report(start + rest)


@pytest.mark.parametrize(
    "text",
    [
        '{"Layers": [' + "[" * 100_000,
        '{"Layers": [{"Name": 1, "LayerType": {}, "Inputs": [{"Dimensions": [1e999, "a"]}], "TacticValue": true}]}',
        '{"log":"[E] [TRT] \\ud800\\u0000\\n"}',
    ],
    ids=["deep", "wrong types", "escapes"],
)
def test_awkward_json(text):
    assert refusal_or_sound_report(text.encode())


def test_a_layer_whose_only_timings_are_in_another_type_has_none():
    """Found by fuzzing."""
    (run,) = explain([BUILD.replace("(Half[", "(Int8[").encode()]).runs
    assert run.layers[1].time_ms is None


@pytest.mark.parametrize(
    "data",
    [
        b"Input filename: a.mp4\nSelected Device: hw:0\n",
        b"",
        b"Dear diary\n",
        b'{"name": "package"}',
        b"\x89PNG\r\n\x1a\n\0\0",
    ],
)
def test_other_files_are_refused(data):
    with pytest.raises(ServiceError, match="no TensorRT output"):
        explain([data])


def test_the_terminal_report_shows_cause_position_and_layers():
    stub = verbose("Layers:\n|" + DETAILED_ROW.format(name="fc", kernel="__myelin_CASK_STUB"))
    text = render_report(explain([BUILD.encode()]))
    assert "Build succeeded in 2.50 s" in text
    assert re.search(r"stem \+ act +CaskConvolution +fp16 +0.2 +25.0% .*conv_small", text)
    assert "chosen at load time" in render_report(explain([stub.encode()]))
    failed = render_report(explain([error("Error Code 1: Odd (bell\x07 \x1b]0;title)").encode()]))
    assert "line 1: Error Code 1: Odd (bell   ]0;title)" in failed


def test_many_runs_are_summarised():
    text = render_report(explain([(BUILD * 9).encode()]))
    assert text.startswith("9 runs")
    assert re.findall(r"Run (\d) of 9", text) == ["1", "9"]
