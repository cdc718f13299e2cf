"""Finds the specialisation for a launch's arguments, and makes it if there is none."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from types import FunctionType
from typing import Any, NamedTuple

from fusewright.core.dtypes import DType
from fusewright.core.recent import Recent
from fusewright.errors import FusewrightError, InputError
from fusewright.kernel.arguments import Traced
from fusewright.language.annotations import Formal, FormalKind
from fusewright.language.captures import Captures
from fusewright.language.definition import Definition
from fusewright.language.specialise import MOST_BLOCKS, specialise
from fusewright.runtime.targets import Target
from fusewright.session.kernels.arrays import READERS, Description, Signature, describe
from fusewright.session.kernels.runners import Geometry, Runner, runner_for, target_for
from fusewright.target.chip import Chip, Family
from fusewright.target.compile import Code, generate

MOST_REMEMBERED = 4096
_SIMPLE = frozenset({int, str, DType, type(None)})


class Given(NamedTuple):
    """All that a specialisation depends on among the arguments."""

    signatures: tuple[Signature, ...]
    constants: tuple[Any, ...]


class Launcher:
    """One kernel on one target."""

    def __init__(
        self, definition: Definition, source: FunctionType, target: str, *, simulate: bool
    ) -> None:
        self.definition, self._source = definition, source
        self._target, self._simulate = target, simulate
        self.tensors = [each for each in definition.formals if each.is_tensor]
        self.constants = [each for each in definition.formals if each.kind is FormalKind.CONSTANT]
        self.scalars = [each for each in definition.formals if isinstance(each.kind, DType)]
        self._sort = _sorter(source, self.tensors, self.scalars, self.constants)
        self._prepared = Recent[Hashable, Runner](MOST_REMEMBERED)
        self._traced = Recent[Hashable, tuple[Traced, Captures]](MOST_REMEMBERED)

    def on(self, target: str, *, simulate: bool) -> Launcher:
        return Launcher(self.definition, self._source, target, simulate=simulate)

    @cached_property
    def chip(self) -> Chip:
        return target_for(self._target, (), simulate=self._simulate).chip

    def sorted(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """The tensors, the scalars and the constants."""
        try:
            return self._sort(*arguments, **keywords)
        except TypeError as error:
            raise InputError(str(error)) from None

    def read(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Given, list[int], tuple[Any, ...]]:
        """Also gives each tensor's address, and the scalars."""
        arrays, scalars, constants = self.sorted(arguments, keywords)
        signatures: list[Signature] = []
        addresses = []
        try:
            for array in arrays:
                signature, address = READERS[type(array)](array)
                signatures.append(signature)
                addresses.append(address)
        except (FusewrightError, RuntimeError) as error:
            raise self._refusal(self.tensors[len(signatures)], error) from None
        return tuple.__new__(Given, (tuple(signatures), constants)), addresses, scalars

    def prepare(self, launch: Geometry, given: Given) -> Runner:
        key = launch.threads, len(launch.grid), given[0], *map(exactly, given[1])
        try:
            runner = self._prepared.get(key)
        except TypeError:
            raise self.unhashable(given) from None
        if not (
            runner and launch.blocks <= runner.traced.most_count and runner.captures.are_current()
        ):
            tensors, target = self._survey(given)
            traced, captures = self._trace(launch, given, tensors, target)
            for n, (formal, tensor) in enumerate(zip(self.tensors, tensors, strict=True)):
                if traced.writes(n) and not tensor.is_writable:
                    raise self._refusal(formal, "the kernel writes to it, but it is read-only")
            runner = runner_for(traced, tensors, target)
            runner.captures, runner.rows = captures, self._rows(tensors)
            self._prepared.keep(key, runner)
        return runner

    def compile(self, launch: Geometry, given: Given) -> Code:
        tensors, target = self._survey(given)
        traced, _ = self._trace(launch, given, tensors, target)
        return generate([traced.kernel], target.chip)[0]

    def stored(
        self, launch: Geometry, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> list[Any]:
        given, arrays = self.read(arguments, keywords)[0], self.sorted(arguments, keywords)[0]
        traced = self.prepare(launch, given).traced
        return [array for n, array in enumerate(arrays) if traced.writes(n)]

    def _survey(self, given: Given) -> tuple[list[Description], Target]:
        tensors = []
        for formal, signature in zip(self.tensors, given.signatures, strict=True):
            try:
                tensors.append(describe(signature))
            except FusewrightError as error:
                raise self._refusal(formal, error) from None
            if formal.kind is FormalKind.DYNAMIC_TENSOR and not tensors[-1].type.shape:
                raise self._refusal(formal, "a dynamic tensor has at least one dimension")
        return tensors, target_for(self._target, tensors, simulate=self._simulate)

    def _rows(self, tensors: Sequence[Description]) -> tuple[int, ...]:
        pairs = zip(self.tensors, tensors, strict=True)
        return tuple(t.type.shape[0] for f, t in pairs if f.kind is FormalKind.DYNAMIC_TENSOR)

    def _trace(
        self, launch: Geometry, given: Given, tensors: Sequence[Description], target: Target
    ) -> tuple[Traced, Captures]:
        known: dict[Formal, Any] = dict(zip(self.constants, given.constants, strict=True))
        for formal, tensor in zip(self.tensors, tensors, strict=True):
            # The simulator checks against the true size, so it alone specialises on that.
            is_open = formal.kind is FormalKind.DYNAMIC_TENSOR and not target.simulate
            known[formal] = tensor.type.with_most_rows() if is_open else tensor.type
        arguments = tuple(known.get(formal) for formal in self.definition.formals)
        key = target.chip, launch.threads, len(launch.grid), exactly(arguments)
        try:
            found = self._traced.get(key)
        except TypeError:
            raise self.unhashable(given) from None
        count = max(launch.blocks, *launch.grid, *self._rows(tensors))
        if found is None or count > found[0].most_count or not found[1].are_current():
            traced = specialise(
                self.definition,
                target.chip,
                arguments,
                launch.threads,
                [None] * len(launch.grid),
                is_guarded=target.chip.family is Family.CPU and not target.simulate,
                launched_count=MOST_BLOCKS if found and count > found[0].most_count else count,
            )
            found = traced, Captures([self._source, *given.constants])
            self._traced.keep(key, found)
        return found

    def unhashable(self, given: Given) -> InputError:
        for formal, constant in zip(self.constants, given.constants, strict=True):
            try:
                hash(constant)
            except TypeError:
                return self._refusal(formal, f"a constant is hashable, unlike {constant!r}")
        return InputError(f"the arguments of {self.definition.name} cannot be hashed")

    def _refusal(self, formal: Formal, problem: object) -> InputError:
        return InputError(f"argument `{formal.name}` of {self.definition.name}: {problem}")


def exactly(constant: Any) -> Any:
    """A key that tells apart what Python holds equal: 1, 1.0 and True, or 0.0 and -0.0."""
    kind = type(constant)
    if kind in _SIMPLE:
        return constant
    if isinstance(constant, tuple):
        return kind, *map(exactly, constant)
    return kind, constant.hex() if kind is float else constant


def _sorter(source: FunctionType, *groups: Sequence[Formal]) -> Callable[..., Any]:
    """A function with the same parameters, which gives its arguments in groups.

    Python binds arguments twenty times as fast as `inspect` does.
    """
    parameters = inspect.signature(source).parameters.values()
    bare = inspect.Signature([inspect.Parameter(each.name, each.kind) for each in parameters])
    tuples = "".join(f"({''.join(f'{each.name},' for each in group)})," for group in groups)
    sorter: FunctionType = eval(f"lambda {str(bare)[1:-1]}: ({tuples})")
    sorter.__qualname__ = source.__name__
    sorter.__defaults__, sorter.__kwdefaults__ = source.__defaults__, source.__kwdefaults__
    return sorter
