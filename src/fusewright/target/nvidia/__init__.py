"""NVIDIA GPUs: their tables, and their PTX."""
