"""Which of a model's open dimensions can be run-time values, and which node fixes or limits one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from fusewright.core.dtypes import Array
from fusewright.core.extents import dimensions_in
from fusewright.runtime.targets import Target
from fusewright.session.compiler import Compiler
from fusewright.session.coverage import Coverage
from fusewright.session.executable import Executable
from fusewright.session.patterns import Request
from fusewright.session.recipe import Recipe
from fusewright.session.up_front import compile_sample

_MOST_LIMITS = 3
_FREE = "a run-time value"


def dimension_facts(
    recipe: Recipe, target: Target, feeds: Mapping[str, Array]
) -> dict[str, list[str]]:
    """For each dimension, from a general plan of each stage for about the sizes of `feeds`."""
    compiler = Compiler(replace(target, simulate=True), narrow=recipe.narrow)  # no machine code
    model = Executable(recipe.signature, recipe.graphs, compiler)
    assert model.history is not None
    call = Request({name: feeds[name].shape for name in recipe.signature.inputs})
    sizes = model.history.pattern(call).sizes(call) or {}
    compile_sample(model, recipe.signature, {name: n for name, n in sizes.items() if n > 1})
    facts: dict[str, list[str]] = {}
    for cache in model.caches():
        for name, origin in cache.askers.items():
            facts.setdefault(name, []).append(
                f"its values are read by the host for node {origin!r}"
            )
        for plan in cache.plans:
            for name, fact in _facts(plan.coverage):
                facts.setdefault(name, []).append(fact)
    return {name: _shortened([*dict.fromkeys(lines)]) for name, lines in facts.items()}


def _facts(coverage: Coverage) -> Iterator[tuple[str, str]]:
    for name, reason in coverage.fixers.items():
        yield name, f"fixed: {reason}"
    for name in coverage.free:
        yield name, _FREE
    for assumption in coverage.assumptions.made:
        for name in sorted(dimensions_in(assumption.index)):
            yield name, f"limited: {coverage.limit(assumption)}"


def _shortened(lines: list[str]) -> list[str]:
    if fixed := [line for line in lines if line.startswith("fixed")]:
        return fixed[:1]
    shown, more = lines[: 1 + _MOST_LIMITS], len(lines[1 + _MOST_LIMITS :])
    return [*shown, f"and {more} more"] if more else shown
