"""The handlers of ONNX operators, by family. Importing a family registers it."""

from fusewright.frontend.call import OPERATORS
from fusewright.frontend.operators import (  # noqa: F401
    activations,
    attention,
    constants,
    convolutions,
    elementwise,
    experts,
    indexing,
    linear,
    norms,
    quantization,
    reductions,
    views,
)

__all__ = ["OPERATORS"]
