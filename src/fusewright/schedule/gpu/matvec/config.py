"""The configs that a matvec may have: matrices times a few vectors of 16 bits, or of codes."""

from __future__ import annotations

import math
from dataclasses import replace

from fusewright.core.dtypes import DType
from fusewright.core.extents import is_dynamic, likely
from fusewright.fusion import expr as e
from fusewright.fusion.contraction import Contraction, Term
from fusewright.fusion.cost import FEW_ROWS
from fusewright.fusion.nest import Nest
from fusewright.fusion.splitting import size_of
from fusewright.fusion.sums import SHORT_LOOP, product
from fusewright.schedule.gpu.matvec.kernel import Matvec, Shares
from fusewright.schedule.gpu.matvec.packing import Packing, pack
from fusewright.schedule.gpu.matvec.tiling import GROUP, TILE_ROWS, Tiling
from fusewright.schedule.gpu.quantized.factors import coded_factor
from fusewright.schedule.vectors import floor_power_of_two
from fusewright.target.chip import Chip

_LONGEST_LONE_BLOCK = 1 << 18  # bytes; past this, a few blocks are better split
_PIECE_BYTES, _BLOCK_BYTES, _BLOCK_CODE_BYTES = 8 << 10, 56 << 10, 40 << 10
_HELD_REGISTERS = 24  # of the vectors, which a lane keeps while weights arrive
_OTHER_REGISTERS = 40
_MOST_WARPS, _MOST_OUTPUTS = 12, 4


