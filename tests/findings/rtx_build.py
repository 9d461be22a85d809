"""Builds one model with TensorRT-RTX and logs as a worker's builder does. Run as a child: a model can crash it.

usage: rtx_build.py MODEL [--minShapes=... --optShapes=... --maxShapes=...] [--workspace=BYTES]
"""

import sys
import time

import tensorrt_rtx as trt


def write(source, level, text):
    print(time.strftime("[%m/%d/%Y-%H:%M:%S]"), f"[{source}] [{level}] {text}", flush=True)


class Logger(trt.ILogger):
    def log(self, severity, text):
        write("TRT", "FEWIV"[int(severity)], text)


def shapes(text):
    pairs = (item.replace("\\", "").replace("'", "").rpartition(":") for item in text.split(","))
    return {name: [int(size) for size in dims.split("x")] for name, _, dims in pairs}


def build(model, flags):
    write("engine-service", "I", f"TensorRT version: {trt.__version__}")
    logger = Logger()
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(model):
        for index in range(parser.num_errors):
            write("engine-service", "E", parser.get_error(index))
        return False
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if "--workspace" in flags:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, int(flags["--workspace"]))
    if "--minShapes" in flags:
        low, usual, high = (shapes(flags[f"--{bound}Shapes"]) for bound in ("min", "opt", "max"))
        for _ in range(int(flags.get("--profiles", 1))):
            profile = builder.create_optimization_profile()
            for name in low:
                profile.set_shape(name, low[name], usual[name], high[name])
            config.add_optimization_profile(profile)
    return builder.build_serialized_network(network, config) is not None


if __name__ == "__main__":
    sys.exit(not build(sys.argv[1], dict(flag.partition("=")[::2] for flag in sys.argv[2:])))
