"""Fetches the two real models that the benchmarks build, from the Hugging Face Hub."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

BLOCKS_BY_STAGE = (3, 4, 6, 3)
BATCH_NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class RealModel:
    title: str
    path: Path
    inputs: tuple[str, ...]
    min_opt_max: tuple[tuple[int, ...], ...]


def fetch_real_models(folder):
    """Files that the folder already holds are kept."""
    folder.mkdir(parents=True, exist_ok=True)
    minilm, resnet = folder / "minilm.onnx", folder / "resnet50.onnx"
    if not minilm.exists():
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), minilm)
    if not resnet.exists():
        onnx.save(ResNet50(load_file(hf_hub_download("microsoft/resnet-50", "model.safetensors"))).model(), resnet)
    return [
        RealModel("MiniLM", minilm, ("input_ids", "attention_mask", "token_type_ids"), ((1, 8), (4, 128), (8, 256))),
        RealModel("ResNet-50", resnet, ("pixel_values",), tuple((batch, 3, 224, 224) for batch in (1, 4, 8))),
    ]


class ResNet50:
    """The graph that PyTorch exports for these weights, written directly: PyTorch is a download of gigabytes."""

    def __init__(self, weights):
        self.weights, self.nodes, self.initializers = weights, [], []

    def model(self):
        x = self.node("Relu", self.convolution("resnet.embedder.embedder", "pixel_values", stride=2))
        x = self.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage, blocks in enumerate(BLOCKS_BY_STAGE):
            for block in range(blocks):
                stride = 2 if stage and not block else 1
                x = self.bottleneck(f"resnet.encoder.stages.{stage}.layers.{block}", x, stride)
        x = self.node("Flatten", self.node("GlobalAveragePool", x))
        classifier = [self.constant(name, self.weights[name]) for name in ("classifier.1.weight", "classifier.1.bias")]
        self.nodes.append(helper.make_node("Gemm", [x, *classifier], ["logits"], "classifier", transB=1))
        images = helper.make_tensor_value_info("pixel_values", TensorProto.FLOAT, ["batch", 3, 224, 224])
        logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])
        graph = helper.make_graph(self.nodes, "resnet50", [images], [logits], self.initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    def bottleneck(self, name, x, stride):
        y = self.node("Relu", self.convolution(f"{name}.layer.0", x))
        y = self.node("Relu", self.convolution(f"{name}.layer.1", y, stride))
        if f"{name}.shortcut.convolution.weight" in self.weights:
            x = self.convolution(f"{name}.shortcut", x, stride)
        return self.node("Relu", self.node("Add", self.convolution(f"{name}.layer.2", y), x))

    def convolution(self, name, x, stride=1):
        """With its batch normalisation folded in."""
        kernel = self.weights[f"{name}.convolution.weight"]
        gain, shift, mean, variance = (
            self.weights[f"{name}.normalization.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gain / np.sqrt(variance + BATCH_NORM_EPSILON)
        weight = self.constant(f"{name}.weight", kernel * scale[:, None, None, None])
        bias = self.constant(f"{name}.bias", shift - mean * scale)
        return self.node("Conv", x, weight, bias, strides=[stride] * 2, pads=[kernel.shape[-1] // 2] * 4)

    def constant(self, name, array):
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def node(self, operator, *inputs, **attributes):
        name = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name
