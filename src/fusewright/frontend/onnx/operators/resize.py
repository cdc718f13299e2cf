"""Resize and Upsample.

The nearest element is chosen exactly where the scale is an exact ratio: that of two sizes, or one
such as 1.5. A scale such as 0.6 has been rounded to float32, so its coordinates are float32 too, as
in ONNX Runtime: in float64 it is slightly more, and would put element 3 short of element 5.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from operator import gt, lt
from typing import cast

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.core.extents import NeedsSizes, dimensions_in, identical, is_dynamic, larger
from fusewright.core.formulas import Formula, computed
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import Call, operator
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops.known import known_value, tensor_of
from fusewright.ops.resampling import LINEAR, Stretch, cubic, interpolate, pick_nearest, tabulated

_FINEST_EXACT_SCALE = 64  # the denominator of scales that are taken not to have been rounded
_TIE = 1e-6  # a rounded coordinate so near to a half is one, as in ONNX Runtime

Scale = float | Formula


@dataclass(frozen=True)
class _Change:
    """What happens to one axis."""

    axis: int
    old: int
    new: int
    scale: Scale | None  # None stands for the ratio, where that has a run-time extent
    ratio: tuple[int, int] | None  # the scale, if it is exact

    @property
    def times(self) -> int | None:
        """The scale, if it is whole."""
        if not isinstance(scale := self.scale, float) or not scale or scale % 1:
            return None
        return int(scale) if identical(self.new, self.old * int(scale)) else None

    @property
    def stretch(self) -> Stretch:
        """How much a filter is widened to antialias."""
        if not self.new:
            return None
        if isinstance(self.scale, float):
            return (1, self.scale) if self.scale < 1 else None
        if self.ratio is None:
            raise NeedsSizes(dimensions_in(Index.of(self.new)))
        return larger(*self.ratio), self.ratio[0]


def _coordinates(change: _Change, mode: str, dtype: DType, crop: Sequence[Proxy]) -> Proxy:
    at = b.arange(change.new, dtype)
    old, new = b.constant(change.old, dtype), b.constant(change.new, dtype)
    scale = change.scale
    ratio = change.ratio if dtype is DType.F64 or scale is None else None

    def unscaled(places: Proxy) -> Proxy:
        if ratio:  # one division of exact numbers, so a whole or a half comes out exactly
            return places * b.constant(ratio[1], dtype) / b.constant(ratio[0], dtype)
        assert scale is not None
        return places / (tensor_of(scale).cast(dtype) if isinstance(scale, Formula) else scale)

    match mode:
        case "asymmetric":
            return unscaled(at)
        case "tf_half_pixel_for_nn":
            return unscaled(at + 0.5)
        case "half_pixel":
            return unscaled(at + 0.5) - 0.5
        case "half_pixel_symmetric":
            return unscaled(at - (new - 1) / 2) + (old - 1) / 2
        case "pytorch_half_pixel":
            return b.where(new > 1, unscaled(at + 0.5) - 0.5, 0)
        case "align_corners":
            return b.where(new > 1, at * (old - 1) / (new - 1), 0)
    start, end = (each.cast(dtype) for each in crop)
    spread = start * (old - 1) + at * (end - start) * (old - 1) / (new - 1)
    return b.where(new > 1, spread, (start + end) * 0.5 * (old - 1))


_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_CROP = "tf_crop_and_resize"
_TRANSFORMATIONS = (*_CENTRED, "asymmetric", "align_corners", "tf_half_pixel_for_nn", _CROP)
_ROUNDINGS: dict[str, Callable[[Proxy, float], Proxy]] = {
    "round_prefer_floor": lambda at, tie: (
        b.floor(at) + (at - b.floor(at) > 0.5 + tie).cast(at.dtype)
    ),
    "round_prefer_ceil": lambda at, tie: (
        b.floor(at) + (at - b.floor(at) >= 0.5 - tie).cast(at.dtype)
    ),
    "floor": lambda at, _: b.floor(at),
    "ceil": lambda at, _: b.ceil(at),
}
_REPEATING = {  # these repeat each element, at a whole scale
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *((mode, f"round_prefer_{side}") for mode in _CENTRED for side in ("floor", "ceil")),
}


def _by_scales(x: Proxy, axes: Sequence[int], scales: Sequence[Scale]) -> list[_Change]:
    known = [each for each in scales if not isinstance(each, Formula)]
    if len(scales) != len(axes) or not all(0 < scale < math.inf for scale in known):
        raise ModelError(f"the scales must be {len(axes)} positive numbers, not {known}")
    changes = []
    for axis, scale in zip(axes, scales, strict=True):
        old = x.shape[axis]
        if isinstance(scale, Formula):
            changes.append(_Change(axis, old, _scaled(old, scale), scale, None))
        elif (exact := Fraction(scale)).denominator <= _FINEST_EXACT_SCALE:
            ratio = exact.as_integer_ratio()
            changes.append(_Change(axis, old, old * ratio[0] // ratio[1], float(scale), ratio))
        else:
            changes.append(_Change(axis, old, _scaled(old, float(np.float32(scale))), scale, None))
    return changes


def _scaled(extent: int, scale: Scale) -> int:
    product = computed(Op.MUL, DType.F32, computed(Op.CAST, DType.F32, extent), scale)
    return cast(int, computed(Op.CAST, DType.I64, product))


def _by_sizes(call: Call, x: Proxy, axes: Sequence[int], sizes: Sequence[int]) -> list[_Change]:
    olds = [x.shape[axis] for axis in axes]
    if len(sizes) != len(axes) or any(size < 0 for size in sizes):
        raise ModelError(f"the sizes must be {len(axes)} extents, not {list(sizes)}")
    policies = {"stretch": None, "not_larger": lt, "not_smaller": gt}
    if wins := call.choice("keep_aspect_ratio_policy", policies, "stretch"):
        up, down = sizes[0], olds[0] or 1
        for new, old in zip(sizes, olds, strict=True):
            up, down = (new, old or 1) if wins(new * down, up * (old or 1)) else (up, down)
        if not is_dynamic(up, down):
            up, down = Fraction(up, down).as_integer_ratio()
        return [
            _Change(axis, old, (2 * old * up + down) // (2 * down), _scale(up, down), (up, down))
            for axis, old in zip(axes, olds, strict=True)
        ]
    return [
        _Change(axis, old, new, _scale(new, old), (new, old))
        for axis, old, new in zip(axes, olds, sizes, strict=True)
    ]


def _scale(new: int, old: int) -> float | None:
    if not is_dynamic(new, old):
        return new / old if old else 1.0
    times = new // old
    return float(times) if not is_dynamic(times) and identical(times * old, new) else None


def _nearest(x: Proxy, change: _Change, at: Proxy, mode: str, rounding: str) -> Proxy:
    if change.times and (mode, rounding) in _REPEATING:
        return b.repeat(x, change.axis, change.times, change.new)
    chosen = _ROUNDINGS[rounding](at, 0 if at.dtype is DType.F64 else _TIE)
    return pick_nearest(x, change.axis, chosen)


def _as_floats(x: Proxy) -> Proxy:
    if x.dtype is DType.BOOL:
        raise ModelError("bool cannot be interpolated; use mode='nearest'")
    return (
        x.widened() if x.dtype.is_float else x.cast(DType.F32 if x.dtype.bits < 32 else DType.F64)
    )


def _rounded_to(y: Proxy, dtype: DType) -> Proxy:
    return (b.apply(Op.ROUND, y) if y.dtype.is_float and dtype.is_integer else y).cast(dtype)


def _coordinate_type(x: Proxy, change: _Change, method: str, mode: str) -> DType:
    if method == "nearest":
        is_exact = mode == "align_corners" or (change.ratio and mode != _CROP)
        return DType.F64 if is_exact else DType.F32
    cancels = mode == "half_pixel_symmetric"  # it takes a small difference of large numbers
    return DType.F64 if cancels or x.dtype is DType.F64 else DType.F32


def _asymmetric(call: Call, scales: Sequence[Scale]) -> Proxy:
    """Upsample, and Resize in opset 10."""
    x, method = call.input(0), call.word("mode", ("nearest", "linear"), "nearest")
    y = x if method == "nearest" else _as_floats(x)
    for change in _by_scales(x, range(x.rank), scales):
        at = _coordinates(
            change, "asymmetric", _coordinate_type(x, change, method, "asymmetric"), ()
        )
        if method == "nearest":
            rounding = "ceil" if computed(Op.LT, DType.BOOL, change.scale, 1) else "floor"
            y = _nearest(y, change, at, "asymmetric", rounding)
        elif change.times != 1:
            y = interpolate(y, change.axis, at, LINEAR)
    return _rounded_to(y, x.dtype)


def _scales(call: Call, place: int) -> list[Scale]:
    return [x if isinstance(x, Formula) else float(x) for x in call.value(place).reshape(-1)]


@operator("Upsample")
def _upsample(call: Call) -> Proxy:
    scales = call.numbers("scales") if call.opset < 9 else _scales(call, 1)
    if any(not isinstance(scale, Formula) and scale < 1 for scale in scales):
        raise ModelError(f"the scales must be at least 1, not {scales}; Resize can shrink")
    return _asymmetric(call, scales)


def _changes(call: Call, x: Proxy) -> list[_Change]:
    axes = b.resolve_axes(call.ints("axes") if call.has("axes") else range(x.rank), x.rank)
    scales = _scales(call, 2) if call.has_input(2) and call.input(2).size else []
    sizes = call.integers(3) if call.has_input(3) and call.input(3).size else []
    if bool(scales) == bool(sizes):
        raise ModelError("it needs either scales or sizes")
    if scales:
        call.without_effect("keep_aspect_ratio_policy")
    return _by_scales(x, axes, scales) if scales else _by_sizes(call, x, axes, sizes)


def _crops(call: Call, mode: str, count: int) -> list[list[Proxy]]:
    """Each axis's start and end. They may be data, and mean nothing in other modes."""
    region = call.optional(1)
    if mode != _CROP:
        return [[]] * count
    if region is None or region.shape != (2 * count,):
        raise ModelError(f"{_CROP} needs a roi of {2 * count} numbers")
    return [[b.gather(region, b.constant(at + end)) for end in (0, count)] for at in range(count)]


