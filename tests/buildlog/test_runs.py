"""Where runs begin and end, and how each tool wraps the library's messages."""

import pytest

from tests.buildlog.samples import (
    BUILD,
    LISTING,
    PARSE_FAILURE,
    TUNING,
    error,
    info,
    prefixed,
    run_of,
    runs_of,
    trtexec,
    verbose,
    warning,
)

PYTHON_BUILD = TUNING + LISTING
NO_IMPLEMENTATION = error("IBuilder::buildSerializedNetwork: Error Code 10: Internal Error (Could not find any impl.)")
TRACEBACK = 'Traceback (most recent call last):\n  File "run.py", line 1\nValueError: no\n'
LOAD = trtexec(info("Engine deserialized in 0.1 sec."), flags="--loadEngine=a.plan")
CALIBRATION = verbose("Starting Calibration.\nCalibrated batch 0 in 1 seconds.\nCalibration completed in 3 seconds.")
QUIET_BUILD = prefixed(
    "[TRT] [I] ",
    """
    Local timing cache in use. Profiling results in this builder pass will not be stored.
    Engine generation completed in 1 seconds.
    [MemUsageStats] Peak memory usage of TRT CPU/GPU memory allocators: CPU 1 MiB, GPU 2 MiB
    """,
)


@pytest.mark.parametrize(
    ("log", "outcomes"),
    [
        pytest.param(BUILD * 2, ["succeeded"] * 2, id="two invocations"),
        pytest.param(PYTHON_BUILD * 3, ["succeeded"] * 3, id="no banners"),
        pytest.param(QUIET_BUILD * 2, ["succeeded"] * 2, id="not verbose"),
        pytest.param(BUILD + LOAD, ["succeeded"], id="a load belongs to its build"),
        pytest.param(LOAD + BUILD, ["succeeded"] * 2, id="a load that comes first"),
        pytest.param(PYTHON_BUILD + CALIBRATION + TUNING.split("maps\n")[1], ["succeeded"], id="calibration engine"),
        pytest.param(PYTHON_BUILD + NO_IMPLEMENTATION, ["succeeded", "failed"], id="errors only"),
        pytest.param(PYTHON_BUILD + TRACEBACK, ["succeeded"], id="unrelated traceback"),
        pytest.param((PARSE_FAILURE + TRACEBACK) * 2, ["failed"] * 2, id="two parse failures"),
        pytest.param(PARSE_FAILURE * 2, ["failed"], id="two nodes of one failure"),
        pytest.param(trtexec(TUNING, "FAILED"), ["failed"], id="generated, then failed"),
        pytest.param(trtexec(TUNING[:2000], None) + "\n" + BUILD, ["incomplete", "succeeded"], id="cut, then whole"),
        pytest.param(error("Bad") + verbose("[MemUsageSnapshot] Builder end: CPU 1 MiB"), ["failed"], id="unwinding"),
        pytest.param(BUILD[1500:], ["succeeded"], id="cut at the start"),
        pytest.param(TUNING[:2000] + "\nSegmentation fault (core dumped)\n", ["failed"], id="crash"),
        pytest.param(error("Tactic Device request: 9MB Available: 1MB."), ["incomplete"], id="a skip is no failure"),
        pytest.param("[I] hello\nERROR: disk\n" + TRACEBACK + "Killed\n", [], id="another program"),
    ],
)
def test_runs_and_their_outcomes(log, outcomes):
    assert [run.outcome for run in runs_of(log)] == outcomes


@pytest.mark.parametrize(
    ("packed", "version"), [("8203", "8.2.3"), ("8510", "8.5.10"), ("101601", "10.16.1"), ("110100", "11.1.0")]
)
def test_the_banner_version_is_unpacked(packed, version):
    assert run_of(f"&&&& RUNNING TensorRT.trtexec [TensorRT v{packed}] [b3] # trtexec").tensorrt_version == version


FAILURE = "4: [network.cpp::validate::1] Error Code 4: Internal Error (Something is wrong.)"


