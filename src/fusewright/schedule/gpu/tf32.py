"""The operands of wgmma in TF32. It reads them in shared memory, so they must arrive rounded."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fusewright import language as lang
from fusewright.kernel.atom import WgmmaAtom
from fusewright.schedule.gpu.operands import Operand
from fusewright.schedule.gpu.tiling import Product
from fusewright.target.chip import Chip


class RoundedOperand(Operand):
    """TMA rounds it if it can bring it as it is. Otherwise the threads that compute it do."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.plain = self.plain and lang.RoundedFetch(self.plain)

    def read(self, *arguments: Any, **named: Any) -> lang.Value:
        return lang.to_tf32(super().read(*arguments, **named))


def is_needed(product: Product) -> bool:
    return isinstance(product.atom, WgmmaAtom) and product.atom.warp.is_tf32


def prepared(product: Product) -> Product:
    """Only the first operand can come from registers, so it is the one that TMA cannot bring."""
    pairs = [(_rounded(a.parts[0]), _rounded(b)) for a, b in product.operands]
    if [_is_direct(each, product.chip) for each in pairs[0]] == [True, False]:
        exchanged = tuple((b, a) for a, b in pairs)
        return replace(product, matmul=product.matmul.transposed, operands=exchanged)
    return replace(product, operands=tuple(pairs))


def _rounded(operand: Operand) -> Operand:
    return RoundedOperand(operand.value, operand.outer, operand.depth)


def _is_direct(operand: Operand, chip: Chip) -> bool:
    line = lang.Staging.ROW_BYTES // operand.dtype.bytes
    return lang.Staging(operand, (line, line), chip, transposes=False).is_direct
