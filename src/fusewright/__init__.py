"""Fusewright compiles a neural network into a few fused kernels and runs them."""
