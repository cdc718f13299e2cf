"""Compares a compiled model's outputs with those of an oracle."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from fusewright.core.dtypes import Array, DType
from fusewright.errors import InputError, KernelError
from fusewright.graph.nodes import in_order
from fusewright.session import stages
from fusewright.tools.analysis.compilation import Compilation
from fusewright.tools.analysis.judging import (
    coarsest,
    coarsest_rounding,
    has_coarse_sums,
    tolerance_for,
)
from fusewright.tools.tolerance import Comparison, compare

_PRECISIONS = {None: DType.F64, "f16": DType.F16, "bf16": DType.BF16, "tf32": DType.F16}


class Verification:
    def __init__(self, compilation: Compilation, tolerance: float | None) -> None:
        self._compilation, self._tolerance = compilation, tolerance
        self.outputs: dict[str, Array] = {}
        self.failure: str | None = None  # why the run gave none
        try:
            self.outputs = compilation.run()
        except (KernelError, InputError) as error:
            _ = self.reference  # which raises too if the inputs are to blame
            self.failure = str(error)

    @cached_property
    def reference(self) -> dict[str, Array]:
        """Of the model as its file has it, whatever the precision."""
        return stages.evaluate(self._compilation.recipe.model.graph, self._compilation.feeds)

    def compare(self, got: Mapping[str, Array], want: Mapping[str, Array]) -> dict[str, Comparison]:
        """Each output that both have."""
        names = (name for name in self.outputs if name in got and name in want)
        return {name: compare(got[name], want[name], self._tolerances[name]) for name in names}

    @cached_property
    def _tolerances(self) -> dict[str, float | None]:
        compilation = self._compilation
        graphs = [compilation.derivation(each).graph for each in dict.fromkeys(compilation.plans)]
        found = coarsest_rounding(in_order(root for graph in graphs for root in graph.roots))
        asked, anywhere = _PRECISIONS[compilation.recipe.precision], coarsest(found.values())
        if any(has_coarse_sums(x) for each in compilation.plans for x in each.plan.variants):
            asked = coarsest([asked, DType.F16])

        def rounding(name: str) -> DType:
            own = anywhere if compilation.has_stages else found[graphs[0].outputs[name]]
            return coarsest([own, asked])

        return {
            name: tolerance_for(DType.of(value.dtype), rounding(name), self._tolerance)
            for name, value in self.outputs.items()
        }


def all_agree(comparisons: Mapping[str, Comparison]) -> bool:
    return not any(each.problem for each in comparisons.values())
