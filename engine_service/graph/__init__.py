"""Reads and rewrites ONNX graphs. Users' models are parsed only in child processes, which `tasks` starts."""
