"""Lowers PyTorch's Core ATen operators to the graph. Importing this imports PyTorch."""

from fusewright.frontend.aten import (  # noqa: F401 (they register their operators)
    attention,
    elementwise,
    factories,
    indexing,
    layers,
    quantization,
    reductions,
    views,
    windows,
)
