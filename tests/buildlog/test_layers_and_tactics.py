import json

import pytest

from engine_service.buildlog.report import Alternative, Tensor
from tests.buildlog.samples import (
    ARROWS,
    BUILD,
    DASHES,
    DETAILED_ROW,
    LISTING,
    STARS,
    TUNING,
    info,
    prefixed,
    run_of,
    trtexec,
    verbose,
    warning,
)


def test_a_run_states_its_setting_and_network():
    run = run_of(BUILD)
    assert (run.outcome, run.tensorrt_version, run.device, run.build_time_s) == (
        "succeeded",
        "10.3.0",
        "NVIDIA L4",
        2.5,
    )
    assert run.command_line == "trtexec --onnx=net.onnx --fp16"
    assert (run.options["Precision"], run.memory.workspace_limit_bytes) == ("FP32+FP16", 64 << 20)
    assert run.model == {"file": "net.onnx", "opset": "17"}
    assert (run.inputs, run.outputs) == (
        [Tensor("image", [-1, 3, 8, 8], "fp32")],
        [Tensor("maps", [-1, 8, 8, 8], "fp16")],
    )
    assert [(step.name, step.layers) for step in run.passes] == [("original", 2), ("vertical fusions", 1)]
    assert [(one.kind, one.first, one.second) for one in run.fusions] == [("ConvReluFusion", "stem", "act")]
    assert (run.first_line, run.last_line) == (1, BUILD.count("\n"))


def test_a_layer_gets_the_timing_of_the_formats_it_really_uses():
    run = run_of(BUILD)
    layer = run.layers[1]
    assert (layer.tactic_name, layer.precision, layer.time_ms, layer.margin_percent) == ("conv_small", "fp16", 0.2, 25)
    assert layer.runner_up == Alternative("0xb200000000000002", "conv_large", "CaskConvolution", 0.25)
    assert (layer.onnx_nodes, layer.scratch_bytes, layer.timing_ambiguous) == (["stem", "act"], 64, False)
    own = [one for one in run.candidates if one.layer_index == 1]
    assert [one.time_ms for one in own if one.won] == [0.5, 0.1, 0.2]
    assert [one.time_ms for one in own if one.final] == [0.2]


def test_a_reformat_is_found_by_its_formats():
    assert run_of(BUILD).layers[0].time_ms == 0.01


def test_a_timing_that_the_log_leaves_open_is_marked():
    row = "Layer(Conv): stem + act, Tactic: 0xa100000000000001, a[Half(1,3,8,8)] -> b[Half(1,8,8,8)]"
    (layer,) = run_of(TUNING + verbose(row)).layers
    assert (layer.time_ms, layer.timing_ambiguous) == (0.1, True)


def test_measurements():
    run = run_of(BUILD)
    assert (run.performance.throughput_qps, run.performance.latency.percentiles_ms) == (1250.5, {"99": 1.05})
    assert [layer.profile_time_ms for layer in run.layers] == [None, 0.21]
    assert [(entry.layer_name, entry.time_s) for entry in run.tuning] == [("stem + act", 1.5)]
    assert {phase.name: phase.time_s for phase in run.phases} == {"tactic-selection": 1.75, "engine-generation": 2}


def test_older_measurements_have_a_line_for_each_figure_and_the_name_first():
    body = info("""
        GPU Compute
        median: 3.5 ms
        percentile: 4 ms at 99%
        throughput: 0 qps
        === Profile (9 iterations ) ===
        Layer   Time (ms)   Avg. Time (ms)   Time %
        conv 1 + 2       9.00           1.0000      100.0
    """)
    run = run_of(trtexec(body))
    assert (run.performance.gpu_compute.median_ms, run.performance.throughput_qps) == (3.5, None)
    assert [(row.layer_name, row.average_ms, row.median_ms) for row in run.layer_profile] == [("conv 1 + 2", 1, None)]


def test_version_3_has_no_listing_so_layers_are_inferred():
    text = f"""
        Original: 2 layers
        {DASHES} Timing fc(6)
        Tactic 0 time 2.5
        Tactic 2 scratch requested: 4096, available: 1024
        {DASHES} Timing fc(15)
        Tactic -2 time 2
        {DASHES} Chose 15 (-2)
        {DASHES} Timing prob(11)
        Tactic 0 is the only option, timing skipped
        Total Activation Memory: 100
    """
    run = run_of(prefixed("[TensorRT] INFO: ", text))
    assert (run.outcome, run.counts.tactic_timings, run.counts.skipped_tactics) == ("succeeded", 2, 1)
    assert [(layer.name, layer.tactic_id, layer.time_ms, layer.inferred) for layer in run.layers] == [
        ("fc", "0xfffffffffffffffe", 2, True),
        ("prob", "0x0000000000000000", None, True),
    ]