def matvec_configs(
    contraction: Contraction, nest: Nest, chip: Chip, kept: frozenset[e.Source]
) -> list[Matvec]:
    """The likeliest first, and none if another schedule suits it better."""
    if not _suits(nest, contraction):
        return []
    dtypes, codes = {term.vector.dtype for term in contraction.terms}, _of_codes(contraction)
    packing = codes and pack(codes, DType.F16, chip, kept, in_bytes=True)
    if codes and packing:
        contraction = codes
    elif dtypes in ({DType.F16}, {DType.BF16}):
        packing = pack(contraction, dtypes.pop(), chip, kept)
    if not packing:
        return []
    tile_bytes = packing.chunk_bytes * packing.chunks * contraction.slice.size
    all_tiles = packing.tiles * likely(size_of(contraction.batch))
    if tile_bytes > _LONGEST_LONE_BLOCK and all_tiles < chip.processors // 2:
        return []
    outputs = min(_MOST_OUTPUTS, chip.lanes // TILE_ROWS)
    vectors = min(outputs, floor_power_of_two(2 * size_of(contraction.vectors) - 1))
    tiles = 1
    while (
        2 * tiles * vectors <= outputs
        and 2 * tiles * tile_bytes <= _BLOCK_BYTES // 2
        and all_tiles >= 8 * tiles * chip.processors
    ):
        tiles *= 2
    # Blocks that all run at once take half the registers with two tiles each, which lets those of
    # the next launch move in beside them.
    has_codes = any(term.bits < 16 for term in packing.terms)
    is_paired = has_codes and chip.dependent_launch and size_of(contraction.vectors) == 1
    is_paired &= 2 * tile_bytes <= _BLOCK_BYTES and 1.9 <= all_tiles / chip.processors <= 4
    tiles = 2 if is_paired else tiles
    chunk_bytes = tiles * packing.chunk_bytes
    if chunk_bytes > _BLOCK_BYTES // 2:
        return []
    distinct = len({term.vector for term in contraction.terms})
    held = vectors * distinct * _vector_registers(packing.tiling, packing.chunk)
    longest = max(1, min(_HELD_REGISTERS // held, _PIECE_BYTES // chunk_bytes, packing.chunks))

    # Codes take long to widen, so more of them ahead would only hold the launch before back.
    room = _BLOCK_CODE_BYTES if has_codes and not is_paired else _BLOCK_BYTES

    def config(warps: int, chunks: int) -> Matvec:
        pieces = contraction.slice.size * -(-packing.chunks // chunks)
        steps = -(-pieces // warps)
        stages = min(steps, room // (warps * chunks * chunk_bytes))
        # Loads straight from global memory need the registers that stages would have saved.
        is_staged = chip.bulk_copy and packing.streams
        shares = Shares(tiles, vectors, warps, chunks, stages if is_staged else 1)
        is_crowded = all_tiles * likely(size_of(contraction.vectors)) > chip.processors
        resident = _resident(shares, steps, packing, chip) if is_staged and is_crowded else 1
        if is_paired:  # room for its own blocks, and as many again
            resident = min(resident, 2 * -(-all_tiles // (2 * chip.processors)))
        return Matvec(shares, resident, contraction, packing)

    def cost(config: Matvec) -> float:
        """Roughly a block's time: its chunks, repeated ones too, and each piece's overhead."""
        steps, each = config.steps, config.shares
        latency = steps * (each.chunks + 1) * (4 if all_tiles < chip.processors else 1)
        stalls = 1.5 if chip.bulk_copy and each.stages == 1 < steps else 1
        # A last, short wave of long blocks takes as long as a whole one.
        blocks = likely(math.prod(config.grid)) / chip.processors
        stalls *= 1.5 if config.resident_blocks < blocks <= 4 and chip.bulk_copy else 1
        return stalls * (steps * each.warps * (each.chunks + 1) + latency)

    # A larger block would leave a lane too few registers for so many vectors.
    most = min(_MOST_WARPS, 512 // chip.lanes if vectors == _MOST_OUTPUTS else _MOST_WARPS)
    options = (config(w, c) for w in range(1, most + 1) for c in range(1, longest + 1))
    return sorted((each for each in options if each.shares.stages), key=cost)


def _of_codes(contraction: Contraction) -> Contraction | None:
    """If the vectors are quantised too, float16 holds their codes, whatever the model's type.

    Their scales join the outer factors, and may then vary from one group of columns to the next.
    """
    terms, column = [], contraction.column
    for term in contraction.terms:
        vector = coded_factor(term.vector, column)
        matrix = vector and coded_factor(product(term.matrix, term.reduce.dtype.wide), column)
        if not (matrix and vector) or vector.group < GROUP:
            return None
        outer = *term.outer, *matrix.gains, *vector.gains, *vector.scales
        codes = e.cast(vector.centred, DType.F16)
        terms.append(Term(term.reduce, (matrix.centred, *matrix.scales), codes, outer))
    is_alike = {term.reduce.dtype.wide for term in terms} in ({DType.F32}, {DType.I32})
    return replace(contraction, terms=tuple(terms)) if is_alike else None


def _suits(nest: Nest, contraction: Contraction) -> bool:
    sums = {term.reduce for term in contraction.terms}
    nodes = e.walk(*(factor for term in contraction.terms for factor in term.matrix))
    loads = [node for node in nodes if isinstance(node, e.Element)]
    widest = max(loads, key=lambda load: load.tensor.size * load.dtype.bits, default=None)
    inside = *contraction.rows, *nest.columns, contraction.slice, contraction.column
    # A window reads each element many times, where a matrix has two bits or more for each.
    is_window = (
        widest
        and not widest.children
        and 2 * size_of(widest.free) > widest.tensor.size * widest.dtype.bits
    )
    return (
        size_of(contraction.vectors) <= FEW_ROWS
        and not is_dynamic(*(axis.size for axis in inside))
        and not any(atom.is_extent for load in loads for atom in load.offset.atoms())
        and size_of(nest.columns) <= _MOST_OUTPUTS
        and contraction.column.size >= GROUP
        and (contraction.is_constant or not is_window)
        and sums.isdisjoint(e.walk(*(part for each in sums for part in each.children)))
        and all(
            loop in sums or loop.axis.size <= SHORT_LOOP or loop.free.isdisjoint(contraction.rows)
            for loop in nest.loops
        )
    )


def _vector_registers(tiling: Tiling, columns: int) -> int:
    return columns * tiling.vector_values // (2 * tiling.unit * tiling.group)


def _resident(shares: Shares, steps: int, packing: Packing, chip: Chip) -> int:
    """As many blocks as shared memory holds, as long as their registers fit too."""
    staged = shares.staged_bytes(packing)
    # A spill costs more than a block that waits, so this errs on the high side.
    piece = _vector_registers(packing.tiling, shares.chunks * packing.chunk)
    registers = _OTHER_REGISTERS + shares.vectors * (8 + (2 if steps == 1 else 4) * piece)
    by_registers = chip.registers // (registers * shares.warps * chip.lanes)
    return max(1, min(chip.shared_bytes // (staged + 2048), by_registers, 8))
