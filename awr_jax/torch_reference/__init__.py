"""The models in plain PyTorch, for PyTorch users, ONNX export, tests and benchmarks.

Tensors are NHWC, and attributes have the names of the Flax parameters.
"""
