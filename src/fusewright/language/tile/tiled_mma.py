"""A block's matrix product, from an atom and a layout of warps."""

from __future__ import annotations

import math

from fusewright.core.algebra import right_inverse
from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.core.layout import Layout
from fusewright.core.scalar import Op
from fusewright.kernel.atom import MmaAtom, WgmmaAtom
from fusewright.language.matrices import SharedOperand, WgmmaProduct, await_wgmma, mma, wgmma
from fusewright.language.threads import lane_reduce
from fusewright.language.tile.access import Registers
from fusewright.language.tile.operands import load_together, shared_operand
from fusewright.language.tile.partitions import Arrangement, Side
from fusewright.language.tile.results import Results
from fusewright.language.tile.tensor import Tensor, register_tensor
from fusewright.language.tile.tiled_copy import extents
from fusewright.language.tile.views import at_users_line
from fusewright.language.tracer import current, error
from fusewright.language.values import Value, fold, join, spread


class TiledMma:
    """`C += A @ B.T` by the whole block, where A is `(m, k)`, B is `(n, k)` and C is `(m, n)`.

    Given a type, or one for each operand, it takes the chip's best atom for them. `warps` is the
    grid of warps along `m` and `n`. Partitions and fragments are `(value, atom, atom)`.
    """

    def __init__(
        self,
        atom: MmaAtom | WgmmaAtom | DType | tuple[DType, DType],
        warps: Layout | tuple[int, int] | None = None,
    ) -> None:
        trace = current()
        count = trace.threads // trace.chip.lanes
        with at_users_line():
            grid = warps if warps is None or isinstance(warps, Layout) else Layout(warps)
        if grid and (len(grid.modes) != 2 or not grid.size == right_inverse(grid).size == count):
            raise error(f"{grid} is not a grid of two modes that numbers the block's {count} warps")
        self._is_named = isinstance(atom, MmaAtom | WgmmaAtom)
        if not isinstance(atom, MmaAtom | WgmmaAtom):
            atom = _best_atom(atom if isinstance(atom, tuple) else (atom, atom), grid)
        if atom not in (*trace.chip.atoms, *trace.chip.group_atoms):
            raise error(f"{trace.chip.name} has no {atom.name}")
        grid = grid or _default_grid(atom, count)
        if isinstance(atom, WgmmaAtom) and not _forms_groups(atom, grid):
            raise error(f"{atom.name} needs runs of {atom.warps} warps along m, unlike {grid}")
        self.atom, self.warps = atom, grid
        self._warp_atom = atom.warp if isinstance(atom, WgmmaAtom) else atom
        self._arrangement = Arrangement(self._warp_atom, grid)
        self._results = Results(self._arrangement)

    @property
    def is_asynchronous(self) -> bool:
        """Whether `gemm` may still be reading its operands until `wait`."""
        return isinstance(self.atom, WgmmaAtom)

    def partition_A(self, tile: Tensor) -> Tensor:
        return self._arrangement.partition(Side.A, tile)

    def partition_B(self, tile: Tensor) -> Tensor:
        return self._arrangement.partition(Side.B, tile)

    def partition_C(self, tile: Tensor) -> Tensor:
        return self._arrangement.partition(Side.C, tile)

    def make_fragment_A(self, shape: tuple[int, int]) -> Tensor:
        """Registers for this thread's part of a tile of that shape."""
        dtype = self._warp_atom.operands[0]
        return register_tensor(dtype, self._arrangement.fragment_shape(Side.A, shape))

    def make_fragment_B(self, shape: tuple[int, int]) -> Tensor:
        dtype = self._warp_atom.operands[1]
        return register_tensor(dtype, self._arrangement.fragment_shape(Side.B, shape))

    def make_fragment_C(self, shape: tuple[int, int]) -> Tensor:
        """An accumulator of zeros."""
        count, bands, atoms = sizes = self._arrangement.fragment_shape(Side.C, shape)
        # A group's instruction updates a whole band of rows in place.
        chunk = count * atoms if self.is_asynchronous else count
        registers = Registers(self._warp_atom.accumulator, math.prod(sizes), chunk)
        return Tensor(registers, Layout((count, bands, atoms), (1, count * atoms, count)))

    def load_A(self, tile: Tensor) -> Value:
        """`partition_A(tile).load()`, by matrix loads where they apply. Whole warps take part."""
        return load_together(self.partition_A(tile))

    def load_B(self, tile: Tensor) -> Value:
        return load_together(self.partition_B(tile))

    def gemm(self, c: Tensor, a: Tensor, b: Tensor, *, accumulate: bool = True) -> None:
        """Adds `a @ b.T` to an accumulator, or sets it. An operand is a tile or a fragment."""
        parts = [self._operand(side, each) for side, each in ((Side.A, a), (Side.B, b))]
        (_, bands, steps), (_, atoms, other_steps) = map(extents, parts)
        shape = self._warp_atom.c.modes[1].size, bands, atoms
        if steps != other_steps:
            depths = [n * self._warp_atom.k for n in (steps, other_steps)]
            raise error(f"A is {depths[0]} deep, and B is {depths[1]}")
        dtype = self._warp_atom.accumulator
        if extents(c) != shape or not isinstance(c.array, Registers) or c.dtype is not dtype:
            raise error(f"this product needs a fragment of C of {dtype} and {shape}, not {c}")
        if isinstance(self.atom, WgmmaAtom):
            products = self._group_products(self.atom, c, a, b, parts[0], accumulate)
            if not isinstance(products, str):
                wgmma(self.atom, products)
                return
            if self._is_named:
                raise error(f"{self.atom.name} cannot do this product: {products}")
            await_wgmma()
        self._multiply_by_warps(c, *parts, accumulate=accumulate)

    def wait(self, pending: int = 0) -> None:
        """Waits for all but the latest `pending` products."""
        if self.is_asynchronous:
            await_wgmma(pending)

    def store(self, results: Value | Tensor, destination: Tensor) -> None:
        """Moves an accumulator, or a vector in its order, to a whole tile or a fragment of A."""
        values = results.load() if isinstance(results, Tensor) else results
        values = spread(values, destination.dtype, values.width)
        if isinstance(destination.array, Registers):
            self._results.to_operand(values, self._operand(Side.A, destination))
        else:
            self._results.to_memory(values, destination)

    def reduce_rows(self, op: Op, c: Tensor) -> Value:
        """Combines each whole row of an accumulator, and gives those of this thread's rows."""
        atom, numbers = self._warp_atom, self._row_numbers(c)
        rows = [atom.c(lane, 0) % atom.m for lane in range(current().chip.lanes)]
        lanes = rows.count(0)
        if self._arrangement.counts[1] != 1 or any(rows[:lanes]):
            raise error("rows are reduced only if neighbouring lanes of one warp have all of each")
        values = c.load()
        picks = (
            [n for n, at in enumerate(numbers) if at == row] for row in range(max(numbers) + 1)
        )
        return join([lane_reduce(op, fold(op, values[each]), lanes) for each in picks])

    def broadcast_rows(self, rows: Value, c: Tensor) -> Value:
        """A value for each of this thread's rows, repeated to match an accumulator's elements."""
        numbers = self._row_numbers(c)
        return spread(rows, rows.dtype, max(numbers) + 1)[numbers]

    def _row_numbers(self, c: Tensor) -> list[int]:
        atom, sizes = self._warp_atom, extents(c)
        rows = [atom.c(0, n) % atom.m for n in range(atom.c.modes[1].size)]
        if len(sizes) != 3 or sizes[0] != len(rows):
            raise error(f"{c} is not a fragment of C")
        distinct = sorted(set(rows))
        return [
            distinct.index(row) + band * len(distinct)
            for _ in range(sizes[2])
            for band in range(sizes[1])
            for row in rows
        ]

    def _operand(self, side: Side, operand: Tensor) -> Tensor:
        atom, sizes = self._warp_atom, extents(operand)
        layout, dtype = (atom.a, atom.operands[0]) if side is Side.A else (atom.b, atom.operands[1])
        if operand.dtype is not dtype:
            raise error(f"{side.value} of {self.atom.name} is {dtype}, not {operand.dtype}")
        if len(sizes) == 2 and not isinstance(operand.array, Registers):
            return self._arrangement.partition(side, operand)
        if len(sizes) != 3 or sizes[0] != layout.modes[1].size:
            raise error(f"{operand} is neither a tile nor a fragment of {side.value}")
        return operand

    def _multiply_by_warps(self, c: Tensor, a: Tensor, b: Tensor, *, accumulate: bool) -> None:
        _, bands, atoms = extents(c)
        places = [(m, n) for m in range(bands) for n in range(atoms)]
        sums = {(m, n): c[:, m, n].load() if accumulate else 0.0 for m, n in places}
        for step in range(extents(a)[2]):
            lefts, rights = _fragments(a[:, :, step]), _fragments(b[:, :, step])
            for m, n in places:
                sums[m, n] = mma(self._warp_atom, lefts[m], rights[n], sums[m, n])
        for (m, n), total in sums.items():
            c[:, m, n] = total

    def _group_products(
        self, atom: WgmmaAtom, c: Tensor, a: Tensor, b: Tensor, part: Tensor, accumulate: bool
    ) -> list[WgmmaProduct] | str:
        """The instructions of a product, or why there are none."""
        warp, (count, _, atoms), registers = atom.warp, extents(c), c.array
        assert isinstance(registers, Registers)
        columns, (down, across) = atoms * warp.n, self._arrangement.position()
        is_whole = registers.size == c.size and registers.chunk == count * atoms
        if columns not in atom.widths or not is_whole:
            return f"a warp needs a whole fragment of at most {atom.widths[-1]} columns"
        products = []
        for step in range(extents(part)[2]):
            right = self._in_place(atom, b, across * columns, step)
            if right is None:
                return "B must be a tile in shared memory, swizzled in rows of 128 bytes"
            for band, variable in enumerate(registers.variables):
                first = (down // atom.warps * atom.warps + band * self.warps.modes[0].size) * warp.m
                left = self._in_place(atom, a, first, step)
                products.append((variable, left or part[:, band, step], right, step))
        return [
            WgmmaProduct(
                variable,
                left if isinstance(left, SharedOperand) else _fragments(left)[0],
                right,
                overwrites=not (accumulate or step),
            )
            for variable, left, right, step in products
        ]

    def _in_place(
        self, atom: WgmmaAtom, tile: Tensor, first: Index, step: int
    ) -> SharedOperand | None:
        if len(extents(tile)) != 2:
            return None
        depth = atom.warp.k
        return shared_operand(tile, first, step * depth, depth, transposes=atom.transposes)


def _fragments(part: Tensor) -> list[Value]:
    """The vector of each atom."""
    values = part.load() if isinstance(part.array, Registers) else load_together(part)
    count = extents(part)[0]
    return [values[first : first + count] for first in range(0, values.width, count)]


def _best_atom(operands: tuple[DType, DType], grid: Layout | None) -> MmaAtom | WgmmaAtom:
    trace = current()
    for group in trace.chip.group_atoms:
        chosen = grid or _default_grid(group, trace.threads // trace.chip.lanes)
        if group.warp.operands == operands and _forms_groups(group, chosen):
            return group
    atoms = [atom for atom in trace.chip.atoms if atom.operands == operands]
    if not atoms:
        names = " and ".join(map(str, dict.fromkeys(operands)))
        raise error(f"{trace.chip.name} has no matrix instruction for {names}")
    return min(atoms, key=lambda atom: (atom.m, -atom.k))


def _default_grid(atom: MmaAtom | WgmmaAtom, count: int) -> Layout:
    """Groups share B as it is. Single warps load least when their grid is about square."""
    if isinstance(atom, WgmmaAtom):
        return Layout((count, 1))
    down = max(n for n in range(1, math.isqrt(count) + 1) if count % n == 0)
    return Layout((down, count // down))


def _forms_groups(atom: WgmmaAtom, grid: Layout) -> bool:
    down = grid.modes[0]
    return down.size % atom.warps == 0 and all(down(n) == n for n in range(atom.warps))