@pytest.mark.parametrize(
    "lines",
    [
        "c (scudnn) Set Tactic Name: winograd\nTactic: -5 time 0.5",
        "c Set Tactic Name: winograd Tactic: -5\nTactic: -5 Time: 0.5",
        "Set Tactic Name: winograd Tactic: 0xfffffffffffffffb numSplitK: 1\nTactic: 0xfffffffffffffffb Time: 0.5",
    ],
)
def test_a_kernel_named_on_a_line_of_its_own(lines):
    (candidate,) = run_of(verbose(f"{DASHES} Timing Runner: c (CaskConvolution)\n{lines}")).candidates
    assert (candidate.tactic_id, candidate.tactic_name, candidate.time_ms) == ("0xfffffffffffffffb", "winograd", 0.5)


@pytest.mark.parametrize(
    ("lines", "reason", "requested_bytes"),
    [
        ("Tactic: 4 skipped. Scratch requested: 900, available: 10", "workspace", 900),
        ("Fast skip Tactic:4 which exceed time limit during pre-run", "too-slow", None),
        ("Cask has no valid tactics for this config, skipping", "no-valid-tactics", None),
        ("Skipping Cask: No valid tactics for c", "no-valid-tactics", None),
        ("Skipping tactic 0x4 due to exception bad stride", "exception", None),
        ("Tactic Device request: 2MB Available: 1MB.\nSkipping tactic 3 due to oom error", "device-memory", 2 << 20),
        ("x Exceeded mem budget of 8. Need 80\nSkipping tactic 0 due to insufficient memory", "workspace", 80),
    ],
)
def test_a_skip_is_a_candidate_but_no_timing(lines, reason, requested_bytes):
    run = run_of(verbose(f"{DASHES} Timing Runner: c (Cask)\n{lines}"))
    assert [(one.skip_reason, one.requested_bytes) for one in run.candidates] == [(reason, requested_bytes)]
    assert run.counts.tactic_timings == 0


def test_a_compiler_kernel_is_joined_to_its_cost_table():
    text = f"""
        {DASHES} Timing Runner: {{ForeignNode[fc]}} (Myelin[0x80000023])
        (foreignNode) Autotuning op fc: [ONNX Layer: fc]
        (foreignNode) tactic_id, cost(in ms), cost/fastest_cost, prediction_correlation, kernel_name, tactic_hash, x
        (foreignNode)    7, 0.010, 1.0, 0.9, gemm_a, 0xabc,
        (foreignNode)    2, 0.015, 1.5, 0.9, gemm_b, 0xdef, , 0
        Layers:
        |{DETAILED_ROW.format(name="fc_myl1_0", kernel="gemm_a")}
    """
    run = run_of(verbose(text))
    (layer,) = run.layers
    assert (run.counts.compiler_tactic_timings, run.counts.tactic_timings) == (2, 0)
    assert (layer.time_ms, layer.runner_up.tactic_name, layer.onnx_nodes) == (0.01, "gemm_b", ["fc", "bias"])


def test_a_placeholder_is_not_a_kernel():
    (layer,) = run_of(verbose("Layers:\n|" + DETAILED_ROW.format(name="fc", kernel="__myelin_CASK_STUB"))).layers
    assert (layer.chosen_at_load, layer.tactic_name, layer.time_ms) == (True, None, None)


def test_two_listings_of_one_engine_count_once():
    rows = [DETAILED_ROW.format(name=name, kernel="k") for name in ("Reformatting CopyNode for stem", "stem + act")]
    run = run_of(trtexec(TUNING + LISTING + info("Layers:") + "\n".join(rows) + "\nBindings:\nimage\n"))
    assert [layer.tactic_id for layer in run.layers] == ["0x00000000000003e8", "0xa100000000000001"]


def test_a_listing_of_bare_names():
    run = run_of(trtexec(info("Layers:\n|stem + act\n|head\n|\n|Bindings:\n|image")))
    assert [layer.name for layer in run.layers] == ["stem + act", "head"]


