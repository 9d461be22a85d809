"""Reads and rewrites ONNX graphs. All but `contracts` and `tasks` run only in child processes."""
