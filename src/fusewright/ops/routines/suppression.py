"""Non-maximum suppression: a warp for each class takes its boxes in order of their scores.

Each lane holds one candidate, and tries it against all that are kept so far. Then the warp settles
its candidates among themselves. A CPU's warp has one lane, which leaves the usual algorithm.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fusewright import language as lang
from fusewright.core.dtypes import Array, DType
from fusewright.graph.builder import Proxy
from fusewright.graph.nodes import Shape
from fusewright.ops.routines.launch import launch
from fusewright.target.chip import Chip


def suppress(
    order: Proxy, candidates: Proxy, corners: Proxy, threshold: Proxy, most: int
) -> tuple[Proxy, Proxy]:
    """The boxes that are kept, as [batches, classes, most] with zeros at the end, and how many.

    `order` is [batches, classes, boxes], of which the first `candidates` of each class compete, and
    `candidates` also holds the limit for a class. `corners` has each box's two least coordinates
    and then its two greatest.
    """
    classes = order.shape[:2]
    results = [
        (DType.I32, (*classes, most)),
        (DType.I32, classes),
        (DType.F32, (*classes, most, 4)),
    ]
    arguments = [order, candidates, corners, threshold]
    meaning = partial(_meaning, most=most)
    kept, counts, _ = launch(suppress_boxes, _warp_for_each_class, arguments, results, (), meaning)
    return kept, counts


def _warp_for_each_class(chip: Chip, shape: Shape) -> tuple[int, int]:
    return shape[0] * shape[1], chip.lanes


def _overlaps(a: Sequence[Any], b: Sequence[Any], threshold: Any, on: Any = lang) -> Any:
    """`on` is `lang` or NumPy. A box that has no area, or a NaN, overlaps nothing."""
    height, width = (on.minimum(a[n + 2], b[n + 2]) - on.maximum(a[n], b[n]) for n in range(2))
    one, other = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    shared = height * width
    return (height > 0) & (width > 0) & (shared / (one + other - shared) > threshold)


def suppress_boxes(
    order: lang.Tensor,
    candidates: lang.Tensor,
    corners: lang.Tensor,
    threshold: lang.Tensor,
    kept: lang.Tensor,
    counts: lang.Tensor,
    kept_corners: lang.Tensor,
) -> None:
    lanes, lane, overlap = lang.chip().lanes, lang.thread(), threshold[0]
    batch, kind = lang.block() // order.shape[1], lang.block() % order.shape[1]
    end, limit = candidates[batch, kind, 0], candidates[batch, kind, 1]
    first = count = lang.literal(0, lang.int32)
    while first < end and count < limit:
        box = order[batch, kind, min(first + lane, end - 1)]
        own = [corners[batch, box, n] for n in range(4)]
        survives, earlier = first + lane < end, lang.literal(0, lang.int32)
        while survives and earlier < count:
            survives = ~_overlaps(
                own, [kept_corners[batch, kind, earlier, n] for n in range(4)], overlap
            )
            earlier += 1
        place = count
        for turn in range(lanes):
            is_kept = lang.lane_read(survives.to(lang.int32), turn)
            rival = [lang.lane_read(each, turn) for each in own]
            survives &= ~((is_kept > 0) & (turn < lane) & _overlaps(own, rival, overlap))
            place += lang.select(turn < lane, is_kept, 0)
            count += is_kept
        if survives and place < limit:
            kept[batch, kind, place] = box
            for n in lang.unrolled(4):
                kept_corners[batch, kind, place, n] = own[n]
        lang.barrier(warp_only=True)
        first += lanes
    count = min(count, limit)
    for spare in range(count + lane, kept.shape[2], lanes):
        kept[batch, kind, spare] = 0
    if lane == 0:
        counts[batch, kind] = count


def _meaning(
    order: Array, candidates: Array, corners: Array, threshold: Array, most: int
) -> tuple[Array, Array]:
    kept, counts = np.zeros((*order.shape[:2], most), np.int32), np.zeros(order.shape[:2], np.int32)
    for at in np.ndindex(counts.shape):
        end, limit = candidates[at]
        left, boxes = order[at][:end], corners[at[0]].T
        while left.size and counts[at] < limit:
            kept[(*at, counts[at])], left, best = left[0], left[1:], boxes[:, left[0]]
            left = left[~_overlaps([*boxes[:, left]], [*best], threshold, np)]
            counts[at] += 1
    return kept, counts
