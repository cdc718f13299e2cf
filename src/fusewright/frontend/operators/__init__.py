"""The handlers of ONNX operators, by family. Importing a family registers it."""

from fusewright.frontend.call import OPERATORS
from fusewright.frontend.operators import (  # noqa: F401
    activations,
    attention,
    constants,
    convolutions,
    elementwise,
    experts,
    group_query,
    indexing,
    linear,
    multi_head,
    norms,
    quantization,
    reductions,
    rotary,
    views,
)

__all__ = ["OPERATORS"]
