"""Turns ONNX models into TensorRT engines, and remembers why each engine is the way it is."""
