"""Pools and convolutions over a sketch's inputs, with their channels first or last."""

from fusewright.graph import builder as b
from fusewright.ops.windows import Window, convolve


def windows(space, taps, stride=1, dilation=1, padding=None):
    """Each option is a number, or has one for each axis."""
    options = [x if isinstance(x, tuple) else [x] * len(space) for x in (taps, stride, dilation)]
    made = []
    for extent, count, step, gap in zip(space, *options, strict=True):
        reach = (count - 1) * gap
        ends = padding if isinstance(padding, tuple) else [padding] * 2
        before, after = (reach // 2 if end is None else end for end in ends)
        positions = (extent + before + after - reach - 1) // step + 1
        made.append(Window(count, step, gap, before, after, positions))
    return made


def channels_first(x):
    return b.transpose(x, [0, len(x.shape) - 1, *range(1, len(x.shape) - 1)])


def channels_last(x):
    return b.transpose(x, [0, *range(2, len(x.shape)), 1])


def depthwise(s, x, taps, *, multiplier=1, group=1, **options):
    """With weights that arrive at run time. `x` has its channels first."""
    each = windows(x.shape[2:], taps, **options)
    weights = s.input(x.shape[1] * multiplier, group, *(window.taps for window in each))
    return convolve(x, weights, each, x.shape[1] // group)
