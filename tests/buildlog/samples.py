"""Short logs written for these tests, one for each way that TensorRT words a build."""

from engine_service.buildlog.reader import read_report

STARS = "*" * 15
DASHES = "-" * 15
ARROWS = ">" * 15


def prefixed(prefix, text):
    """Puts `prefix` before each line. A line that starts with "|" continues a message, and gets none."""
    lines = [line.strip() for line in text.strip().splitlines()]
    return "".join(f"{line[1:]}\n" if line.startswith("|") else f"{prefix}{line}\n" for line in lines)


def verbose(text):
    return prefixed("[03/14/2025-09:00:01] [V] [TRT] ", text)


def info(text):
    return prefixed("[03/14/2025-09:00:02] [I] ", text)


def warning(text):
    return prefixed("[03/14/2025-09:00:02] [W] [TRT] ", text)


def error(text):
    return prefixed("[03/14/2025-09:00:03] [E] [TRT] ", text)


def trtexec(body, ending="PASSED", flags="--onnx=net.onnx --fp16"):
    banner = f"TensorRT.trtexec [TensorRT v100300] # trtexec {flags}\n"
    return f"&&&& RUNNING {banner}{body}" + (f"&&&& {ending} {banner}" if ending else "")


def runs_of(log):
    return read_report([log.encode()]).runs


def run_of(log):
    (run,) = runs_of(log)
    return run


HEADER = info("""
    === Model Options ===
    Format: ONNX
    === Build Options ===
    Memory Pools: workspace: 64 MiB, dlaSRAM: default
    Precision: FP32+FP16
    === Device Information ===
    Selected Device: NVIDIA L4
    Compute Capability: 8.9
    TensorRT version: 10.3.0
""")

# Tactic 0xa1... wins all three format combinations of "stem + act"; the engine uses the slowest Half one.
TUNING = verbose(f"""
    Input filename:   net.onnx
    Opset version:    17
    Adding network input: image with dtype: float32, dimensions: (-1, 3, 8, 8)
    Parsing node: stem [Conv]
    Registering layer: stem for ONNX node: stem
    Parsing node: act [Relu]
    Registering layer: act for ONNX node: act
    act [Relu] outputs: [maps -> (-1, 8, 8, 8)[HALF]],
    Marking maps_1 as output: maps
    Original: 2 layers
    ConvReluFusion: Fusing stem with act
    After vertical fusions: 1 layers
    Constructing optimization profile number 0 [1/1].
    {STARS} Autotuning format combination: Float(192,64,8,1) -> Float(512,64,8,1) {STARS}
    {DASHES} Timing Runner: stem + act (CaskConvolution[0x80000009])
    Tactic Name: conv_small Tactic: 0xa100000000000001 Time: 0.5
    {ARROWS} Chose Runner Type: CaskConvolution Tactic: 0xa100000000000001
    {STARS} Autotuning format combination: Half(128,64:2,8,1) -> Half(512,64,8,1) {STARS}
    {DASHES} Timing Runner: stem + act (CaskConvolution[0x80000009])
    Tactic Name: conv_small Tactic: 0xa100000000000001 Time: 0.1
    {ARROWS} Chose Runner Type: CaskConvolution Tactic: 0xa100000000000001
    {STARS} Autotuning format combination: Half(64,1:8,8,1) -> Half(512,64,8,1) {STARS}
    {DASHES} Timing Runner: stem + act (CaskConvolution[0x80000009])
    Tactic Name: conv_small Tactic: 0xa100000000000001 Time: 0.2
    Tactic Name: conv_large numSplitK: 1 numBuffers: 0 numKernels: 1 Tactic: 0xb200000000000002 Time: 0.25
    stem + act (CaskConvolution[0x80000009]) profiling completed in 1.5 seconds. Fastest Tactic: 0x1 Time: 0.2
    {DASHES} Timing Runner: stem + act (CudnnConvolution[0x80000000])
    Tactic: 0x0000000000000001 Time: 0.9
    {ARROWS} Chose Runner Type: CaskConvolution Tactic: 0xa100000000000001
    {STARS} Autotuning Reformat: Float(192,64,8,1) -> Half(64,1:8,8,1) {STARS}
    {DASHES} Timing Runner: Optimizer Reformat(image -> <out>) (Reformat[0x80000006])
    Tactic: 0x00000000000003e8 Time: 0.01
    Tactic: 0x0000000000000000 Time: 0.03
    Adding reformat layer: Reformatted Input Tensor 0 to stem + act (image) from Float(192,64,8,1) to Half(64,1:8,8,1)
    Formats and tactics selection completed in 1.75 seconds.
    Layer: stem + act Host Persistent: 512 bytes Device Persistent: 0 bytes Scratch Memory: 64 bytes
    Total Activation Memory: 4096 bytes
    Engine generation completed in 2 seconds.
""")
_COPY = "Reformatted Input Tensor 0 to stem + act (Half[-1,3:8,8,8])"
LISTING = verbose(f"""
    Engine Layer Information:
    |Layer(Reformat): Reformatting CopyNode for stem, Tactic: 0x00000000000003e8, image (Float[-1,3,8,8]) -> {_COPY}
    |Layer(CaskConvolution): stem + act, Tactic: 0xa100000000000001, {_COPY} -> maps (Half[-1,8,8,8])
""")
MEASURED = info("""
    Engine built in 2.5 sec.
    Throughput: 1250.5 qps
    Latency: min = 0.7 ms, max = 1.1 ms, mean = 0.85 ms, median = 0.8 ms, percentile(99%) = 1.05 ms
    Enqueue Time: min = 0.01 ms, max = 0.03 ms, mean = 0.02 ms, median = 0.02 ms
    GPU Compute Time: min = 0.2 ms, max = 0.4 ms, mean = 0.3 ms, median = 0.3 ms
    === Profile (100 iterations ) ===
    Time(ms)     Avg.(ms)   Median(ms)   Time(%)   Layer
    21.00       0.2100       0.2000      100.0   stem + act
    21.00       0.2100       0.2000      100.0   Total
""")
BUILD = trtexec(HEADER + TUNING + LISTING + MEASURED)

PARSE_FAILURE = error("""
    ModelImporter.cpp:10: While parsing node number 4 [OPERATOR -> "picked"]:
    ModelImporter.cpp:11: --- Begin node ---
    |input: "scores"
    |name: "picker"
    |op_type: "OPERATOR"
    |attribute {
    |  name: "axis"
    |}
    ModelImporter.cpp:12: --- End node ---
    ModelImporter.cpp:13: ERROR: checkers.cpp:20 In function checkFallbackPluginImporter:
    |[6] creator && "Plugin not found, are the plugin name, version, and namespace correct?"
""")

DETAILED_ROW = (
    "Name: {name}, LayerType: gemm, Inputs: [ {{ Name: a, Dimensions: [1,4], Format/Datatype: Half }}], "
    "Outputs: [ {{ Name: b, Dimensions: [1,2], Format/Datatype: Half }}], TacticName: {kernel}, StreamId: 0, "
    "Metadata: [ONNX Layer: fc]\x1f[ONNX Layer: bias]"
)
