"""The rules for shapes and axis numbers."""

from collections.abc import Sequence

from fusewright.core.extents import NeedsSizes, dimensions_in, is_dynamic, same
from fusewright.core.index import Index
from fusewright.errors import ModelError
from fusewright.graph.nodes import Shape


def extents_of(shape: Sequence[int]) -> tuple[Index, ...]:
    if any(extent < 0 for extent in shape):
        raise ModelError(f"the shape {list(shape)} has a negative extent")
    for extent in filter(is_dynamic, shape):
        if not extent:  # what is empty must be known to be
            raise NeedsSizes(dimensions_in(Index.of(extent)))
    return tuple(map(Index.of, shape))


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether shapes that have to be equal are. Run-time extents are then assumed to stay so."""
    return len(a) == len(b) and all(map(same, a, b))


def resolve_axis(axis: int, rank: int) -> int:
    """An axis counted from the front; a negative one counts from the back."""
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def resolve_axes(axes: Sequence[int], rank: int) -> list[int]:
    resolved = [resolve_axis(axis, rank) for axis in axes]
    if len(set(resolved)) < len(resolved):
        raise ModelError(f"the axes {list(axes)} name one axis twice")
    return resolved


def with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _unified(extents: set[int]) -> set[int]:
    """One of them, if they are equal at run time but for some that are 1 there."""
    ordered = sorted(extents, key=lambda extent: (Index.of(extent).bounds[1], str(extent)))
    if all(same(ordered[0], other) for other in ordered):
        return {ordered[0]}
    longer = {extent for extent in ordered if not same(extent, 1)}
    return extents if len(longer) == len(extents) else _unified(longer)


def common_shape(*shapes: Shape) -> Shape:
    """What shapes broadcast to."""
    result = []
    for place in range(-max(map(len, shapes)), 0):
        extents = {shape[place] for shape in shapes if len(shape) >= -place} - {1}
        if len(extents) > 1 and is_dynamic(*extents):
            extents = _unified(extents)
        if len(extents) > 1:
            listed = " and ".join(str(list(shape)) for shape in shapes)
            raise ModelError(f"the shapes {listed} do not broadcast")
        result.append(extents.pop() if extents else 1)
    return tuple(result)
