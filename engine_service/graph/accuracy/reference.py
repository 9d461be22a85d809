"""Runs a small model on ONNX's reference implementation, which knows operators that ONNX Runtime does not yet."""

import numpy as np
from onnx import ModelProto, TensorProto, helper

from engine_service.graph.accuracy.emulation import HALF_TYPES
from engine_service.graph.accuracy.runtime import CannotRun
from engine_service.graph.accuracy.samples import Arrays
from engine_service.graph.model_files import copy_of
from engine_service.graph.precision.element_types import infer_types
from engine_service.graph.structure import normalise
from engine_service.graph.walk import all_tensors

_MOST_INPUT_ELEMENTS = 2**14  # it is written in Python, in places element by element


def is_small(model: ModelProto, batches: list[Arrays]) -> bool:
    has_weights = any(tensor.data_location == TensorProto.EXTERNAL for tensor in all_tensors(model))
    return not has_weights and all(
        sum(each.size for each in batch.values()) <= _MOST_INPUT_ELEMENTS for batch in batches
    )


class ReferenceSession:
    def __init__(self, model: ModelProto) -> None:
        self._model = copy_of(model)
        normalise(self._model)
        self.has_half_types = any(element_type in HALF_TYPES for element_type in infer_types(self._model).values())

    def run(self, batch: Arrays) -> Arrays:
        from onnx.reference import ReferenceEvaluator

        graph = self._model.graph
        try:
            types = {
                value.name: helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type) for value in graph.input
            }
            with np.errstate(all="ignore"):
                feed = {name: np.asarray(batch[name], dtype) for name, dtype in types.items()}
                results = map(np.asarray, ReferenceEvaluator(self._model).run(None, feed))
        except MemoryError:
            raise
        except Exception as error:  # it raises whatever NumPy does
            raise CannotRun(f"ONNX's reference cannot run the model: {str(error)[:200]}.", lacks_kernel=True) from error
        return {
            value.name: result if result.dtype.kind in "iub" else result.astype(np.float32)
            for value, result in zip(graph.output, results, strict=True)
        }
