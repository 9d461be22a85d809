"""The only code that imports TensorRT or pycuda.

It runs as a child process under any Python 3.8 or later, and imports nothing of the service.
"""
