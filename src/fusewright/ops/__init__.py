"""The composites that all front ends share, and the routines."""
