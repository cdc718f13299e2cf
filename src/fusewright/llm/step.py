"""The step that every decoder implements: blocks of tokens and page tables in, logits out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from fusewright.core.dtypes import Array
from fusewright.graph import builder as b
from fusewright.llm.pages import SPARE
from fusewright.llm.sizes import Sizes


@dataclass(frozen=True)
class TokenBlocks:
    """A block is consecutive tokens of one sequence, within one page. All of these are int32.

    Blocks of padding start at 0 in the spare page. In a prompt step they come last.
    """

    tokens: b.Proxy  # [blocks, rows]
    starts: b.Proxy  # [blocks]: the position of the first row
    lengths: b.Proxy  # [blocks]: the rows that are no padding
    prompts: b.Proxy  # [blocks]: the length of the prompt, on which some models' angles depend
    tables: Sequence[b.Proxy]  # [blocks, pages] for each pool

    def slots(self, table: b.Proxy, page: int) -> b.Proxy:
        """Where each row's keys and values go, as [blocks * rows]. No two collide."""
        shape, dtype = self.tokens.shape, self.tokens.dtype
        starts = b.unsqueeze(self.starts, 1)
        number, within = starts >> (page.bit_length() - 1), starts & (page - 1)
        chosen = b.gather_elements(table, number, 1)
        own = chosen * page + within + b.positions(shape, 1).cast(dtype)
        from_the_end = b.reshape(b.arange(own.size, dtype, own.size - 1, -1), shape)
        return b.reshape(b.where(chosen.equals(SPARE), from_the_end, own), [-1])

    def runs(self, table: b.Proxy, sizes: Sizes) -> b.Proxy:
        """The slots that each block's state comes from and goes to, and the block's length.

        `table` is the recurrent pool's. A text's first block comes from no slot, which is -1.
        """
        starts, bits = b.unsqueeze(self.starts, 1), sizes.page.bit_length() - 1
        source, target = (
            b.gather_elements(table, position >> bits, 1) - sizes.spare
            for position in (b.maximum(starts - 1, 0), starts)
        )
        return b.concat([b.where(starts > 0, source, -1), target, b.unsqueeze(self.lengths, 1)], 1)


@dataclass(frozen=True)
class Pass:
    """What a decoder makes of blocks."""

    logits: b.Proxy  # float32 [blocks, vocabulary], after each block's last token
    caches: list[b.Proxy]  # the state that it reads
    updates: list[b.Proxy]  # the caches, with the tokens' keys and values written
    # What all layers read. As outputs they are stored, and not worked out again in each.
    shared: dict[str, b.Proxy] = field(default_factory=dict)
    routes: list[b.Proxy] = field(default_factory=list)  # each layer's chosen experts


class Decoder(Protocol):
    context: int  # the most tokens that it can attend to
    vocabulary: int
    weight_bytes: int
    # What a token takes in the caches of the layers with each window; if `RECURRENT`, a sequence.
    token_bytes: Mapping[int | None, int]
    renewal: int  # the length at which a growing text must be read again, or 0
    is_paged: bool  # if not, it holds one sequence, and a step's blocks follow each other

    def loads(self) -> Sequence[Callable[[], int]]:
        """Each reads and prepares some of the weights, in any thread, and gives their bytes."""

    def description(self) -> tuple[object, Sequence[Array]] | None:
        """All that its graphs are built from but the weights' values, and the weights, if known."""

    def variant(self, prompt: int) -> int:
        """Equal for the lengths of prompt that give equal tokens equal keys."""

    def forward(self, blocks: TokenBlocks, sizes: Sizes) -> Pass: ...
