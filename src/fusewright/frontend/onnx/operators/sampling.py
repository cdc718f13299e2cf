"""Operators that read images at coordinates that are data."""

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import Call, operator
from fusewright.frontend.onnx.operators.convolutions import filter_windows, with_bias
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops.regions import max_roi_pool, roi_align
from fusewright.ops.resampling import LINEAR, cubic
from fusewright.ops.sampling import Outside, convolve_deformed, grid_sample


@operator("GridSample")
def _grid_sample(call: Call) -> Proxy:
    prefix = "bi" if call.opset < 20 else ""
    filters = {f"{prefix}linear": LINEAR, "nearest": None, f"{prefix}cubic": cubic()}
    filter_ = call.choice("mode", filters, f"{prefix}linear")
    outside = call.choice("padding_mode", {each.value: each for each in Outside}, "zeros")
    return grid_sample(call.input(0), call.input(1), filter_, outside, call.flag("align_corners"))


@operator("DeformConv")
def _deform_conv(call: Call) -> Proxy:
    x, weights, offsets = b.of_one_type(*map(call.input, range(3)))
    windows = filter_windows(call, x, weights)
    groups = call.integer("group", 1), call.integer("offset_group", 1)
    y = convolve_deformed(x, weights, offsets, call.optional(4), windows, *groups)
    return with_bias(y, call.optional(3))


def _images_and_columns(call: Call, count: int) -> tuple[Proxy, list[Proxy]]:
    x, regions = b.of_one_type(call.input(0), call.input(1))
    if x.rank != 4 or not x.dtype.is_float or regions.shape[1:] != (count,):
        raise ModelError(f"it needs float images and [regions, {count}], not {x} and {regions}")
    return x, [b.gather(regions, b.constant(column), 1).widened() for column in range(count)]


def _checked_bins(bins: list[int]) -> list[int]:
    if len(bins) != 2 or min(bins) < 1:
        raise ModelError(f"the output's height and width must be positive, not {bins}")
    return bins


@operator("RoiAlign")
def _roi_align(call: Call) -> Proxy:
    (x, corners), chosen = _images_and_columns(call, 4), call.input(2)
    ratio, scale = call.integer("sampling_ratio", 0), call.real("spatial_scale", 1.0)
    if chosen.shape != corners[0].shape:
        raise ModelError(f"the batch indices {chosen} do not fit {corners[0].size} regions")
    if ratio < 0:
        raise ModelError(f"sampling_ratio cannot be {ratio}")
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    default = "half_pixel" if call.opset >= 16 else "output_half_pixel"
    shift = call.choice("coordinate_transformation_mode", shifts, default)
    left, top, right, bottom = (each * scale - shift for each in corners)
    sizes = [size if shift else b.maximum(size, 1) for size in (bottom - top, right - left)]
    bins = _checked_bins([call.integer("output_height", 1), call.integer("output_width", 1)])
    op = call.choice("mode", {"avg": Op.ADD, "max": Op.MAX}, "avg")
    return roi_align(b.gather(x, chosen).widened(), [top, left], sizes, bins, ratio, op).cast(
        x.dtype
    )


@operator("MaxRoiPool")
def _max_roi_pool(call: Call) -> Proxy:
    x, (chosen, *corners) = _images_and_columns(call, 5)
    scaled = (each * call.real("spatial_scale", 1.0) for each in corners)
    left, top, right, bottom = (
        b.where(at < 0, b.ceil(at - 0.5), b.floor(at + 0.5)) for at in scaled
    )
    sizes = [b.maximum(size + 1, 1) for size in (bottom - top, right - left)]
    bins = _checked_bins(call.ints("pooled_shape"))
    return max_roi_pool(b.gather(x, chosen.cast(DType.I64)), [top, left], sizes, bins)
