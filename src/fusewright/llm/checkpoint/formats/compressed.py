"""compressed-tensors, which llm-compressor writes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.errors import ModelError, UnsupportedError
from fusewright.llm.checkpoint.formats import fields, floats
from fusewright.llm.checkpoint.formats.integers import (
    Read,
    column_order,
    integer_matrix,
    shared_zero,
)
from fusewright.llm.checkpoint.formats.tensors import FLOATS, NamedTensors, QuantFormat
from fusewright.llm.checkpoint.matrices import WeightMatrix
from fusewright.ops.packed import Table

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_STRATEGIES = "tensor", "channel", "group", "tensor_group", "block"


class CompressedTensors(QuantFormat):
    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__("compressed-tensors")
        self.option(options.get("sparsity_config") or {}, "format", "dense")
        for each in ((options.get("transform_config") or {}).get("config_groups") or {}).values():
            for applied in each["apply"]:  # those of the weights are in them already
                self.option(applied, "location", "weight_input", "weight_output")
        self._bits: list[int] = []
        self._blocks: list[floats.Block] = []
        self._symmetries: set[bool] = set()
        for scheme in (options.get("config_groups") or {}).values():
            if weights := scheme.get("weights"):
                self.option(scheme if scheme.get("format") else options, "format", *_FORMATS)
                self._add(weights)

    def _add(self, weights: Mapping[str, Any]) -> None:
        if self.option(weights, "type", "int", "float") == "int":
            self._bits.append(self.option(weights, "num_bits", 8, 4, 2))
            self._symmetries.add(self.option(weights, "symmetric", True, False))
        else:
            self.option(weights, "symmetric", True)
            if self.option(weights, "num_bits", 8, 4) == 4:
                self.option(weights, "group_size", 16, 32)
        group = weights.get("group_size")
        if self.option(weights, "strategy", None, *_STRATEGIES) == "block":
            sizes = weights["block_structure"]
            sizes = map(int, sizes.split("x")) if isinstance(sizes, str) else sizes
            self._blocks.append(floats.block_of(sizes))
        else:
            self._blocks += (
                [floats.block_of([1, group])] if group else [floats.CHANNEL, floats.TENSOR]
            )

    def matrix(self, own: NamedTensors, shape: Sequence[int]) -> WeightMatrix | None:
        dtype = own.dtype("_packed") or own.dtype("")
        if not self._blocks or dtype not in (DType.I32, DType.I8, DType.U8, *floats.FP8):
            return None
        if own.dtype("_shape"):
            stored = np.asarray(own.take("_shape", [DType.I32, DType.I64], [len(shape)])).tolist()
            if stored != list(shape):
                raise ModelError(f"{own.stem} is {stored}, but its config makes it {list(shape)}")
        if dtype in (DType.I32, DType.I8):
            return self._integers(own, shape)
        if own.dtype("_g_idx"):
            raise UnsupportedError(f"{own.stem} has floats in an order of their own")
        if own.dtype("_zero_point"):  # older versions saved them, though floats have none
            _, zeros = floats.by_rows(
                own, "_zero_point", shape, self._blocks, [*floats.FP8, *FLOATS]
            )
            if zeros().astype(np.float32).any():
                raise UnsupportedError(f"{own.stem} has floats with zero points")
        if dtype is DType.U8:
            return floats.float4_matrix(own, "_packed", shape, "_global_scale", np.reciprocal)
        return floats.float8_matrix(own, "_scale", shape, self._blocks)

    def _integers(self, own: NamedTensors, shape: Sequence[int]) -> WeightMatrix:
        """Fields of words count from the lowest code, and whole bytes are signed."""
        *rows, columns = shape
        if is_packed := own.dtype("_packed") is not None:
            shapes = {bits: (*rows, -(-columns * bits // 32)) for bits in self._bits or [8]}
            bits, source = own.which("_packed", [DType.I32], shapes)
        else:
            bits, source = 8, own.take("", [DType.I8], shape)
        table, _ = scales = floats.by_rows(own, "_scale", shape, self._blocks, FLOATS)
        order = column_order(own, "_g_idx", columns, table.columns) if len(shape) == 2 else None

        def codes() -> Array:
            octets = np.asarray(source).view(np.uint8)
            if order:
                lines = fields.transposed(octets.view(np.uint32) if is_packed else octets)
                octets = fields.transposed(fields.reordered(lines, bits, order())).view(np.uint8)
            return octets[..., : -(-columns * bits // 8)] if is_packed else octets ^ 0x80

        return integer_matrix(
            shape, bits, codes, scales, self._zeros(own, shape, bits, table), order
        )

    def _zeros(
        self, own: NamedTensors, shape: Sequence[int], bits: int, table: Table
    ) -> Read | int:
        *batch, rows, columns = shape
        half, may_be_symmetric = 1 << bits - 1, True in self._symmetries
        if own.dtype("_zero_point") is None and may_be_symmetric:
            return half
        if own.dtype("_zero_point") is DType.I32:  # its fields run along the rows
            packed = *batch, -(-rows * bits // 32), table.entries(columns)
            words = own.take("_zero_point", [DType.I32], packed)

            def zeros() -> Array:
                lines = fields.unpacked(np.asarray(words).swapaxes(-1, -2), bits)
                return lines[..., :rows].swapaxes(-1, -2)

        else:
            _, signed = floats.by_rows(own, "_zero_point", shape, self._blocks, [DType.I8])

            def zeros() -> Array:
                return signed().view(np.uint8) + np.uint8(half)

        return shared_zero(zeros) if may_be_symmetric else zeros
