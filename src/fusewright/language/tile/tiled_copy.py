"""Copies between tensors: by one thread, or shared out among a block's by a thread/value layout."""

from __future__ import annotations

import math
from enum import Enum

from fusewright.core.algebra import composition, raked_product, right_inverse, zipped_divide
from fusewright.core.layout import Layout, make_layout
from fusewright.language.control import when
from fusewright.language.copies import Transfer, copy_async
from fusewright.language.indices import thread_index
from fusewright.language.tile.access import ArrayView, Predicate, passes, runs
from fusewright.language.tile.tensor import Tensor
from fusewright.language.tracer import current, error
from fusewright.language.values import Value, select


class CopyAtom(Enum):
    VECTOR = "vector"  # loads and stores, as wide as is provable
    ASYNC = "async"  # each thread's own copies from global to shared memory, which it awaits
    TILE = "tile"  # TMA's, or gfx1250's tensor copies, which only a `Pipeline` can start

    def __repr__(self) -> str:
        return self.value


def copy(
    source: Tensor,
    destination: Tensor,
    *,
    where: Predicate = True,
    atom: CopyAtom = CopyAtom.VECTOR,
) -> None:
    """This thread copies a view. What lies outside the source, or fails `where`, becomes 0."""
    if source.size != destination.size or source.dtype is not destination.dtype:
        raise error(f"{source} cannot be copied to {destination}: their sizes or types differ")
    if atom is CopyAtom.VECTOR:
        destination.store(source.load(where=where))
    elif atom is CopyAtom.ASYNC:
        _start_copy(source.place, destination.place, where)
    else:
        raise error(f"a thread copies by CopyAtom.VECTOR or CopyAtom.ASYNC, not by {atom}")


def _start_copy(source: ArrayView, destination: ArrayView, where: Predicate) -> None:
    chip, size = current().chip, source.array.dtype.bytes
    refusal = f"{source.view.layout} cannot be copied asynchronously"
    if not chip.async_copy or chip.async_copy_in_order:
        raise error(f"{refusal}: {chip.name} has no such copies to addresses of a thread's choice")
    cuts, _ = runs([source, destination], max(max(chip.async_copy_bytes) // size, 1))
    if any(len(run.elements) * size not in chip.async_copy_bytes for run in cuts):
        least = min(chip.async_copy_bytes)
        raise error(f"{refusal}: it is not made of aligned runs of {least} bytes or more")
    if isinstance(where, Value) and where.width > 1:
        raise error("an asynchronous copy takes one predicate: cut a range to give it an edge")
    for run in cuts:
        if (has_room := passes(run.checks[1])) is not False:
            valid, count = passes(run.checks[0], where), len(run.elements)
            start = select(valid, source.address(run.offsets[0]), 0)
            to = destination.address(run.offsets[1])
            with when(has_room):
                copy_async(Transfer(destination.array, to, source.array, start, count), valid)


class TiledCopy:
    """`threads` numbers the places of a grid, and at each a thread has a patch like `values`.

    `layout_tv` maps `(thread, value)` to an index in the `tile` that they cover together.
    """

    def __init__(self, threads: Layout, values: Layout, atom: CopyAtom = CopyAtom.VECTOR) -> None:
        for layout in (threads, values):
            if not isinstance(layout, Layout) or right_inverse(layout).size != layout.size:
                raise error(f"{layout} is not a layout that numbers its coordinates 0, 1, 2, ...")
        owners = raked_product(threads, values)
        self.layout_tv = composition(right_inverse(owners), Layout((threads.size, values.size)))
        self.tile, self.atom = tuple(mode.size for mode in owners.modes), atom

    @staticmethod
    def along(tensor: Tensor, atom: CopyAtom = CopyAtom.VECTOR) -> TiledCopy:
        """The one that suits a tile in memory: neighbouring threads have neighbouring vectors."""
        sizes, fast, threads = extents(tensor), contiguous_mode(tensor), current().threads
        width = math.gcd(max(current().chip.vector_bytes // tensor.dtype.bytes, 1), sizes[fast])
        if len(sizes) == 1:
            return TiledCopy(Layout((threads,)), Layout((width,)), atom)
        along = math.gcd(sizes[fast] // width, threads & -threads)
        slow = max((n for n in range(len(sizes)) if n != fast), key=sizes.__getitem__)
        shape, stride, values = [1] * len(sizes), [0] * len(sizes), [1] * len(sizes)
        shape[fast], stride[fast], values[fast] = along, 1, width
        shape[slow], stride[slow] = min(threads // along, sizes[slow]), along
        return TiledCopy(Layout(tuple(shape), tuple(stride)), Layout(tuple(values)), atom)

    def partition(self, tensor: Tensor) -> Tensor:
        """This thread's part: `(value, repeats along mode 0, repeats along mode 1, ...)`."""
        count, thread = self.layout_tv.modes[0].size, thread_index()
        if count > current().threads:
            raise error(f"this copy needs {count} threads, and the block has {current().threads}")

        def share_out(layout: Layout) -> Layout:
            tile, rest = zipped_divide(layout, self.tile).modes
            return make_layout(*composition(tile, self.layout_tv).modes, *rest.modes)

        shares = tensor.rearranged(share_out)
        part: Tensor = shares[(thread % count, *[None] * (len(shares.shape) - 1))]
        return part.limited(thread, count)

    def copy(self, source: Tensor, destination: Tensor, *, where: Predicate = True) -> None:
        """The block copies a tile, each thread its partition."""
        if extents(source) != extents(destination):
            raise error(f"{source} cannot be copied to {destination}: their shapes differ")
        copy(self.partition(source), self.partition(destination), where=where, atom=self.atom)


def extents(tensor: Tensor) -> tuple[int, ...]:
    if not isinstance(tensor, Tensor):
        raise error(f"expected a tensor, got a {type(tensor).__name__}")
    return tuple(mode.size for mode in tensor.layout.modes)


def contiguous_mode(tensor: Tensor) -> int:
    """The mode along which neighbours are closest in memory; of equals, the last."""
    steps = [abs(mode(1)) if mode.size > 1 else 0 for mode in tensor.layout.modes]
    return min(reversed(range(len(steps))), key=lambda n: steps[n] or math.inf)
