"""Stand-ins for TensorRT and pycuda. They show that names and flows are right, not that engines are."""
