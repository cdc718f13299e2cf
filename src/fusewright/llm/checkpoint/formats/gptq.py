"""GPTQ and AWQ, whose tensors have a line for each column or group, and the rows along it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.errors import UnsupportedError
from fusewright.llm.checkpoint.formats import fields
from fusewright.llm.checkpoint.formats.integers import (
    Read,
    column_order,
    integer_matrix,
    shared_zero,
)
from fusewright.llm.checkpoint.formats.tensors import FLOATS, NamedTensors, QuantFormat, group_size
from fusewright.llm.checkpoint.matrices import Source, WeightMatrix
from fusewright.ops.packed import Table

_LAYOUT_KEYS = "checkpoint_format", "format", "version"  # as writers have named it


class _ByColumns(QuantFormat):
    def __init__(self, name: str, options: Mapping[str, Any], *bits: int) -> None:
        super().__init__(name)
        self.option(options, "pack_dtype", "int32", "torch.int32")
        for key in "rotation", "adapter":
            self.option(options, key, None)
        overrides = (options.get("dynamic") or {}).values()
        self.schemes = [options, *({**options, **each} for each in overrides if each)]
        self._bits = [self.option(each, "bits", *bits) for each in self.schemes]
        self._groups = [group_size(each.get("group_size", 128)) for each in self.schemes]

    def matrix(self, own: NamedTensors, shape: Sequence[int]) -> WeightMatrix | None:
        module = replace(own, stem=own.stem.removesuffix("weight"))
        return None if module.dtype("qweight") is None else self._read(module, *shape)

    @abstractmethod
    def _read(self, module: NamedTensors, *shape: int) -> WeightMatrix: ...

    def _scales(self, module: NamedTensors, rows: int, columns: int) -> tuple[Table, Read]:
        shapes = {each: (-(-columns // (each or columns)), rows) for each in self._groups}
        group, scales = module.which("scales", FLOATS, shapes)
        if scales.shape[0] == 1:
            group = None
        elif len(alike := [each for each in shapes if shapes[each] == scales.shape]) > 1:
            raise UnsupportedError(
                f"{module.stem}scales may be for groups of {' or '.join(map(str, alike))} columns"
            )
        return Table(DType.of(scales.dtype), group), lambda: np.asarray(scales).T


class Gptq(_ByColumns):
    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__("gptq", options, 4, 8, 2)
        self.option(options, "is_marlin_format", False)
        layouts = {self.option(options, key, None, "gptq", "gptq_v2") for key in _LAYOUT_KEYS[:2]}
        self._is_first_version = "gptq_v2" not in layouts
        self._may_be_symmetric = any(each.get("sym", True) for each in self.schemes)

    def _read(self, module: NamedTensors, *shape: int) -> WeightMatrix:
        rows, columns = shape
        shapes = {bits: (-(-columns * bits // 32), rows) for bits in self._bits}
        bits, words = module.which("qweight", [DType.I32], shapes)
        table, _ = scales = self._scales(module, rows, columns)
        stored = module.take("qzeros", [DType.I32], (table.entries(columns), -(-rows * bits // 32)))
        order = column_order(module, "g_idx", columns, table.columns)

        def codes() -> Array:
            lines = fields.reordered(_words(words), bits, order()) if order else _words(words)
            return fields.transposed(lines).view(np.uint8)[:, : -(-columns * bits // 8)]

        def zeros() -> Array:
            # The first version takes one off each field of a word at once, so a 0 borrows.
            ones = 0xFFFFFFFF // ((1 << bits) - 1) if self._is_first_version else 0
            return fields.unpacked(_words(stored) + np.uint32(ones), bits)[:, :rows].T

        zero = shared_zero(zeros) if self._may_be_symmetric else zeros
        return integer_matrix(shape, bits, codes, scales, zero, order)


class Awq(_ByColumns):
    def __init__(self, options: Mapping[str, Any]) -> None:
        renamed = {"bits": "w_bit", "group_size": "q_group_size"}
        older = {key: options[old] for key, old in renamed.items() if old in options}
        super().__init__("awq", {**older, **options}, 4)
        for key in _LAYOUT_KEYS:
            self.option(options, key, "gemm")
        if options.get("backend") == "llm-awq":
            self.option(options, "backend", "autoawq")

    def _read(self, module: NamedTensors, *shape: int) -> WeightMatrix:
        rows, columns = shape
        if rows % 8 or columns % 8:
            raise UnsupportedError(f"{module.stem}qweight cannot hold {rows} by {columns} weights")
        words = module.take("qweight", [DType.I32], (columns, rows // 8))
        table, _ = scales = self._scales(module, rows, columns)
        stored = module.take("qzeros", [DType.I32], (table.entries(columns), rows // 8))

        def zeros() -> Array:
            dealt = fields.unpacked(_words(stored), 4).reshape(-1, 8)
            return dealt[:, fields.AWQ_ORDER].reshape(-1, rows).T

        return integer_matrix(
            shape, 4, lambda: fields.from_awq(_words(words)).view(np.uint8), scales, zeros
        )


def _words(source: Source) -> Array:
    return np.asarray(source).view(np.uint32)
