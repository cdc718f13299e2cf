"""Fourier transforms and mel filters."""

from fusewright.core.dtypes import DType
from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import Call, operator
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops.elementary import expm1
from fusewright.ops.fourier import fourier

# Vocoders divide the two parts of a bin to get its phase. Where the signal is steady, a few float32
# terms often cancel to exactly 0 in both, and float64 is cheap for so few.
_SHORT_FRAME = 64
_MEL_BREAK = 700  # hertz


def _signal(call: Call) -> Proxy:
    x = call.input(0)
    if not x.dtype.is_float or x.rank < 2 or int(x.shape[-1]) not in (1, 2):
        raise ModelError(f"the signal must be floats with a last axis of 1 or 2 parts, not {x}")
    return x


def _positive(name: str, value: float) -> int:
    if value < 1:
        raise ModelError(f"{name} must be positive, not {value}")
    return int(value)


@operator("DFT")
def _dft(call: Call) -> Proxy:
    x, inverse, onesided = _signal(call), call.flag("inverse"), call.flag("onesided")
    if call.opset < 20:
        axis = b.resolve_axis(call.integer("axis", 1), x.rank)
    else:
        axis = b.resolve_axis(int(call.number(2)) if call.has_input(2) else -2, x.rank)
    if axis == x.rank - 1:
        raise ModelError("the last axis holds the real and imaginary parts, so it cannot be axis")
    if onesided and x.shape[-1] != (2 if inverse else 1):
        raise ModelError(f"onesided needs a real signal, or a complex spectrum to invert, not {x}")
    length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    length = _positive("dft_length", call.number(1) if call.has_input(1) else length)
    return b.move_axis(fourier(b.move_axis(x, axis, -2), length, inverse, onesided), -2, axis)


@operator("STFT")
def _stft(call: Call) -> Proxy:
    x, window, onesided = call.input(0), call.optional(2), call.flag("onesided", True)
    # PyTorch exports a real signal with no last axis.
    x = b.unsqueeze(x, 2) if x.rank == 2 and x.dtype.is_float else _signal(call)
    if x.rank != 3 or (onesided and x.shape[2] != 1):
        raise ModelError(f"the signal must be [batch, samples, 1], or 2 unless onesided, not {x}")
    step = _positive("frame_step", call.number(1))
    length = x.shape[1] if window is None else window.size
    length = _positive("frame_length", call.number(3) if call.has_input(3) else length)
    if length > x.shape[1] or (window is not None and window.shape != (length,)):
        raise ModelError(f"frames of {length} do not fit the signal {x} and the window {window}")
    shape = (x.shape[0], (x.shape[1] - length) // step + 1, length, x.shape[2])
    batch, frame, offset, part = b.indices_of(shape)
    wide = DType.F64 if length <= _SHORT_FRAME else x.dtype.wide
    frames = b.read(x, shape, [batch, frame * step + offset, part]).cast(wide)
    if window is not None:
        frames *= b.unsqueeze(window.cast(wide), 1)
    return fourier(frames, length, onesided=onesided).cast(x.dtype)


@operator("MelWeightMatrix")
def _mel_weight_matrix(call: Call) -> Proxy:
    filters = _positive("num_mel_bins", call.number(0))
    length = _positive("dft_length", call.number(1))
    rate, *limits = (b.reshape(call.input(at), ()).cast(DType.F64) for at in (2, 3, 4))
    low, high = (b.log1p(each / _MEL_BREAK) for each in limits)
    hertz = (
        expm1(b.arange(filters + 2, DType.F64) * ((high - low) / (filters + 2)) + low) * _MEL_BREAK
    )
    edges = b.floor(hertz * (length + 1) / rate)
    left, peak, right = (b.slice_axis(edges, 0, at, at + filters) for at in range(3))
    at = b.unsqueeze(b.arange(length // 2 + 1, DType.F64), 1)
    slope = b.where(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
    weights = b.where(at.equals(peak), 1, b.where((at > left) & (at < right), slope, 0))
    return weights.cast(call.dtype("output_datatype", DType.F32))
