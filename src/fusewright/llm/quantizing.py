"""Quantises weights as they are loaded, with generated kernels and a slab at a time."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.scalar import Op
from fusewright.core.system import array_cache, forking
from fusewright.core.system.build import this_build
from fusewright.core.system.cache import MOST_BYTES
from fusewright.graph import builder as b
from fusewright.graph.nodes import Graph
from fusewright.llm import arguments
from fusewright.llm.blocks.linear import Linear, WeightRole
from fusewright.llm.blocks.model import LanguageModel
from fusewright.llm.blocks.records import parts_of, replaced
from fusewright.llm.checkpoint.matrices import Dense, WeightMatrix
from fusewright.llm.checkpoint.packed import PackedMatrix
from fusewright.llm.checkpoint.slabs import filled, layout_of
from fusewright.ops.packed import Encoding, Table
from fusewright.runtime.targets import find_target
from fusewright.session.executable import Executable

GROUP = 32  # columns that share a scale
SCALE_TYPE = DType.BF16

_SLAB = 1 << 14  # groups
# How many steps past the last code a group's extreme may lie. Clipping it makes the steps finer.
_OVERSHOOTS = np.linspace(-1, 0.875, 16, dtype=np.float32)

_compiling = forking.lock()  # several threads load a checkpoint


class WeightRecipe(NamedTuple):
    bits: int
    finer: Mapping[WeightRole, int]  # the bits of the matrices whose errors matter most


WEIGHTS = {
    "int4": WeightRecipe(4, {"head": 8}),
    "int8": WeightRecipe(8, {}),
    "mixed": WeightRecipe(5, {"head": 6, "key": 6, "value": 6, "down": 6}),
}


class WeightOrigin(NamedTuple):
    """What a model's floats depend on."""

    key: str  # which ones they are
    version: str

    @classmethod
    def of(cls, files: Sequence[Path], *options: object) -> WeightOrigin:
        """The time of a file's last change of any kind cannot be set back, as mtime can."""
        paths = [*filter(os.path.exists, map(os.path.realpath, files))]
        states = [(x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in map(os.stat, paths)]
        return cls(repr((paths, options)), repr((states, this_build())))


def read_recipe(weights: str | None) -> WeightRecipe | None:
    if weights is None:
        return None
    if not isinstance(weights, str) or weights not in WEIGHTS:
        arguments.refuse("weights", "int4, int8 or mixed", weights)
    return WEIGHTS[weights]


def quantized_model(
    model: LanguageModel, recipe: WeightRecipe, origin: WeightOrigin
) -> LanguageModel:
    """A matrix that has several uses, as a tied one has, is still one matrix."""
    bits: dict[WeightMatrix, int] = {}
    for linear in parts_of(model, Linear):
        matrix = linear.matrix
        if linear.role != "exact" and matrix.form is Dense and matrix.shape[-1] % GROUP == 0:
            bits[matrix] = max(bits.get(matrix, 0), recipe.finer.get(linear.role, recipe.bits))
    if not bits:
        warnings.warn(
            "`weights` has no effect: the model's matrices are quantised already, or their rows "
            f"are not a multiple of {GROUP} long",
            stacklevel=2,
        )
    made = {matrix: quantized_matrix(matrix, bits[matrix]) for matrix in bits}
    # A model that the cache cannot hold would only push its own matrices out.
    if sum(each.bytes for each in made.values()) < 0.9 * MOST_BYTES[array_cache.KIND]:
        made = {x: _kept(each, place, origin) for place, (x, each) in enumerate(made.items())}
    changed: LanguageModel = replaced(
        model, Linear, lambda each: replace(each, matrix=made.get(each.matrix, each.matrix))
    )
    return changed


def quantized_matrix(floats: WeightMatrix, bits: int) -> PackedMatrix:
    encoding = Encoding(bits, 1 << bits - 1, (Table(SCALE_TYPE, GROUP),))

    def slabs() -> Iterator[list[Array]]:
        for groups, count in _regrouped(floats.slabs()):
            with _compiling:
                loaded = _program(encoding, DType.of(groups.dtype)).loaded
            made = loaded.run({"x": groups})
            yield [np.asarray(made[str(place)])[:count] for place in range(len(made))]

    layout = layout_of(encoding, floats.shape)
    return PackedMatrix(floats.shape, encoding, lambda: filled(layout, slabs()))


def _kept(matrix: PackedMatrix, place: int, origin: WeightOrigin) -> PackedMatrix:
    key = repr((origin.key, place, matrix.encoding))
    layout = layout_of(matrix.encoding, matrix.shape)
    read = partial(array_cache.kept, key, origin.version, layout, matrix.read)
    return PackedMatrix(matrix.shape, matrix.encoding, read)


def _regrouped(slabs: Iterator[Array]) -> Iterator[tuple[Array, int]]:
    """One array of the kernels' size, filled again and again, and the count of its new groups."""
    held, count = None, 0
    for rest in (slab.reshape(-1, GROUP) for slab in slabs):
        held = np.zeros((_SLAB, GROUP), rest.dtype) if held is None else held
        while taken := min(len(rest), _SLAB - count):
            held[count : count + taken], rest = rest[:taken], rest[taken:]
            if not (count := (count + taken) % _SLAB):
                yield held, _SLAB
    if held is not None and count:
        yield held, count


@cache
def _program(encoding: Encoding, dtype: DType) -> Executable:
    return Executable.from_graph(_graph(encoding, dtype), find_target("cpu"))


def _graph(encoding: Encoding, dtype: DType) -> Graph:
    """Each group takes the scale with the least squared error, of a few near its extreme's."""
    half, source = 1 << encoding.bits - 1, b.placeholder("x", dtype, (_SLAB, GROUP))

    def steps(values: b.Proxy, scale: b.Proxy) -> b.Proxy:
        ratio = values * b.where(scale.equals(0), 0, 1 / scale)
        return b.clip(b.apply(Op.ROUND, ratio), -half, half - 1)

    x = source.cast(DType.F32)
    low, high = (b.reduce(op, x, -1, keep=True) for op in (Op.MIN, Op.MAX))
    # The scale takes the sign that puts the extreme on the side with one more code.
    extreme = b.where(high > -low, high, low)
    candidates = (extreme / b.constant(-half - _OVERSHOOTS)).cast(SCALE_TYPE).cast(DType.F32)
    tried, each = b.unsqueeze(candidates, -1), b.unsqueeze(x, 1)
    misses = each - steps(each, tried) * tried
    errors = b.reduce(Op.ADD, misses * misses, -1)
    is_worse = errors > b.reduce(Op.MIN, errors, -1, keep=True)
    scales = b.reduce(Op.MAX, b.where(is_worse, -np.inf, candidates), -1, keep=True)
    codes, arrays = (steps(x, scales) + half).cast(DType.U8), []
    for shift, bits in zip((0, 4), encoding.planes, strict=False):
        fields, count = (codes >> shift) & (1 << bits) - 1, 8 // bits
        first, *rest = (b.slice_axis(fields, -1, n, None, count) for n in range(count))
        arrays.append(sum((each * (1 << n * bits) for n, each in enumerate(rest, 1)), first))
    arrays.append(scales.cast(SCALE_TYPE))
    return b.finish([source], {str(place): array for place, array in enumerate(arrays)})
