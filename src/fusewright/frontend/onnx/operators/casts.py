"""Casts between any two element types."""

from fusewright.core.dtypes import DType
from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import Call, operator
from fusewright.graph.builder import Proxy
from fusewright.ops import codes
from fusewright.ops.quantized import FLOAT8, saturating_cast

_ROUNDINGS = {each.name.lower(): each for each in codes.Rounding}


def _cast_to(call: Call, dtype: DType) -> Proxy:
    x, saturate = call.input(0), call.flag("saturate", True)
    rounding = call.choice("round_mode", _ROUNDINGS, "up")
    if dtype.is_coded:
        return x if x.dtype is dtype else codes.encoded(codes.decoded(x), dtype, saturate, rounding)
    x = codes.decoded(x)
    return saturating_cast(x, dtype) if saturate and dtype in FLOAT8 else x.cast(dtype)


@operator("Cast", coded=True)
def _cast(call: Call) -> Proxy:
    return _cast_to(call, call.dtype("to"))


@operator("CastLike", coded=True)
def _cast_like(call: Call) -> Proxy:
    return _cast_to(call, call.input(1).dtype)


@operator("BitCast", coded=True)
def _bit_cast(call: Call) -> Proxy:
    x, dtype = call.input(0), call.dtype("to")
    if dtype.code_bits != x.dtype.code_bits:
        raise ModelError(f"{x.dtype} and {dtype} differ in width")
    if x.dtype is DType.BOOL:
        x = x.cast(DType.U8)
    if dtype is DType.BOOL:
        return codes.relabelled(x, DType.U8).cast(dtype)
    return codes.relabelled(x, dtype) if dtype.is_coded or x.dtype.is_coded else x.bitcast(dtype)
