"""The configs of products that share a launch, whose blocks must be of one size."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TypeVar

from fusewright.core.extents import likely
from fusewright.schedule.gpu.matmul import TiledMatmul
from fusewright.schedule.gpu.matvec.kernel import Matvec
from fusewright.schedule.gpu.streamed_configs import streamed_estimate

Config = TypeVar("Config")


def together(options: Sequence[Sequence[Config]], largest: int) -> list[Config]:
    """One config for each product, or none if they have no size of block in common."""
    streamed = [
        [x for x in each if isinstance(x, TiledMatmul) and x.product.is_streamed]
        for each in options
    ]
    if not all(streamed):
        return beside(options[largest][0], options)
    return [*_sharing_the_chip(streamed)]  # type: ignore[list-item]


def beside(wanted: Config, options: Sequence[Sequence[Config]]) -> list[Config]:
    """For each product, its likeliest config that suits one. None, unless each has one."""
    size = _block(wanted)
    suited = ((config for config in each if size and _block(config) == size) for each in options)
    configs = [config for each in suited for config in itertools.islice(each, 1)]
    return configs if len(configs) == len(options) else []


def _block(config: object) -> Hashable:
    if isinstance(config, TiledMatmul):
        return config.threads, config.producers, config.resident_blocks
    return config.threads if isinstance(config, Matvec) else None


def _sharing_the_chip(options: Sequence[Sequence[TiledMatmul]]) -> Sequence[TiledMatmul]:
    """Persistent blocks keep their places, so each product is timed on its share of the SMs."""
    matmuls = (each[0].product.matmul for each in options)
    sizes = [likely(x.batch.size * x.row.size * x.depth.size) * len(x.dots) for x in matmuls]

    def clocks(config: TiledMatmul, size: int) -> float:
        whole = streamed_estimate(config)
        own = max(whole.processors * size // sum(sizes), 1)
        part = replace(whole, processors=own, fetched=whole.fetched * whole.processors / own)
        return part.clocks(likely(config.tiles), likely(config.steps))

    timed = [
        sorted(((clocks(x, size), x) for x in each), key=lambda pair: pair[0])
        for each, size in zip(options, sizes, strict=True)
    ]
    best = [{_block(pair[1]): pair for pair in reversed(each)} for each in timed]
    ways = [[each[key] for each in best] for key in best[0] if all(key in each for each in best)]
    fastest = min(ways, key=lambda way: max(pair[0] for pair in way), default=[])
    return [config for _, config in fastest]
