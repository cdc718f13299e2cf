"""What a block knows of the step that it is part of."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.graph.nodes import Shape
from fusewright.llm.blocks.records import WeightRecord
from fusewright.llm.checkpoint.rotary import Rotary
from fusewright.llm.share import Share
from fusewright.llm.sizes import RECURRENT, Sizes
from fusewright.llm.step import TokenBlocks


class PagedCache(NamedTuple):
    """[heads, slots, width], in the pool of the layers with this window."""

    window: int | None
    heads: int
    width: int

    def layout(self, slots: int, activations: DType) -> tuple[DType, Shape]:
        return activations, (self.heads, slots, self.width)


class RecurrentState(NamedTuple):
    """[slots, *shape], with a slot for a whole sequence."""

    shape: Shape
    dtype: DType | None = None  # if not that of the activations

    @property
    def window(self) -> int:
        return RECURRENT

    def layout(self, slots: int, activations: DType) -> tuple[DType, Shape]:
        return self.dtype or activations, (slots, *self.shape)


LayerCache = PagedCache | RecurrentState


class Places:
    """Where a step's rows are. All layers share it."""

    def __init__(self, blocks: TokenBlocks, sizes: Sizes, rotaries: Iterable[Rotary]) -> None:
        self.blocks, self.sizes = blocks, sizes
        shape, keys = blocks.tokens.shape, sizes.table * sizes.page
        with b.originating_in("places"):
            self.starts = b.position(blocks.starts, keys - shape[1] + 1)
            positions = b.unsqueeze(self.starts, 1) + b.positions(shape, 1)
            prompts = b.unsqueeze(blocks.prompts, 1)
            # Cosines and sines, as [blocks, rows, pairs].
            self.turns = {each: each.turns(positions, prompts, sizes.context) for each in rotaries}
            self.tables = dict(zip((p.window for p in sizes.pools), blocks.tables, strict=True))
            # Where each row's keys and values go, or where each block's state does.
            self.slots = {
                w: blocks.runs(table, sizes) if w == RECURRENT else blocks.slots(table, sizes.page)
                for w, table in self.tables.items()
            }

    @property
    def stored(self) -> dict[str, b.Proxy]:
        """By name, those that take work."""
        named = {f"slots.{n}": each for n, each in enumerate(self.slots.values())}
        for n, (cos, sin) in enumerate(self.turns.values()):
            named |= {f"cos.{n}": cos, f"sin.{n}": sin}
        return named

    @property
    def tensors(self) -> list[b.Proxy]:
        return [self.starts, *self.tables.values(), *self.stored.values()]


@dataclass
class LayerStep:
    places: Places
    share: Share
    # What the layer is given, by name. A block replaces its caches with their updated selves.
    tensors: dict[str, b.Proxy]
    routes: list[b.Proxy] = field(default_factory=list)  # the experts that it chose


class DecoderBlock(WeightRecord, ABC):
    @property
    def is_partial(self) -> bool:
        """Whether the ranks' results are yet to be summed."""
        return True

    @abstractmethod
    def __call__(self, x: b.Proxy, step: LayerStep) -> b.Proxy:
        """Takes [tokens, width] to the same."""

    def caches(self) -> Mapping[str, LayerCache]:
        """Those that it writes."""
        return {}
