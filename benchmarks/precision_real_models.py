"""Builds real models in each precision through the service, and prints sizes, layer types and measured errors.

    python benchmarks/precision_real_models.py minilm.onnx resnet50.onnx

Samples are read from NAME-samples.npz beside each model; without them the inputs are synthetic and INT8 is left out.
Dynamic inputs need a range in PROFILES. Exits with 1 if a build fails or FP16 misses a goal.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import onnx
from tabulate import tabulate

PRECISIONS = ("tf32", "fp16", "bf16", "int8", "int8+fp16")
TOKENS = ("1x8", "4x128", "8x256")
PROFILES = {
    "input_ids": TOKENS,
    "attention_mask": TOKENS,
    "token_type_ids": TOKENS,
    "pixel_values": ("1x3x224x224", "4x3x224x224", "8x3x224x224"),
}
FP16_LARGEST_SIZE_SHARE = 0.6
FP16_LEAST_COSINE = 0.999


def service(data_dir: str, *arguments: object) -> str:
    command = [sys.executable, "-m", "engine_service", *map(str, arguments)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ENGINE_SERVICE_")}
    environment["ENGINE_SERVICE_DATA_DIR"] = data_dir
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False).stdout


def flags_for(model: Path, precision: str) -> list[str]:
    inputs = [value.name for value in onnx.load(model, load_external_data=False).graph.input if value.name in PROFILES]
    flags = [
        f"--{bound}Shapes=" + ",".join(f"{name}:{PROFILES[name][index]}" for name in inputs)
        for index, bound in enumerate(("min", "opt", "max"))
        if inputs
    ]
    if precision != "tf32":
        # The threshold is lifted so that a poor result is built and reported, not refused.
        flags += [*(f"--{name}" for name in precision.split("+")), "--min-cosine=-1"]
        flags += [f"--samples={samples_of(model)}"] if samples_of(model).exists() else []
    return flags


def samples_of(model: Path) -> Path:
    return model.with_name(f"{model.stem}-samples.npz")


def measure(model: Path, precision: str, data_dir: str) -> dict[str, Any]:
    engine = Path(data_dir) / "model.engine"
    flags = flags_for(model, precision)
    build = json.loads(service(data_dir, "build", model, *flags, f"--saveEngine={engine}", "--json"))
    if build.get("state") != "succeeded":
        sys.exit(f"{model.name} in {precision}: {build['error']['message']}")
    log = Path(data_dir) / "build.log"
    log.write_text(service(data_dir, "logs", build["id"]), encoding="utf-8")
    layers = json.loads(service(data_dir, "explain", log, "--json"))["runs"][-1]["layers"]
    layer_types = Counter(layer["precision"] for layer in layers if layer["precision"])
    outputs = (build["accuracy"] or {}).get("outputs", [])
    worst = min(outputs, key=lambda output: -2 if output["cosine"] is None else output["cosine"], default={})
    return {
        "model": model.stem,
        "precision": precision,
        "engine MB": build["engine"]["size_bytes"] / 1e6,
        "layers": ", ".join(f"{count} {name}" for name, count in layer_types.most_common()),
        "cosine": worst.get("cosine"),
        "relative error": worst.get("relative_error"),
        "largest error": worst.get("max_abs_error"),
        "build s": build["build_time_s"],
    }


def meets_fp16_goals(row: dict[str, Any]) -> bool:
    is_half = row["of FP32"] <= FP16_LARGEST_SIZE_SHARE and any(
        name in row["layers"].lower() for name in ("fp16", "half")
    )
    return is_half and (row["cosine"] or 0) >= FP16_LEAST_COSINE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    rows = []
    for model in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as data_dir:
            precisions = [name for name in PRECISIONS if "int8" not in name or samples_of(model).exists()]
            measured = [measure(model, precision, data_dir) for precision in precisions]
        rows += [row | {"of FP32": row["engine MB"] / measured[0]["engine MB"]} for row in measured]
    print(tabulate(rows, "keys", "github", floatfmt=("", "", ".1f", "", ".6f", ".4f", ".3g", ".0f", ".2f")))
    return int(not all(meets_fp16_goals(row) for row in rows if row["precision"] == "fp16"))


if __name__ == "__main__":
    sys.exit(main())
