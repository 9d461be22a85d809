"""Exports four public models in forms that the bare builder refuses. Usage: python export.py FOLDER"""

import sys
from pathlib import Path

import onnx
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model


def export(module, example, path, **names_and_axes):
    with torch.no_grad():
        torch.onnx.export(module.eval(), example, path, opset_version=23, external_data=False, **names_and_axes)


def whisper(path):
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    export(encoder, (torch.zeros(2, 80, 3000),), path, input_names=["features"], dynamic_shapes=({0: "batch"},))


class DecodingStep(torch.nn.Module):
    """A language model whose cache goes in and out as plain tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, attention_mask, positions, past):
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        step = self.model(tokens, attention_mask=attention_mask, position_ids=positions, past_key_values=cache)
        return step.logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def gpt2(path):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
    past = [torch.zeros(2, 12, 4, 64) for _ in range(12)]
    tokens, mask, positions = torch.ones(2, 3).long(), torch.ones(2, 7).long(), torch.tensor([[4, 5, 6]] * 2)
    new = {0: "batch", 1: "new"}
    export(
        DecodingStep(model),
        (tokens, mask, positions, past),
        path,
        input_names=["tokens", "attention_mask", "position_ids", *(f"past_{index}" for index in range(12))],
        dynamic_shapes=(new, {0: "batch", 1: "total"}, new, [{0: "batch", 2: "past"}] * 12),
    )


def minilm():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def minilm_optimised(path):
    optimize_model(minilm(), "bert", num_heads=12, hidden_size=384).save_model_to_file(str(path))


def minilm_4_bit(path):
    quantizer = MatMulNBitsQuantizer(onnx.load(minilm()), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


for write in (whisper, gpt2, minilm_optimised, minilm_4_bit):
    if not (destination := Path(sys.argv[1], f"{write.__name__}.onnx")).exists():
        write(destination)
