"""Kernels of the compiler's own, for sequential work that the graph's primitives fit badly."""