def test_of_rival_engines_the_kept_one_is_reported():
    def rival(strategy, verdict):
        return f"""Building graph using backend strategy {strategy}
            Applying generic optimizations to the graph for inference.
            Total Activation Memory: {strategy}00 bytes
            Engine generation completed in 1 seconds.
            {verdict}
        """

    text = rival(4, "Use backend strategy 4 with") + rival(3, "Chose this engine with backend strategy 3 since")
    run = run_of(verbose(text + rival(2, "Skip backend strategy 2since")))
    assert (run.memory.activation_bytes, run.build_time_s) == (300, 3)


def test_a_timing_cache_hit_is_no_timing():
    text = f"""
        {STARS} Autotuning format combination: Float(1) -> Float(1) {STARS}
        {DASHES} Timing Runner: other (Scale)
        {ARROWS} Chose Runner Type: Scale Tactic: 0
        p [Float(4,1) -> Float(2,1)] got cached result: CaskPooling, tactic 0x07, 0.25 ms
        Layer(Pooling): p, Tactic: 0x07, a (Float[1,4]) -> b (Float[1,2])
        Layer(Scale): untimed, Tactic: 0, b (Float[1,2]) -> c (Float[1,2])
    """
    run = run_of(verbose(text))
    assert ([layer.time_ms for layer in run.layers], run.counts.tactic_timings) == ([0.25, None], 0)


def test_placement_keeps_the_real_reason():
    run = run_of(
        warning("""
            up: DLA cores do not support more than 1 groups.
            Layer 'up' (DECONVOLUTION): Unsupported on DLA. Switching this layer's device type to GPU.
            Layer 'k' (CONSTANT): Unsupported on DLA. Switching this layer's device type to GPU.
        """)
        + verbose("[DlaLayer] {ForeignNode[a...b]}\n[GpuLayer] DECONVOLUTION: up")
    )
    assert [(one.layer_name, one.device, one.reason) for one in run.placements] == [
        ("{ForeignNode[a...b]}", "DLA", None),
        ("up", "GPU", "DLA cores do not support more than 1 groups"),
        ("k", "GPU", "Unsupported on DLA"),
    ]
    assert [(layer.device, layer.inferred) for layer in run.layers] == [("DLA", True), ("GPU", True)]


def test_warnings_that_differ_in_names_are_grouped():
    run = run_of(warning("Tensor 'a' is unused\nSomething else\nTensor 'b' is unused"))
    assert [(group.text, group.count) for group in run.warnings] == [("Tensor 'a' is unused", 2), ("Something else", 1)]


INSPECTED = {
    "Layers": [
        {
            "Name": name,
            "LayerType": "CaskConvolution",
            "Inputs": [{"Name": "x", "Dimensions": [1, 3], "Format/Datatype": "Row major linear FP16 format"}],
            "TacticValue": "0x1f",
        }
        for name in ("first", "second \ud800\0")
    ],
    "Bindings": ["x"],
}


def test_inspector_json():
    run = run_of(json.dumps(INSPECTED, sort_keys=True))
    assert [(layer.name, layer.precision) for layer in run.layers] == [("first", "fp16"), ("second ?", "fp16")]
    assert (run.kind, run.layers[0].tactic_id, run.inputs[0].name) == ("layer-info", "0x000000000000001f", "x")


def test_inspector_json_that_is_cut_off_gives_its_whole_rows():
    run = run_of(json.dumps(INSPECTED)[:-60])
    assert (run.outcome, [layer.name for layer in run.layers]) == ("incomplete", ["first"])


def test_inspector_json_may_be_pasted_but_does_not_displace_a_log_that_prints_it():
    assert run_of(f"My layers:\n```json\n{json.dumps(INSPECTED)}\n```").counts.layers == 2
    assert run_of(trtexec(json.dumps(INSPECTED) + "\n")).kind == "build"


def test_profile_json():
    run = run_of('[{"count": 5}, {"name": "fc", "timeMs": NaN, "averageMs": 0.5, "percentage": 100}]')
    assert (run.kind, run.layers[0].profile_time_ms, run.layer_profile[0].total_ms) == ("profile", 0.5, None)


def test_a_profile_may_quote_its_numbers_and_lose_a_name():
    run = run_of('[{"count": "5"}, {"name": "fc", "averageMs": "0.5"}, {"averageMs": 0.25}]')
    assert [(layer.name, layer.profile_time_ms) for layer in run.layers] == [("fc", 0.5), ("", 0.25)]
