"""Variants: a few kernels for one launch, of which each run takes the one that suits its sizes.

A GPU's tiles are compiled in, and the best for one size can be half as slow again for the next.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.core.extents import Dimension, greatest, likely, smaller, supposing
from fusewright.core.index import Index
from fusewright.schedule.gpu import attention_configs, matmul_configs
from fusewright.schedule.gpu.attention import TiledAttention
from fusewright.schedule.gpu.estimates import Cheapest, Estimate
from fusewright.schedule.gpu.matmul import TiledMatmul
from fusewright.schedule.heuristics import Schedule

_MOST_VARIANTS = 8
_REGRET = 1.04  # a size whose kernel is this near to its best needs no other
_FACTORS = [2 ** (n / 4) for n in range(-10, 5)]  # of the likely work, which variants are made for
_SKEW = 4  # one dimension grows by this, and another shrinks

Tiled = TiledMatmul | TiledAttention


class Cost(NamedTuple):
    estimate: Estimate
    blocks: int
    steps: int

    @staticmethod
    def of(config: Tiled) -> Cost:
        if isinstance(config, TiledMatmul):
            return Cost(matmul_configs.estimate(config), config.tiles, config.steps)
        tiles = -(-config.attention.key.size // config.keys)
        steps = tiles if config.is_single else smaller(tiles, config.steps(greatest))
        return Cost(attention_configs.estimate(config), config.tiles, -(-steps // config.splits))

    @property
    def clocks(self) -> float:
        return self.estimate.clocks(likely(self.blocks), likely(self.steps))


def ranked(config: Schedule) -> Sequence[Schedule]:
    """The configs for the same nest, the best for the likely sizes first."""
    if isinstance(config, TiledMatmul):
        return matmul_configs.product_configs(config.product)
    assert isinstance(config, TiledAttention)
    best, *others = attention_configs.attention_configs(
        config.attention, config.chip, config.staged
    )
    keys = best.attention.key.size
    is_single = best.splits == 1 and likely(keys) <= best.keys < greatest(keys)
    return [replace(best, is_single=is_single), *others]


def rivals(config: Schedule) -> list[tuple[Tiled, dict[str, int]]]:
    """The few other configs that save most around the likely sizes, each with sizes it is for."""
    if not isinstance(config, Tiled) or not (samples := _samples(config)):
        return []
    found: dict[str, tuple[Tiled, dict[str, int]]] = {}
    for sizes in samples:
        with supposing(sizes):
            best = ranked(config)[0]
        assert isinstance(best, Tiled)
        found.setdefault(repr(best), (best, sizes))
    options = list(found.values())
    costs, table = [Cost.of(each) for each in (config, *(each for each, _ in options))], []
    for sizes in samples:
        with supposing(sizes):
            clocks = [each.clocks for each in costs]
        table.append([each / min(clocks) for each in clocks])

    def regrets(kept: Sequence[int]) -> list[float]:
        return [min(row[n] for n in kept) for row in table]

    kept = [0]
    while len(kept) < _MOST_VARIANTS and max(regrets(kept)) > _REGRET:
        kept.append(min(range(len(costs)), key=lambda n: sum(regrets([*kept, n]))))
    return [options[n - 1] for n in kept[1:]]


def cheapest(configs: Sequence[Tiled]) -> Index:
    """The place of the config that a run should take."""
    costs = [Cost.of(each) for each in configs]
    extents = (Index.of(n) for each in costs for n in (each.blocks, each.steps))
    return Cheapest(tuple(each.estimate for each in costs), tuple(extents)).index


def _samples(config: Tiled) -> list[dict[str, int]]:
    """Sizes around the likely ones, of which no two give it the same extents."""
    if isinstance(config, TiledMatmul):
        matmul = config.product.matmul
        axes = matmul.batch, matmul.row, matmul.column, matmul.depth
    else:
        found = config.attention
        axes = found.batch, found.row, found.column, found.key
    atoms = (atom for axis in axes for atom in axis.extent.atoms())
    dimensions = sorted({atom for atom in atoms if isinstance(atom, Dimension)}, key=str)
    samples: dict[tuple[int, ...], dict[str, int]] = {}
    for factors in _spreads(len(dimensions)):
        sizes = {
            each.name: min(max(round(each.likely * factor), each.least), each.most)
            for each, factor in zip(dimensions, factors, strict=True)
        }
        with supposing(sizes):
            if min(extents := tuple(likely(axis.extent) for axis in axes)) > 0:
                samples.setdefault(extents, sizes)
    return list(samples.values())


def _spreads(count: int) -> Iterator[list[float]]:
    """Ways for so many dimensions to scale the work: together, alone, and against each other."""
    for factor in _FACTORS if count else ():
        yield [factor ** (1 / count)] * count
    for factor, moving in itertools.product(_FACTORS[::2] if count > 1 else (), range(count)):
        yield [factor if n == moving else 1 for n in range(count)]
        yield [factor * _SKEW if n == moving else _SKEW ** (1 / (1 - count)) for n in range(count)]
