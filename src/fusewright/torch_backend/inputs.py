"""Holds a region's inputs to the types, shapes and strides that its kernels were made for.

Dynamo does not: it may skip a weight's guards, and an operator's real result may have other strides
than were traced.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch._C._dynamo.guards import TensorGuards

from fusewright.errors import InputError
from fusewright.frontend.aten.specs import TORCH_TYPES, Sizes, TensorSpec
from fusewright.graph.nodes import Shape


class InputGuard:
    def __init__(self, specs: Iterable[TensorSpec], sizes: Sizes) -> None:
        self._wanted = [(TORCH_TYPES[s.dtype], s.shape(sizes), s.strides(sizes)) for s in specs]
        self._accepted: TensorGuards | None = None  # knows tensors like the latest that fitted

    def conformed(
        self, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> Sequence[torch.Tensor]:
        if self._accepted is not None and self._accepted.check(*inputs):
            return inputs
        fitted = [
            _conformed(x, *each, device) for x, each in zip(inputs, self._wanted, strict=True)
        ]
        if all(x is y for x, y in zip(inputs, fitted, strict=True)):
            self._accepted = TensorGuards(
                *inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None
            )
        return fitted


def span(x: torch.Tensor) -> torch.Tensor:
    """All from its first element to its last."""
    last = sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided([last + 1 if x.numel() else 0], [1])


def _conformed(
    x: torch.Tensor, dtype: torch.dtype, shape: Shape, strides: Shape, device: torch.device
) -> torch.Tensor:
    if (x.dtype, x.shape) != (dtype, shape):
        raise InputError(
            f"a tensor that was traced as {dtype}{list(shape)} is now {x.dtype}{list(x.shape)}; "
            "after replacing a weight's data by another kind, call torch.compiler.reset()"
        )
    steps = zip(shape, x.stride(), strides, strict=True)
    if x.stride() != strides and any(n > 1 and real != wanted for n, real, wanted in steps):
        x = x.new_empty_strided(shape, strides).copy_(x)
    return x if x.device == device else span(x).to(device)
