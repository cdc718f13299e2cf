"""Weights, memory and launches. Internal."""
