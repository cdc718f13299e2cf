"""A block's matrix product, from an atom and a layout of warps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fusewright.core.algebra import right_inverse
from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.core.layout import Layout
from fusewright.core.scalar import Op
from fusewright.kernel import ir
from fusewright.kernel.atom import MmaAtom, ScaledAtom, WgmmaAtom, fma_atom
from fusewright.kernel.regrouping import RegroupedAtom
from fusewright.language.indices import IndexEmitter, thread_index
from fusewright.language.matrices import await_wgmma, mma, scaled_mma, wgmma
from fusewright.language.threads import lane, lane_read, lane_reduce
from fusewright.language.tile.access import Registers
from fusewright.language.tile.block_scales import BlockScales, in_bytes
from fusewright.language.tile.operands import Fragments, Tile
from fusewright.language.tile.outer_products import add_outer_products
from fusewright.language.tile.partitions import Partition
from fusewright.language.tile.results import Epilogue, FragmentShape, Results, patch_columns
from fusewright.language.tile.tensor import Tensor, register_tensor
from fusewright.language.tile.tf32 import to_tf32
from fusewright.language.tile.tiled_copy import extents
from fusewright.language.tracer import current, error, expect, require
from fusewright.language.values import Value, compute, fold, join, spread
from fusewright.target.chip import Family

_Atom = MmaAtom | WgmmaAtom | ScaledAtom


class TiledMma:
    """`C += A @ B.T` by the whole block, where A is `(m, k)`, B is `(n, k)` and C is `(m, n)`.

    Given a type, or one for each operand, it takes the chip's best atom for them. `warps` is the
    grid of warps along `m` and `n`. Partitions and fragments are `(value, atom, atom)`.
    """

    def __init__(
        self,
        atom: _Atom | DType | tuple[DType, DType],
        warps: Layout | tuple[int, int] | None = None,
    ) -> None:
        trace = current()
        count = trace.threads // trace.chip.lanes
        grid = warps if warps is None or isinstance(warps, Layout) else Layout(warps)
        if grid and (len(grid.modes) != 2 or not grid.size == right_inverse(grid).size == count):
            raise error(f"{grid} is not a grid of two modes that numbers the block's {count} warps")
        self._is_named = isinstance(atom, _Atom)
        if not isinstance(atom, _Atom):
            atom = _best_atom(atom if isinstance(atom, tuple) else (atom, atom), grid)
        offered = *trace.chip.atoms, *trace.chip.group_atoms, *trace.chip.scaled_atoms
        real = atom.instruction if isinstance(atom, RegroupedAtom) else atom
        require(atom.warp.is_fma or real in offered, atom.name)
        grid = grid or _default_grid(atom, count)
        if isinstance(atom, WgmmaAtom) and not _forms_groups(atom, grid):
            raise error(f"{atom.name} needs runs of {atom.warps} warps along m, unlike {grid}")
        self.atom, self.warps = atom, grid
        self._warp_atom, self._real = atom.warp, real.warp
        self._together: list[ir.Wgmma] | None = None
        self._exchanged = None  # the instruction that takes B first, and so gives the transpose
        if isinstance(real, MmaAtom) and real.warp is not real:
            alike = (each for each in trace.chip.atoms if (each.m, each.k) == (real.m, real.k))
            self._exchanged = next(each for each in alike if each.operands == real.operands[::-1])
        seen = [in_bytes(atom, n) if isinstance(atom, ScaledAtom) else atom.warp for n in (0, 1)]
        self._a, self._b, self._c = map(Partition, "ABC", [*seen, atom.warp], [grid] * 3)
        self._results = Results(self._a, self._b, self._c)

    @staticmethod
    def scratch_bytes(atom: _Atom, columns: int = 256) -> int:
        """The shared memory that each warp needs for each accumulator that it stores."""
        dtype = atom.warp.accumulator
        return atom.warp.m * min(patch_columns(dtype), columns) * dtype.bytes

    @property
    def is_asynchronous(self) -> bool:
        """Whether `gemm` may still be reading its operands until `wait`."""
        return isinstance(self.atom, WgmmaAtom)

    def partition_A(self, tile: Tensor) -> Tensor:
        return self._a.of(tile)

    def partition_B(self, tile: Tensor) -> Tensor:
        return self._b.of(tile)

    def partition_C(self, tile: Tensor) -> Tensor:
        return self._c.of(tile)

    def make_fragment_A(self, shape: tuple[int, int]) -> Tensor:
        """Registers for this thread's part of a tile of that shape."""
        return register_tensor(self._warp_atom.operands[0], self._a.fragment_shape(shape))

    def make_fragment_B(self, shape: tuple[int, int]) -> Tensor:
        return register_tensor(self._warp_atom.operands[1], self._b.fragment_shape(shape))

    def make_fragment_C(self, shape: tuple[int, int], dtype: DType | None = None) -> Tensor:
        """An accumulator of zeros. One of another type can take scaled partial sums."""
        count, bands, atoms = sizes = self._c.fragment_shape(shape)
        # wgmma updates a whole band of rows in place. On AMD a variable takes adjacent registers.
        chunk = count if current().chip.family is Family.AMD else count * atoms
        registers = Registers(dtype or self._warp_atom.accumulator, math.prod(sizes), chunk)
        return Tensor(registers, Layout((count, bands, atoms), (1, count * atoms, count)))

    def load_A(self, tile: Tensor) -> Value:
        """`partition_A(tile).load()`, by ldmatrix where it applies. Whole warps take part."""
        return Fragments(self._a, tile).load_all()

    def load_B(self, tile: Tensor) -> Value:
        return Fragments(self._b, tile).load_all()

    def gemm(
        self,
        c: Tensor,
        a: Tile | Value,
        b: Tile,
        *,
        accumulate: bool = True,
        start: int = 0,
        depth: int | None = None,
        unrolled: bool = False,
        scales: tuple[Tile | None, Tile | None] = (None, None),
    ) -> None:
        """Adds `a @ b.T` to an accumulator, or sets it. An operand is a tile or a fragment.

        A may also be a vector of results. The sum is over the columns from `start` to `depth`,
        in whole instructions. Multiply-adds that are `unrolled` take more code and registers.
        A scaled atom takes each operand's `scales`, with a byte for each block of a row.
        """
        atom = self._warp_atom
        if not isinstance(self.atom, ScaledAtom) and any(each is not None for each in scales):
            raise error(f"{self.atom.name} takes no scales")
        for side, operand, dtype in zip("AB", (a, b), atom.operands, strict=True):
            if (given := getattr(operand, "dtype", dtype)) is not dtype:
                raise error(f"{side} of {self.atom.name} is {dtype}, not {given}")
        a = self._results.as_operand(a, self._shape_of(c)[1]) if isinstance(a, Value) else a
        left, right = Fragments(self._a, a), Fragments(self._b, b)
        if left.steps != right.steps:
            raise error(f"A is {left.steps * atom.k} deep, and B is {right.steps * atom.k}")
        shape, dtype = (atom.c.modes[1].size, left.count, right.count), atom.accumulator
        if extents(c) != shape or not isinstance(c.array, Registers) or c.dtype is not dtype:
            raise error(f"this product needs a fragment of C of {dtype} and {shape}, not {c}")
        end = left.steps if depth is None else min(left.steps, -(-depth // atom.k))
        steps = range(start // atom.k, end)
        with IndexEmitter.current().scope():
            if isinstance(self.atom, WgmmaAtom):
                why = self._multiply_by_groups(self.atom, c, left, right, steps, accumulate)
                if why is None:
                    return
                if self._is_named:
                    raise error(f"{self.atom.name} cannot do this product: {why}")
                await_wgmma()
            if not accumulate:
                c.store(0)
            if atom.is_fma:
                add_outer_products(atom, c, left, right, steps, unrolled)
            elif isinstance(self.atom, ScaledAtom):
                self._multiply_scaled(self.atom, c, left, right, steps, scales)
            else:
                self._multiply_by_warps(c, left, right, steps)

    @contextmanager
    def together(self) -> Iterator[None]:
        """The products inside start at its end, and count as one for `wait`."""
        products = self._together = list[ir.Wgmma]()
        yield
        self._together = None
        if products and isinstance(self.atom, WgmmaAtom):
            wgmma(self.atom, products)

    def wait(self, pending: int = 0) -> None:
        """Waits for all but the latest `pending` products."""
        if self.is_asynchronous:
            await_wgmma(pending)

    def settle(self, c: Tensor) -> None:
        """Says that a long sum is complete. Multiply-adds are faster for it.

        ptxas would keep their sums in the registers of the vectors that store them, each in the
        bank of its own element of B. It sees through a plain copy, but not an addition.
        """
        if self._warp_atom.is_fma and c.dtype is DType.F32:
            c.store(c.load() + 0)

    def store(
        self,
        results: Value | Tensor | Sequence[Tensor],
        destination: Tensor | Epilogue | Callable[..., None],
        *,
        rows: Sequence[Value] = (),
    ) -> None:
        """Moves an accumulator, or a vector in its order, to a whole tile or a fragment of A.

        Or gives an epilogue some accumulators, and then `rows`, which have a value for each row.
        """
        if not isinstance(destination, Tensor):
            matrices = results if isinstance(results, Sequence) else [results]
            kinds = {(self._shape_of(each), each.dtype) for each in matrices}
            epilogue = Epilogue.of(destination) if callable(destination) else destination
            if len(kinds) != 1 or not isinstance(epilogue, Epilogue):
                raise error("results go to a tensor, or accumulators of one kind to a function")
            loaded = [each.load() for each in matrices if isinstance(each, Tensor)]
            self._results.to_epilogue(loaded, rows, kinds.pop()[0], epilogue)
            return
        values = results.load() if isinstance(results, Tensor) else expect(results, Value)
        values = spread(values, destination.dtype, values.width)
        if isinstance(destination.array, Registers):
            Fragments(self._a, destination)  # raises unless it is a fragment of A
            self._results.to_fragment(values, destination)
        else:
            self._results.to_memory(values, destination)

    def prefetch(self, c: Tensor, epilogue: Epilogue) -> None:
        """Lets an epilogue start the first loads that it will need when `c` is stored."""
        self._results.prefetch(self._shape_of(c), epilogue, c.dtype)

    def place(self, c: Tensor, number: int) -> tuple[Index, Index]:
        """The row and the column, in the block's tile, of an accumulator's nth element."""
        count, bands, atoms = self._shape_of(c)
        row, column = self._c.place(thread_index() % current().chip.lanes, number % count)
        across, down = divmod(number // count, bands)
        return self._a.first(bands, down) + row, self._b.first(atoms, across) + column

    def reduce_rows(self, op: Op, c: Tensor, *, lanes: bool = True) -> Value:
        """Combines each whole row of an accumulator, and gives those of this thread's rows.

        Without `lanes` it combines only this thread's part, and `reduce_lanes` does the rest.
        """
        numbers, values = self._row_numbers(c), c.load()
        picks = (
            [n for n, at in enumerate(numbers) if at == row] for row in range(max(numbers) + 1)
        )
        own = join([fold(op, values[each]) for each in picks])
        return self.reduce_lanes(op, own) if lanes else own

    def reduce_lanes(self, op: Op, rows: Value) -> Value:
        """Combines the values of all the lanes that share each of this thread's rows."""
        if self._c.counts[1] != 1:
            raise error("rows are reduced only if one warp has all of each")
        atom, distances = self._warp_atom, range(current().chip.lanes.bit_length() - 1)
        partners = [1 << n for n in distances if atom.c(1 << n, 0) % atom.m == 0]
        if partners[-1] == 1 << len(partners) - 1:
            return join([lane_reduce(op, each, 2 * partners[-1]) for each in rows])
        for distance in partners:
            rows = compute(op, rows, lane_read(rows, lane() ^ distance))
        return rows

    def broadcast_rows(self, rows: Value, c: Tensor) -> Value:
        """A value for each of this thread's rows, repeated to match an accumulator's elements."""
        numbers = self._row_numbers(c)
        return spread(rows, rows.dtype, max(numbers) + 1)[numbers]

    def _shape_of(self, c: Tensor | Value) -> FragmentShape:
        sizes = extents(c) if isinstance(c, Tensor) else ()
        if len(sizes) != 3 or sizes[0] != self._c.values:
            raise error(f"{c if sizes else 'a vector'} is not a fragment of C")
        return sizes[0], sizes[1], sizes[2]

    def _row_numbers(self, c: Tensor) -> list[int]:
        atom, (count, bands, atoms) = self._warp_atom, self._shape_of(c)
        rows = [atom.c(0, n) % atom.m for n in range(count)]
        distinct = sorted(set(rows))
        own = [distinct.index(row) + band * len(distinct) for band in range(bands) for row in rows]
        return own * atoms

    def _multiply_by_warps(self, c: Tensor, a: Fragments, b: Fragments, steps: range) -> None:
        def load(side: Fragments, numbers: Sequence[int], step: int) -> list[Value]:
            loaded = side.load(numbers, step)
            return [*map(to_tf32, loaded)] if self._warp_atom.is_tf32 else loaded

        count, values = extents(c)[0], c.load()
        sums = [values[n : n + count] for n in range(0, values.width, count)]
        for step in steps:
            rights = load(b, range(b.count), step)
            for band in range(a.count):
                (left,) = load(a, [band], step)
                own = slice(band, None, a.count)
                sums[own] = self._band(left, rights, sums[own])
        c.store(join(sums))

    def _band(self, left: Value, rights: Sequence[Value], sums: list[Value]) -> list[Value]:
        """No instruction needs the result of the one before."""
        count = self._warp_atom.k // self._real.k
        for a, *bs in zip(*(_cut(each, count) for each in (left, *rights)), strict=True):
            sums = [*map(self._instruction, [a] * len(bs), bs, sums)]
        return sums

    def _instruction(self, a: Value, b: Value, c: Value) -> Value:
        return mma(self._exchanged, b, a, c) if self._exchanged else mma(self._real, a, b, c)

    def _multiply_scaled(
        self,
        atom: ScaledAtom,
        c: Tensor,
        a: Fragments,
        b: Fragments,
        steps: range,
        scales: Sequence[Tile | None],
    ) -> None:
        down, across = map(BlockScales, [atom] * 2, (self._a, self._b), (a, b), scales)
        order = 1 if atom.c == atom.warp.c else -1  # else it takes B first
        alike = (each for each in current().chip.scaled_atoms if each.c == atom.c)
        used = next(each for each in alike if each.formats == atom.formats[::order])
        count, values = extents(c)[0], c.load()
        sums = [values[n : n + count] for n in range(0, values.width, count)]
        for step in steps:
            lefts = [(a.load([n], step)[0], *down.load(n, step)) for n in range(a.count)]
            rights = [
                (x, *across.load(n, step)) for n, x in enumerate(b.load(range(b.count), step))
            ]
            for n, (right, left) in enumerate(itertools.product(rights, lefts)):
                operands, registers, sets = zip(*(left, right)[::order], strict=True)
                sums[n] = scaled_mma(used, operands[0], operands[1], sums[n], registers, sets)
        c.store(join(sums))

    def _multiply_by_groups(
        self, atom: WgmmaAtom, c: Tensor, a: Fragments, b: Fragments, steps: range, accumulate: bool
    ) -> str | None:
        """Gives the reason, if wgmma cannot do it."""
        assert isinstance(c.array, Registers)
        bands = c.array.variables
        is_whole = c.array.size == c.size and len(bands) == a.count
        if b.count * atom.warp.n not in atom.widths or not is_whole:
            return f"a warp needs a whole fragment of at most {atom.widths[-1]} columns"
        rights = [right for step in steps if (right := b.in_place(atom, 0, step))]
        if len(rights) < len(steps):
            return "B must be a tile in shared memory, swizzled in rows of 128 bytes"
        products = []
        for (step, right), (band, sums) in itertools.product(
            zip(steps, rights, strict=True), enumerate(bands)
        ):
            left = a.in_place(atom, band, step) or a.load([band], step)[0].ir
            overwrites = not accumulate and step == steps.start
            products.append(ir.Wgmma(sums.ir, left, right, overwrites))
        if self._together is None:
            wgmma(atom, products)
        else:
            self._together += products
        return None


def _cut(vector: Value, count: int) -> list[Value]:
    length = vector.width // count
    return [vector[n * length : (n + 1) * length] for n in range(count)] if count > 1 else [vector]


def _best_atom(operands: tuple[DType, DType], grid: Layout | None) -> MmaAtom | WgmmaAtom:
    trace = current()

    def suits(atom: MmaAtom) -> bool:
        return atom.operands == operands and not atom.is_tf32

    for group in trace.chip.group_atoms:
        chosen = grid or _default_grid(group, trace.threads // trace.chip.lanes)
        if suits(group.warp) and _forms_groups(group, chosen):
            return group
    atoms = [*filter(suits, trace.chip.atoms)]
    if not atoms:
        left, right = (fma_atom(dtype, trace.chip.lanes).accumulator for dtype in operands)
        if trace.chip.lanes > 1 and left is right is not DType.BOOL:
            return fma_atom(operands[0], trace.chip.lanes, operands[1])
        names = " and ".join(map(str, dict.fromkeys(operands)))
        raise error(f"{trace.chip.name} has no matrix instruction for {names}")
    return min(atoms, key=lambda atom: (atom.m, -atom.k))


def _default_grid(atom: _Atom, count: int) -> Layout:
    """Groups share B as it is. Single warps load least when their grid is about square."""
    if isinstance(atom, WgmmaAtom):
        return Layout((count, 1))
    down = max(n for n in range(1, math.isqrt(count) + 1) if count % n == 0)
    return Layout((down, count // down))


def _forms_groups(atom: WgmmaAtom, grid: Layout) -> bool:
    down = grid.modes[0]
    return down.size % atom.warps == 0 and all(down(n) == n for n in range(atom.warps))
