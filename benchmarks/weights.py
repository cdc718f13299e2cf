"""Gigabytes of distinct weights in the time that one set takes.

Weights of one shape are windows of one random file, each a little further along. On a device
every window is an array of its own, so none is found in a cache because another was read.
"""

import math
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx

from tests.models.building import ModelBuilder

_SHIFT, _MOST_WINDOWS = 1088, 64  # elements between two windows; bytes stay aligned to 64
_CHUNK = 1 << 22


class WeightFolder:
    """A temporary folder of random files, and of the models that refer to them."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="fusewright-")
        self._files = {}

    def file(self, dtype, shape, scale):
        """Normal values, or uniform bytes if there is no scale. Gives a name and the contents."""
        if (key := (dtype, shape, scale)) not in self._files:
            name, size = f"{len(self._files)}.data", math.prod(shape) + _SHIFT * _MOST_WINDOWS
            values = np.asarray(np.memmap(Path(self._folder.name, name), dtype, "w+", shape=size))

            def fill(start):
                part = values[start : start + _CHUNK]
                rng = np.random.default_rng([len(self._files), start])
                if scale is None:
                    part[:] = np.frombuffer(rng.bytes(part.size), np.uint8)
                else:
                    part[:] = scale * rng.standard_normal(part.size, np.float32)

            with ThreadPoolExecutor() as threads:
                list(threads.map(fill, range(0, size, _CHUNK)))
            self._files[key] = name, values
        return self._files[key]

    def save(self, model):
        path = Path(self._folder.name, "model.onnx")
        onnx.save(model, path)
        return path


class WindowBuilder(ModelBuilder):
    """Two of these on one folder draw the same weights. `drawn` has them all, in order."""

    def __init__(self, dtype, folder):
        super().__init__(dtype, seed=0)
        self.folder, self.drawn = folder, []
        self._counts, self._places = Counter(), {}

    def input(self, name, *shape):
        self.feeds[name] = super().normal(*shape)
        return name

    def normal(self, *shape, scale=1.0):
        return self._window(self.dtype, shape, scale)

    def octets(self, *shape):
        return self._window(np.dtype(np.uint8), shape, None)

    def _window(self, dtype, shape, scale):
        name, values = self.folder.file(dtype, shape, scale)
        start = self._counts[name] * _SHIFT
        self._counts[name] += 1
        window = values[start : start + math.prod(shape)].reshape(shape)
        self._places[window.ctypes.data] = name, start * dtype.itemsize
        self.drawn.append(window)
        return window

    def constant(self, value):
        if isinstance(value, np.ndarray) and value.ctypes.data in self._places:
            return self.external(value, *self._places[value.ctypes.data])
        return super().constant(value)
