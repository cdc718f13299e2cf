"""A rank's part of a decoder, as the generator sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from fusewright.core.dtypes import Array
from fusewright.graph import builder as b
from fusewright.llm.sizes import Sizes
from fusewright.llm.step import Decoder, Pass, TokenBlocks
from fusewright.ops.collectives import broadcast


class Shard:
    """Its steps begin with a broadcast of rank 0's blocks, so no rank can work on other tokens.

    `token_bytes` is the most of any rank, so that all find the same sizes for their caches.
    """

    def __init__(self, decoder: Decoder, token_bytes: Mapping[int | None, int]) -> None:
        self._decoder, self.token_bytes = decoder, token_bytes
        self.context, self.vocabulary = decoder.context, decoder.vocabulary
        self.weight_bytes, self.is_paged = decoder.weight_bytes, decoder.is_paged
        self.renewal = decoder.renewal

    def loads(self) -> Sequence[Callable[[], int]]:
        return self._decoder.loads()

    def description(self) -> tuple[object, Sequence[Array]] | None:
        found = self._decoder.description()
        return found and ((type(self), found[0]), found[1])

    def variant(self, prompt: int) -> int:
        return self._decoder.variant(prompt)

    def forward(self, blocks: TokenBlocks, sizes: Sizes) -> Pass:
        named = {name: each for name, each in vars(blocks).items() if name != "tables"}
        with b.originating_in("blocks"):
            made = _of_rank_0([*named.values(), *blocks.tables])
        blocks = replace(blocks, tables=made[len(named) :], **dict(zip(named, made, strict=False)))
        return self._decoder.forward(blocks, sizes)


def _of_rank_0(tensors: Sequence[b.Proxy]) -> list[b.Proxy]:
    """With one collective. Each has a row for each block."""
    rows = [b.reshape(each, [each.shape[0], -1]) for each in tensors]
    whole = broadcast(b.concat(rows, 1))
    spans = pairwise(accumulate((each.shape[1] for each in rows), initial=0))
    return [
        b.reshape(b.slice_axis(whole, 1, *span), each.shape)
        for each, span in zip(tensors, spans, strict=True)
    ]
