"""Portable arithmetic on torch's tensors: the kernels, and the operators that are built from them."""
