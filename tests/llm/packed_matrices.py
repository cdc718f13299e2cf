"""Random matrices in each encoding that checkpoints have, and what their weights are."""

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.llm.checkpoint.packed import PackedMatrix, Reordered
from fusewright.ops.packed import MXFP4, Encoding, Table

F16, F32, U8 = DType.F16, DType.F32, DType.U8
_K_TABLES = Table(U8, 32), Table(F16, 256)
ENCODINGS = {
    "symmetric": Encoding(4, 8, (Table(F16, 128),)),
    "zero points": Encoding(4, Table(U8, 128), (Table(F16, 128),)),
    "zero points of 32": Encoding(4, Table(U8, 32), (Table(F16, 32),)),
    "reordered": Encoding(4, 8, (Table(F16, 128),)),
    "int8 by rows": Encoding(8, Table(U8), (Table(F32),)),
    "int8": Encoding(8, 128, (Table(F16, 32),)),
    "fp8 by rows": Encoding(8, scales=(Table(F32),), floats=DType.F8E4M3),
    "fp8 by blocks": Encoding(8, scales=(Table(F32, 128),), floats=DType.F8E4M3),
    "e5m2": Encoding(8, scales=(Table(DType.F8E8M0, 32),), floats=DType.F8E5M2),
    "mxfp4": MXFP4,
    "nvfp4": Encoding(4, scales=(Table(DType.F8E4M3, 16), Table(F32)), floats=DType.F4E2M1),
    "offsets": Encoding(4, 0, _K_TABLES, _K_TABLES),
    "5 bits": Encoding(5, 0, _K_TABLES, _K_TABLES),
    "6 bits": Encoding(6, 32, (Table(DType.I8, 16), Table(F16, 256))),
    "2 bits": Encoding(2, 0, *[(Table(U8, 16), Table(F16, 256))] * 2),
}


def random_arrays(encoding, shape, rng):
    *rows, columns = shape

    def array(table, role):
        size = *rows, table.entries(columns)
        if role == "codes":
            octets = np.frombuffer(rng.bytes(np.prod(size)), np.uint8).reshape(size)
            return octets & 0xBF if encoding.bits == 8 and encoding.floats else octets  # finite
        if role == "zeros":
            return rng.integers(0, 1 << encoding.bits, size, np.uint8)
        if table.dtype.is_float:
            most = 2 if table.dtype.bits == 8 else 0.1 / columns**0.5
            return (most * (0.5 + rng.random(size, np.float32))).astype(table.held.numpy)
        low, high = {U8: (0, 8), DType.I8: (-8, 8), DType.F8E8M0: (119, 123)}[table.dtype]
        return rng.integers(low, high, size, table.held.numpy)

    roles = ["codes"] * len(encoding.planes) + ["zeros"] * isinstance(encoding.zero, Table)
    return [*map(array, encoding.tables, roles + [""] * len(encoding.tables))]


def random_matrix(name, shape, rng):
    encoding = ENCODINGS[name]
    arrays = random_arrays(encoding, shape, rng)
    matrix = PackedMatrix(shape, encoding, lambda: arrays)
    if name != "reordered":
        return matrix
    order = np.argsort(rng.random((*shape[:-2], shape[-1]))).astype(np.int32)
    return Reordered(matrix, lambda: order)


def weights_of(matrix):
    """In float64, and with none of the compiler's help."""
    if isinstance(matrix, Reordered):
        back = np.argsort(matrix.order())[..., None, :]
        return np.take_along_axis(weights_of(matrix.sorted), back, -1)
    encoding, arrays, at = matrix.encoding, iter(matrix.read()), np.arange(matrix.shape[-1])

    def spread(table):
        values = next(arrays).view(table.dtype.numpy).astype(np.float64)
        return values[..., at // (table.columns or len(at))]

    codes = sum(
        (next(arrays)[..., at * bits // 8] >> at * bits % 8 & (1 << bits) - 1) << 4 * plane
        for plane, bits in enumerate(encoding.planes)
    ).astype(np.uint8)
    values = (codes.view(encoding.floats.numpy) if encoding.floats else codes).astype(np.float64)
    values -= spread(encoding.zero) if isinstance(encoding.zero, Table) else encoding.zero
    values *= np.prod([*map(spread, encoding.scales)], 0)
    return values - np.prod([*map(spread, encoding.offsets)], 0) if encoding.offsets else values
