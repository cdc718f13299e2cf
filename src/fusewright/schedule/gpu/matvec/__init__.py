"""Constant matrices times a few vectors, on a GPU. Internal."""