@pytest.mark.parametrize(
    ("line", "tool"),
    [
        ("[01/02/2024-03:04:05] [TRT] [E] {}", None),
        ("[TensorRT] ERROR: {}", None),
        ("[E] {}", None),
        ("ERROR: {}", None),
        ("{}", None),
        ("ERROR: [TRT]: {}", "deepstream"),
        ("[TRT]    {}", "jetson-inference"),
        ("ERROR:torch_tensorrt [TensorRT Conversion Context]:{}", "torch-tensorrt"),
        ("ERROR: [Torch-TensorRT TorchScript Conversion Context] - {}", "torch-tensorrt"),
        ("E0102 03:04:05.678901 1 logging.cc:40] {}", "triton"),
        ('E0102 03:04:05.678901 1 logging.cc:40] "{}"', "triton"),
        ("2024-01-02 03:04:05.6 [W:onnxruntime:Default, p.h:8 log] [2024-01-02 03:04:05   ERROR] {}", "onnxruntime"),
    ],
)
def test_each_wrapper_of_an_error(line, tool):
    run = run_of(line.format(FAILURE))
    assert (run.outcome, run.tool, [one.text for one in run.errors]) == ("failed", tool, [FAILURE])


def test_deepstream_rebuilds_an_engine_that_does_not_load():
    own = (
        "0:00:01.5 7 0x1 INFO nvinfer x.cpp:1:log:<gie> NvDsInferContext[UID 1]: Info from A::b() <c.cpp:2> [UID = 1]: "
    )
    model = (
        "ERROR: [TRT]: 4: [runtime.cpp::deserializeCudaEngine::5] Error Code 4: Internal Error (Version tag)\n"
        f"{own}Trying to create engine from model files\n{own}serialize cuda engine to file: a.engine successfully\n"
        "INFO: [Implicit Engine Info]: layers num: 2\n0   INPUT  kFLOAT frame  3x4x4\n1   OUTPUT kHALF boxes  8x4\n"
    )
    runs = runs_of(model * 2)
    assert [(run.outcome, run.counts.layers) for run in runs] == [("succeeded", 0)] * 2
    assert [(tensor.name, tensor.type) for tensor in runs[0].outputs] == [("boxes", "fp16")]


def test_jetson_inference():
    text = "TensorRT version 8.2.1\ndevice GPU, building CUDA engine (slow)\ndevice GPU, completed building CUDA engine"
    run = run_of(prefixed("[TRT]    ", text))
    assert (run.outcome, run.tensorrt_version) == ("succeeded", "8.2.1")


def test_ultralytics():
    run = run_of(
        "Ultralytics 8.3.0 Python-3.10 CUDA:0 (Orin, 7620MiB)\n"
        "\x1b[34m\x1b[1mTensorRT:\x1b[0m starting export with TensorRT 10.3.0...\n"
        + warning("Something minor")
        + "\x1b[34m\x1b[1mTensorRT:\x1b[0m export success ✅ 61.0s, saved as 'a.engine'\n"
    )
    assert (run.outcome, run.tensorrt_version, run.device) == ("succeeded", "10.3.0", "Orin")


def test_polygraphy_outlives_an_error_of_its_own():
    run = run_of(
        "[V] Loaded Module: tensorrt | Version: 10.0.1 | Path: []\n[E] Unknown input in profile\n"
        "[I] Building engine with configuration:\n    Flags    | [FP16]\n[I] Finished engine building in 2.5 seconds\n"
    )
    assert (run.outcome, run.options, run.errors[0].survived) == ("succeeded", {"Flags": "[FP16]"}, True)


def test_a_parser_error_is_gathered_from_its_lines():
    (failure,) = run_of(PARSE_FAILURE).errors
    assert (failure.layer_name, failure.layer_type, failure.line) == ("picker", "OPERATOR", 1)
    assert failure.text.endswith('namespace correct?"')


def test_endless_errors_keep_the_first_and_the_last():
    errors = run_of(error("\n".join(f"Fault {number}" for number in range(1000)))).errors
    assert (len(errors), errors[0].text, errors[-1].text) == (200, "Fault 0", "Fault 999")
