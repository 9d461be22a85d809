"""Turns ONNX models into TensorRT engines, and remembers why each engine is the way it is."""

import sys

from engine_service.moved import MovedModules

sys.meta_path.append(MovedModules())
