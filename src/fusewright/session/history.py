"""The sizes that a model has met, from which it follows which dimensions become run-time values."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from fusewright.core.extents import dimensions_in
from fusewright.errors import InputError, ModelError, UnsupportedError
from fusewright.frontend.steps import Handover, Term, Terms
from fusewright.graph.nodes import Graph, Shape
from fusewright.session import policy
from fusewright.session.draft import Draft
from fusewright.session.patterns import (
    Pattern,
    Range,
    Request,
    Sizes,
    axis_name,
    element_name,
    names_in,
    size_of,
)
from fusewright.session.stages import GraphBuilder

_LARGEST_NUMBER = 1 << 30  # a larger one, such as the end of an open slice, is no size


class History:
    """The first call gets an exact plan. Once anything has varied, all that may well vary does.

    Axes that share a name are one dimension, until the model takes shapes in which they differ.
    """

    def __init__(
        self,
        declared: Mapping[str, Sequence[int | str | None] | None],
        lengths: Collection[str] | None = None,
    ) -> None:
        """With `lengths`, other dimensions are mere numbers, and none is guessed to vary."""
        self._declared = {name: named(name, shape or ()) for name, shape in declared.items()}
        self._lengths = lengths
        self._met: dict[str, int | None] = {}  # for each axis and element; None once it has varied
        self._apart: dict[str, Term] = {}  # the axes that are not as they were declared
        self._signed: set[str] = set()  # the inputs whose elements have not all been positive
        self._needed: dict[str, str] = {}
        self._twice: set[str] = set()
        self._has_generalised = self.has_cache = False

    def pattern(self, call: Request, handover: Handover | None = None) -> Pattern:
        sizes = dict(call.inherited)
        parts: dict[tuple[Term, int], str] = {}

        def term(own: str, hint: Term, size: int) -> Term:
            """Of the axes that leave a dimension, those that are still equal stay one."""
            hint = self._apart.get(own, hint)
            if isinstance(hint, str):
                sizes.setdefault(hint, size)
            if size_of(hint, sizes) == size:
                return hint
            while (name := parts.setdefault((hint, size), own)) in sizes and sizes[name] != size:
                own = parts[hint, size] = f"{own}+"
            sizes[name] = size
            return name

        def terms(names: list[str], hints: Terms, given: Shape) -> Terms:
            return tuple(map(term, names, [*hints, *names[len(hints) :]], given))

        declared, measured = (
            (handover.shapes, handover.measured) if handover else (self._declared, {})
        )
        shapes: dict[str, Terms] = {
            name: terms(
                [axis_name(name, n) for n in range(len(shape))], declared.get(name, ()), shape
            )
            if name not in call.values
            else shape
            for name, shape in call.shapes.items()
        }
        numbers = {
            name: terms(
                [element_name(name, n) for n in range(len(row))], measured.get(name, ()), row
            )
            for name, row in call.numbers.items()
        }
        literals = {name: value for name, value in call.values.items() if name not in numbers}
        return Pattern(shapes, numbers, literals, call.types)

    def draft(
        self, build: GraphBuilder, call: Request, handover: Handover | None, *, looks_ahead: bool
    ) -> Draft:
        """One whose graph has been made. A call that the model refuses leaves no trace.

        If it `looks_ahead`, its likely sizes may be those that the call's will grow to.
        """
        pattern = self.pattern(call, handover)
        sizes = pattern.sizes(call)
        assert sizes is not None
        apart = _apart(pattern, handover.shapes if handover else self._declared)
        changed = [term for own, term, n in pattern.pairs(call) if self._met.get(own, n) != n]
        varied = {*names_in(changed), *(apart.values() if handover else ())}

        def draft_for(likely: Sizes) -> Draft:
            ranges = self._ranges(call, pattern, likely, varied)
            made = Draft(build, pattern, likely, ranges, self.weighed(pattern))
            made.need(
                {n: why for n, why in self._needed.items() if n in sizes and n in self._twice}
            )
            return made

        while True:
            ahead = self._ahead(pattern, sizes, varied) if looks_ahead else sizes
            if ahead == sizes or not _covers(draft := draft_for(ahead), sizes):
                draft = draft_for(sizes)
            if not self.finds_cache(pattern, draft.graph()):
                break
        for own, _, size in pattern.pairs(call):
            if self._met.setdefault(own, size) != size:
                self._met[own] = None
        self._apart |= apart
        self._signed |= _not_positive(call)
        self._has_generalised |= bool(draft.coverage.free)
        return draft

    def learn(self, draft: Draft) -> None:
        """A dimension that two plans have needed as a number is not tried as a run-time value."""
        self._twice |= {name for name, why in draft.needed.items() if self._needed.get(name) == why}
        self._needed |= draft.needed

    def finds_cache(self, pattern: Pattern, graph: Graph) -> bool:
        """Whether an output of several heads has a length that the tokens do not give.

        It says so only the first time.
        """
        if self.has_cache or not self._declared:
            return False
        others = {*pattern.axes}.difference(_tokens(pattern))
        lengths = (extent for node in graph.outputs.values() for extent in node.extents[2:])
        self.has_cache = any(dimensions_in(each) & others for each in lengths)
        return self.has_cache

    def weighed(self, pattern: Pattern) -> list[str]:
        if self.has_cache:
            return _tokens(pattern)
        return [n for n in pattern.dimensions if self._lengths is None or n in self._lengths]

    def step(self, pattern: Pattern, sizes: Sizes) -> list[str]:
        """A decoder's one-token step keeps its token shape, so that its weights meet vectors."""
        tokens = _tokens(pattern) if self.has_cache else []
        return tokens if tokens and sizes[tokens[-1]] == 1 else []

    def _ranges(
        self, call: Request, pattern: Pattern, sizes: Sizes, varied: set[str]
    ) -> dict[str, Range]:
        elements = {t: name for name, terms in pattern.numbers.items() for t in terms}
        flags = {t for t, name in elements.items() if call.values[name].dtype == bool}
        changing = {elements[name] for name in varied if name in elements}
        signed = self._signed | _not_positive(call)

        def may_vary(name: str) -> bool:
            if name in varied or call.inherited:
                return True
            if self._lengths is not None or not varied - flags:
                return False
            if name in elements:
                return elements[name] in changing
            return sizes[name] != 1 or self._has_generalised  # a batch of 1 often stays that

        ranges, kept = {}, flags.union(self.step(pattern, sizes))
        for name, size in sizes.items():
            most = policy.bound_for(size)
            if name in kept or abs(size) > _LARGEST_NUMBER or not may_vary(name):
                ranges[name] = size, size
            elif name in elements and elements[name] in signed:
                ranges[name] = -most, most
            else:
                ranges[name] = (1, most) if size > 0 else (-most, -1) if size else (0, 0)
        return ranges

    def _ahead(self, pattern: Pattern, sizes: Sizes, varied: set[str]) -> Sizes:
        if not self.has_cache:
            return sizes
        growing = varied.intersection(pattern.axes).difference(_tokens(pattern))
        return sizes | {name: sizes[name] + policy.LIKELY_CACHE for name in growing if sizes[name]}


def _apart(pattern: Pattern, declared: Mapping[str, Terms]) -> dict[str, str]:
    return {
        axis_name(name, axis): term
        for name, hints in declared.items()
        for axis, (hint, term) in enumerate(zip(hints, pattern.shapes[name], strict=False))
        if isinstance(term, str) and term != hint
    }


def named(name: str, declared: Sequence[int | str | None]) -> Terms:
    return tuple(axis_name(name, n) if each is None else each for n, each in enumerate(declared))


def _covers(draft: Draft, sizes: Sizes) -> bool:
    try:
        draft.graph()
    except (ModelError, UnsupportedError, InputError):
        return False
    return bool(draft.coverage.holds(sizes))


def _not_positive(call: Request) -> set[str]:
    return {name for name, row in call.numbers.items() if min(row, default=1) < 1}


def _tokens(pattern: Pattern) -> list[str]:
    """The dimensions of the first input, which in a decoder are the batch and its tokens."""
    return names_in(next(iter(pattern.shapes.values()), ()))
