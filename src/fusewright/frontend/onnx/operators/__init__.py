"""The handlers of ONNX operators, by family. Each module here registers its own."""

import importlib
import pkgutil

from fusewright.frontend.onnx.call import OPERATORS

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

__all__ = ["OPERATORS"]
