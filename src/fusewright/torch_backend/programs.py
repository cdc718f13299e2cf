"""A region's plan for each set of sizes. `Executable` decides which sizes share one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar, cast

import numpy as np
import sympy
import torch

from fusewright.core.dtypes import Array, DType
from fusewright.frontend.aten.model import AtenModel
from fusewright.frontend.aten.specs import TORCH_TYPES
from fusewright.frontend.onnx.model import InputSpec
from fusewright.graph import builder
from fusewright.graph.nodes import LIVE_EXTENTS, Graph, Shape
from fusewright.runtime.lent import LentPlan
from fusewright.session.executable import Executable
from fusewright.session.signature import Signature
from fusewright.torch_backend.inputs import InputGuard
from fusewright.torch_backend.places import TorchDevice

# An empty input that nothing reads. Its shape is the symbols' magnitudes, after the batch's.
_SIZES = "_sizes"
_Size = TypeVar("_Size", int, str)


@dataclass(frozen=True)
class OutputSpec:
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    capacity: int  # the elements that kernels may write, where those are more than it has


@dataclass(frozen=True)
class PreparedCall:
    """All that a call at one set of sizes needs."""

    plan: LentPlan
    extents: Array | None
    outputs: Sequence[OutputSpec]
    inputs: InputGuard


class Programs:
    def __init__(
        self, model: AtenModel, symbols: Sequence[sympy.Symbol], place: TorchDevice
    ) -> None:
        self._model, self._symbols, self._place = model, symbols, place
        leading = [spec.extents[0] for spec in model.inputs.values() if len(spec.extents) > 1]
        self._batch = next((symbols.index(each) for each in leading if each in symbols), None)
        self.executables: dict[tuple[bool, ...], Executable] = {}  # by which symbols are negative

    def prepare(self, values: Sequence[int]) -> PreparedCall:
        negative = tuple(value < 0 for value in values)
        if negative not in self.executables:
            self.executables[negative] = self._executable(negative)
        executable = self.executables[negative]
        shape = self._outline([*map(abs, values)])
        loaded, feeds = executable.prepare({_SIZES: np.empty(shape, np.uint8)})
        extents = np.asarray(feeds[LIVE_EXTENTS]) if LIVE_EXTENTS in feeds else None
        sizes, outputs = dict(zip(self._symbols, values, strict=True)), []
        for spec, buffer in zip(self._model.outputs.values(), executable.plan.outputs, strict=True):
            shape = spec.shape(sizes)
            capacity = buffer.size if buffer.size > math.prod(shape) else 0
            dtype = TORCH_TYPES[spec.dtype]
            outputs.append(OutputSpec(shape, spec.dense_strides(sizes), dtype, capacity))
        inputs = InputGuard(self._model.inputs.values(), sizes)
        return PreparedCall(cast(LentPlan, loaded), extents, outputs, inputs)

    def _outline(self, sizes: Sequence[_Size]) -> tuple[_Size | int, ...]:
        head: list[_Size | int] = [0 if self._batch is None else sizes[self._batch], 0]
        return tuple(head + list(sizes))

    def _executable(self, negative: tuple[bool, ...]) -> Executable:
        spec = InputSpec(_SIZES, DType.U8, self._outline([*map(str, self._symbols)]), False)
        place, build = self._place, partial(self._graph, negative)
        return Executable(Signature([spec]), build, place.target, device=place.device, lazy=True)

    def _graph(self, negative: Sequence[bool], shapes: Mapping[str, Shape], _: object) -> Graph:
        signed = zip(self._symbols, negative, shapes[_SIZES][2:], strict=True)
        sizes = {symbol: -size if is_negative else size for symbol, is_negative, size in signed}
        return self._model.graph(sizes, [builder.placeholder(_SIZES, DType.U8, shapes[_SIZES])])
