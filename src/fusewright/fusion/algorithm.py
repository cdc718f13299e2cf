"""What fusion hands to a schedule: a loop nest, and what the laws find it to be."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from fusewright.core.interning import Interned
from fusewright.fusion.attention import Attention, find_attention
from fusewright.fusion.contraction import Contraction, find_contraction
from fusewright.fusion.matmul import Matmul, find_matmul
from fusewright.fusion.nest import Nest
from fusewright.fusion.online import in_one_pass
from fusewright.fusion.thin import ThinMatmul, find_thin_matmul
from fusewright.fusion.window import SlidingWindow, find_windows


@dataclass(frozen=True, eq=False, repr=False)
class Algorithm(Interned):
    """Repeated layers have the same one, so each form is looked for once, and only if asked for."""

    nest: Nest  # over slots

    @cached_property
    def attention(self) -> Attention | None:
        return find_attention(self.nest)

    @cached_property
    def matmul(self) -> Matmul | None:
        """With many rows and many columns."""
        return find_matmul(self.nest)

    @cached_property
    def thin_matmul(self) -> ThinMatmul | None:
        """With any number of rows."""
        return find_thin_matmul(self.nest)

    @cached_property
    def online(self) -> Nest | None:
        """The nest itself, with a softmax's maximum and sum as one reduction."""
        return in_one_pass(self.nest)

    @cached_property
    def matvec(self) -> Contraction | None:
        return find_contraction(self.nest)

    @cached_property
    def windows(self) -> tuple[SlidingWindow, ...]:
        return find_windows(self.nest)
