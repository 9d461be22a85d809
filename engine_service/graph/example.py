"""A small convolutional classifier with seeded random weights, for trying the service."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def example_model(batch: int | str = 1, seed: int = 0) -> onnx.ModelProto:
    """Returns a classifier whose input `images` is batch x 3 x 32 x 32, and whose output `scores` is batch x 10."""
    random = np.random.default_rng(seed)
    weights = [
        numpy_helper.from_array(random.normal(0, 0.1, shape).astype(np.float32), name)
        for name, shape in {"w1": (16, 3, 3, 3), "w2": (32, 16, 3, 3), "w3": (32, 10), "b3": (10,)}.items()
    ]
    nodes = [
        helper.make_node("Conv", ["images", "w1"], ["c1"], "conv1", pads=[1, 1, 1, 1]),
        helper.make_node("Relu", ["c1"], ["r1"], "relu1"),
        helper.make_node("MaxPool", ["r1"], ["p1"], "pool1", kernel_shape=[2, 2], strides=[2, 2]),
        helper.make_node("Conv", ["p1", "w2"], ["c2"], "conv2", pads=[1, 1, 1, 1]),
        helper.make_node("Relu", ["c2"], ["r2"], "relu2"),
        helper.make_node("GlobalAveragePool", ["r2"], ["p2"], "pool2"),
        helper.make_node("Flatten", ["p2"], ["features"], "flatten"),
        helper.make_node("Gemm", ["features", "w3", "b3"], ["scores"], "classifier"),
    ]
    graph = helper.make_graph(
        nodes,
        "example",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [batch, 3, 32, 32])],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, [batch, 10])],
        weights,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def write_example_with_samples(folder: Path) -> tuple[Path, Path]:
    model_path, samples_path = folder / "example.onnx", folder / "samples.npy"
    onnx.save(example_model(), model_path)
    np.save(samples_path, np.random.default_rng(1).normal(size=(16, 3, 32, 32)).astype(np.float32))
    return model_path, samples_path
