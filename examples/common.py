"""What the examples share when they are run as scripts."""

import argparse

import numpy as np


def command_line(description):
    """Where to run, as keyword arguments for an example's function."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "target", nargs="?", default="sm_90", help="a chip to simulate, or cuda for the GPU"
    )
    target = parser.parse_args().target
    return {"target": target, "simulate": target.startswith(("sm_", "gfx"))}


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def report(got, want):
    error = np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want)
    print(f"relative error against NumPy: {error:.1e}")
