"""Quantized checkpoints.

`reading` and `writing` are the ways in and out. Each `quant_method` has a module with a subclass
of `method.Method`, which turns its tensors into the one form that `quantization/` describes.
"""
