"""What a family reads its weights through."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from fusewright.core.dtypes import Array
from fusewright.errors import ModelError
from fusewright.llm.blocks.linear import Linear, WeightRole
from fusewright.llm.checkpoint.adapters import Adapter
from fusewright.llm.checkpoint.matrices import WeightMatrix
from fusewright.llm.checkpoint.store import TensorStore
from fusewright.llm.share import Share


@dataclass(frozen=True)
class WeightReader:
    """Of the tensors within one module. `reader / "mlp"` is that of a module within it."""

    store: TensorStore
    share: Share
    adapter: Adapter | None = None
    prefix: str = ""

    def __truediv__(self, module: str) -> WeightReader:
        return replace(self, prefix=f"{self.prefix}{module}.")

    def has(self, name: str) -> bool:
        return self._holder(name).has(self.prefix + name)

    def skip(self, *modules: str) -> None:
        for module in modules:
            self.store.skip(self.prefix + module)
            if self.adapter:
                self.adapter.skip(self.prefix + module)

    def vector(self, name: str, *shape: int) -> Array:
        return self._holder(name).vector(self.prefix + name, *shape)

    def linear(
        self, module: str, rows: int, columns: int, role: WeightRole, biased: bool = False
    ) -> Linear:
        """A bias that is left out is zero."""
        has_bias = biased and self.has(f"{module}.bias")
        bias = self.vector(f"{module}.bias", rows) if has_bias else None
        return replace(self.matrix(f"{module}.weight", (rows, columns), role), bias=bias)

    def matrix(
        self, name: str, shape: tuple[int, ...], role: WeightRole, transposed: bool = False
    ) -> Linear:
        """One that is no module's `weight`, such as all experts' in one tensor."""
        whole = self.prefix + name
        try:
            matrix = self._holder(name).matrix(whole, *shape, transposed=transposed)
        except ModelError as error:
            if not self.is_replaced(name):
                raise
            raise ModelError(
                f"the adapter does not fit the model: {error}; one that adds tokens must be "
                "merged into its model"
            ) from None
        return self.adapted(Linear(matrix, role=role, name=whole), name)

    def low_rank(self, name: str, *shape: int) -> tuple[WeightMatrix, WeightMatrix] | None:
        return self.adapter.low_rank(self.prefix + name, shape) if self.adapter else None

    def adapted(self, linear: Linear, name: str) -> Linear:
        """With what the adapter adds to the matrix of this name."""
        pair = self.low_rank(name, *linear.matrix.shape)
        return replace(linear, adapter=pair) if pair else linear

    def is_replaced(self, name: str) -> bool:
        """An adapter may bring whole tensors, in place of the model's."""
        return self.adapter is not None and self.adapter.whole.has(self.prefix + name)

    def own(self, reader: Linear, things: int, what: str, group: int = 1) -> range:
        """This rank's part of the `things` in the columns of a matrix, in whole `group`s."""
        size = reader.matrix.shape[-1] // things
        aligned = math.lcm(reader.unit, size * group) // size
        step = aligned if things >= aligned * self.share.count else group
        return self.share.of(things, step, what)

    def _holder(self, name: str) -> TensorStore:
        if self.adapter is None or not self.is_replaced(name):
            return self.store
        self.store.skip(self.prefix + name.removesuffix(".weight"))
        return self.adapter.whole
