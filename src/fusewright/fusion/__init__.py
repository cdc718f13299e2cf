"""Tensors as functions of indices, and the choice of what is stored. Internal."""
