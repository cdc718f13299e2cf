"""Whether PyTorch's settings let a region round float32 operands to TF32."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import fx


def tf32_permission(nodes: Iterable[fx.Node]) -> Callable[[], bool]:
    """For a region that is being traced. Each of its calls asks the result.

    Every spelling of the matmul precision ends up in one setting, which Dynamo guards: it traces
    again when that changes. cuDNN's is on by default, so it can only forbid, and it has no guard.
    """
    if torch.backends.cuda.matmul.fp32_precision != "tf32":
        return lambda: False
    if any(node.target is torch.ops.aten.convolution.default for node in nodes):
        return lambda: bool(torch.backends.cudnn.conv.fp32_precision == "tf32")
    return lambda: True
