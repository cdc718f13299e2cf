"""Lays kernels out as launches, with their memory and their overlap."""
