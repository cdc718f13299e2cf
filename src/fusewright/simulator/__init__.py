"""Runs a kernel in NumPy, and reports what would make it wrong or slow on a device."""

from fusewright.simulator.launch import Report, simulate

__all__ = ["Report", "simulate"]
