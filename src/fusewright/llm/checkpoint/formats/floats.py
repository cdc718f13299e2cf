"""FP8, NVFP4 and MXFP4: codes that are floats, which lie as an `Encoding` has them already."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.errors import UnsupportedError
from fusewright.llm.checkpoint.formats.integers import Read
from fusewright.llm.checkpoint.formats.tensors import FLOATS, NamedTensors, QuantFormat, group_size
from fusewright.llm.checkpoint.matrices import WeightMatrix
from fusewright.llm.checkpoint.packed import PackedMatrix
from fusewright.ops.packed import MXFP4, Encoding, Table

Block = tuple[int | None, int | None]  # the rows and columns that share a scale; None for all
TENSOR, CHANNEL = (None, None), (1, None)
MX_BLOCK = 1, 32
FP8 = DType.F8E4M3, DType.F8E5M2
_POWERS = DType.U8, DType.F8E8M0  # of two, by their biased exponents
_NVFP4_GROUP = 16


def block_of(sizes: Any) -> Block:
    rows, columns = map(group_size, sizes)
    return rows, columns


def by_rows(
    own: NamedTensors,
    ending: str,
    shape: Sequence[int],
    blocks: Iterable[Block],
    dtypes: Sequence[DType] = (*FLOATS, *_POWERS),
) -> tuple[Table, Read]:
    """A value for each block of any of these kinds, which is repeated for each of its rows."""
    *batch, rows, columns = shape
    shapes: dict[tuple[int, ...], Sequence[int]] = {}
    for height, width in ((each[0] or rows, each[1] or columns) for each in blocks):
        down, across = -(-rows // height), -(-columns // width)
        # Writers drop and add axes of one.
        spellings = [(down, across), (down, 1, across, 1), (down,), ()]
        for n, each in enumerate(spellings[: 2 + (across == 1) + (down * across == 1)]):
            shapes[height, width, down, n] = *batch, *each
    (height, width, down, _), source = own.which(ending, dtypes, shapes)
    dtype = DType.of(source.dtype)
    table = Table(DType.F8E8M0 if dtype in _POWERS else dtype, width if width < columns else None)

    def read() -> Array:
        values = np.asarray(source).view(table.held.numpy).reshape(*batch, down, -1)
        return values if height == 1 else values[..., np.arange(rows) // height, :]

    return table, read


def float8_matrix(
    own: NamedTensors, ending: str, shape: Sequence[int], blocks: Iterable[Block]
) -> WeightMatrix:
    codes, (table, scales) = own.take("", FP8, shape), by_rows(own, ending, shape, blocks)
    encoding = Encoding(8, scales=(table,), floats=DType.of(codes.dtype))
    return PackedMatrix(shape, encoding, lambda: [np.asarray(codes).view(np.uint8), scales()])


def float4_matrix(
    own: NamedTensors,
    ending: str,
    shape: Sequence[int],
    outer: str,
    gain_of: Callable[[Array], Array] = np.positive,
) -> WeightMatrix:
    """MXFP4, or NVFP4 with the scale of its scales in the tensor `outer`."""
    codes = own.take(ending, [DType.U8], (*shape[:-1], -(-shape[-1] // 2)))
    if own.dtype("_scale") in _POWERS:
        table, powers = by_rows(own, "_scale", shape, [MX_BLOCK], _POWERS)
        encoding = Encoding(4, scales=(table,), floats=DType.F4E2M1)
        return PackedMatrix(shape, encoding, lambda: [np.asarray(codes), powers()])
    table, scales = by_rows(own, "_scale", shape, [(1, _NVFP4_GROUP)], [DType.F8E4M3])
    _, gains = by_rows(own, outer, shape, [TENSOR], FLOATS)
    return PackedMatrix(
        shape,
        Encoding(4, scales=(table, Table(DType.F32)), floats=DType.F4E2M1),
        lambda: [np.asarray(codes), scales(), gain_of(gains().astype(np.float32))],
    )


class Fp8(QuantFormat):
    """`weight_scale_inv` multiplies the codes too: it is the inverse of what made them."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options["quant_method"])
        # GPTQModel's scales have the same name, but divide.
        self.option(options, "weight_scale_semantics", None)
        self.option(options, "expert_dtype", "fp8")
        self.option(options, "fmt", "e4m3", "e5m2")
        block = block_of(options.get("weight_block_size") or (128, 128))
        self._blocks = [block, TENSOR, CHANNEL]

    def matrix(self, own: NamedTensors, shape: Sequence[int]) -> WeightMatrix | None:
        if own.dtype("") not in FP8:
            return None
        ending = "_scale_inv" if own.dtype("_scale_inv") else "_scale"
        return float8_matrix(own, ending, shape, self._blocks)


class ModelOpt(QuantFormat):
    _ALGORITHMS = (
        *("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8"),
        *("nvfp4", "w4a16_nvfp4", "mxfp4", "w4a16_mxfp4"),
    )

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__("modelopt")
        options = options.get("quantization", options)
        is_mixed = options.get("quant_algo") == "MIXED_PRECISION"
        self._blocks: list[Block] = [TENSOR, CHANNEL]
        for each in options["quantized_layers"].values() if is_mixed else [options]:
            algorithm = self.option(each, "quant_algo", None, *self._ALGORITHMS) or ""
            self.option(each, "pre_quant_scale", False)
            if algorithm == "fp8_pb_wo":
                self._blocks.append(block_of([each.get("group_size") or 128] * 2))
            elif algorithm == "mxfp8":
                self._blocks.append(MX_BLOCK)
            elif algorithm.endswith("nvfp4"):
                self.option(each, "group_size", _NVFP4_GROUP)

    def matrix(self, own: NamedTensors, shape: Sequence[int]) -> WeightMatrix | None:
        if own.dtype("") is DType.U8:
            return float4_matrix(own, "", shape, "_scale_2")
        return float8_matrix(own, "_scale", shape, self._blocks) if own.dtype("") in FP8 else None


class Mxfp4(QuantFormat):
    """As gpt-oss has its experts. It needs no config."""

    def matrix(self, own: NamedTensors, shape: Sequence[int]) -> WeightMatrix | None:
        if own.dtype("_blocks") is None:
            return None
        if shape[-1] % (group := MX_BLOCK[1]):
            raise UnsupportedError(f"{own.stem}_blocks cannot hold rows of {shape[-1]} weights")
        groups = *shape[:-1], shape[-1] // group
        blocks = own.take("_blocks", [DType.U8], (*groups, group // 2))
        powers = own.take("_scales", [DType.U8], groups)
        return PackedMatrix(
            shape, MXFP4, lambda: [np.asarray(blocks).reshape(*shape[:-1], -1), np.asarray(powers)]
        )