def _is_whole(crop: Sequence[Proxy]) -> bool:
    return all(known_value(each) == end for end, each in enumerate(crop))


@operator("Resize")
def _resize(call: Call) -> Proxy:
    if call.opset < 11:
        return _asymmetric(call, _scales(call, 1))
    x, method = call.input(0), call.word("mode", ("nearest", "linear", "cubic"), "nearest")
    mode = call.word("coordinate_transformation_mode", _TRANSFORMATIONS, "half_pixel")
    rounding = call.word("nearest_mode", _ROUNDINGS, "round_prefer_floor")
    filter_ = {"cubic": cubic(call.real("cubic_coeff_a", -0.75))}.get(method, LINEAR)
    antialias, exclude = call.flag("antialias"), call.flag("exclude_outside")
    fill, changes = call.real("extrapolation_value", 0.0), _changes(call, x)
    y, beyond = x if method == "nearest" else _as_floats(x), []
    for change, crop in zip(changes, _crops(call, mode, len(changes)), strict=True):
        if change.times == 1 and _is_whole(crop):
            continue
        at = _coordinates(change, mode, _coordinate_type(x, change, method, mode), crop)
        if method == "nearest":
            y = _nearest(y, change, at, mode, rounding)
        else:
            stretch = change.stretch if antialias else None
            y = interpolate(y, change.axis, at, filter_, stretch, exclude)
        if crop:
            beyond.append((change.axis, (at < 0) | (at > b.constant(change.old - 1, at.dtype))))
    y = _rounded_to(y, x.dtype)
    for axis, outside in beyond:
        filler = _rounded_to(b.constant(fill), x.dtype)
        y = b.where(b.arrange(tabulated(outside), y.shape, [axis]), filler, y)
    return y
