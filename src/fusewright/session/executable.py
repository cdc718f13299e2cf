"""A model on a target, compiled for its first shapes and then for ranges of them. Internal."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from fusewright import passes
from fusewright.core.dtypes import Array
from fusewright.core.system import forking
from fusewright.errors import InputError
from fusewright.frontend.onnx.model import InputSpec, NeedsValues
from fusewright.frontend.onnx.stage import Rest, Stage
from fusewright.graph.nodes import Graph, Shape
from fusewright.plan import tuning
from fusewright.plan.launches import Launch, Plan
from fusewright.runtime.device import AnyArray, CompiledPlan, Device, Feeds, LoadedPlan
from fusewright.runtime.targets import Target
from fusewright.session.capacities import Coverage, History
from fusewright.session.signature import Signature
from fusewright.session.stages import GraphBuilder, Preparer, Staged, rest_of
from fusewright.target.compile import Code

__all__ = ["Executable", "GraphBuilder", "Snapshot", "Specialisation"]

MOST_SPECIALISATIONS = 32

# Compiling and loading share tables across programs. A run of what is ready takes no part in this.
_preparing = forking.lock()


class Specialisation:
    """The model at one set of shapes and of values that are used as shapes, or over `coverage`."""

    def __init__(
        self, compiled: CompiledPlan, coverage: Coverage | None = None, rest: Rest | None = None
    ) -> None:
        self.compiled, self.coverage = compiled, coverage
        self.rest = rest  # the stages that follow, if any
        self.loaded: LoadedPlan | None = None


@dataclass(frozen=True)
class Snapshot:
    """What an executable has compiled and learnt, apart from any device."""

    history: History
    used_as_shapes: tuple[str, ...]
    plans: tuple[tuple[_Key, CompiledPlan, Coverage | None], ...]  # the latest run's is last


class Executable:
    def __init__(
        self,
        signature: Signature,
        build: GraphBuilder,
        target: Target,
        *,
        tune: bool = False,
        device: Device | None = None,
        lazy: bool = False,
    ) -> None:
        """Executables that are given one `device` share their constants, and can share state.

        One that is not `lazy` compiles at once, if its shapes are all known.
        """
        self.signature, self.target, self._build = signature, target, build
        if device is not None:
            self.device = device
        if tune and target.simulate:
            raise InputError("`tune` times kernels on a device, so it cannot go with `simulate`")
        self._tuner = partial(tuning.tune, chip=target.chip, device=self.device) if tune else None
        self._used_as_shapes: tuple[str, ...] = ()
        self._history = History(signature.inputs)
        self._recent: OrderedDict[_Key, Specialisation] = OrderedDict()
        self._general: list[tuple[_Key, Specialisation]] = []  # a copy, for any thread to read
        self._latest: Specialisation | None = None
        if not lazy and (shapes := signature.static_shapes) is not None:
            with _preparing, suppress(NeedsValues):
                self._latest = self._compile(shapes, {})
                if not target.named:
                    self._load(self._latest)

    @classmethod
    def from_graph(cls, graph: Graph, target: Target, device: Device | None = None) -> Executable:
        specs = [InputSpec(each.name, each.dtype, each.shape, False) for each in graph.inputs]
        return cls(Signature(specs), lambda shapes, values: graph, target, device=device)

    @cached_property
    def device(self) -> Device:
        return self.target.open()

    @property
    def latest(self) -> Specialisation:
        if self._latest is None:
            raise InputError(
                "the program has no kernels yet, because they depend on its inputs: run it "
                "first, or pin its dynamic dimensions with `shapes`"
            )
        return self._latest

    @property
    def plan(self) -> Plan:
        return self.latest.compiled.plan

    @property
    def loaded(self) -> LoadedPlan:
        return self._load(self.latest)

    @property
    def launched(self) -> list[tuple[Launch, Code]]:
        """Every launch of the latest run, in order."""
        latest = self.latest
        plans = latest.loaded.ran if isinstance(latest.loaded, Staged) else [latest.compiled]
        return [
            (launch, each.code[launch.kernel]) for each in plans for launch in each.plan.launches
        ]

    def snapshot(self) -> Snapshot:
        with _preparing:
            items = sorted(self._recent.copy().items(), key=lambda item: item[1] is self._latest)
            plans = tuple((key, s.compiled, s.coverage) for key, s in items if s.rest is None)
            return Snapshot(copy.deepcopy(self._history), self._used_as_shapes, plans)

    def restore(self, snapshot: Snapshot) -> None:
        """Takes the plans that an executable of the same model compiled before."""
        with _preparing:
            self._history, self._used_as_shapes = snapshot.history, snapshot.used_as_shapes
            for key, compiled, coverage in snapshot.plans:
                self._latest = self._add(key, Specialisation(compiled, coverage))

    def prepare(self, feeds: Mapping[str, object]) -> tuple[LoadedPlan, dict[str, AnyArray]]:
        """Checks a caller's feeds. Gives the plan for them, and the feeds as it takes them."""
        tensors = self.signature.accept(feeds, self.device.accept)
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        values = self._values(tensors)
        key = _key(shapes, values)
        try:
            self._recent.move_to_end(key)
            found = self._recent[key]
        except KeyError:
            self.signature.check_shapes(shapes)
            found = self._covering(shapes, values) or self._specialise(shapes, tensors)
        self._latest = found
        if found.coverage:
            tensors = found.coverage.feeds(tensors, self._history.sizes(shapes))
        return found.loaded or self._load(found), tensors

    def _values(self, tensors: Feeds) -> dict[str, Array]:
        """Copies, since a graph may keep them as constants."""
        specs = self.signature.inputs
        return {n: np.array(tensors[n], specs[n].dtype.numpy) for n in self._used_as_shapes}

    def _covering(
        self, shapes: Mapping[str, Shape], values: Mapping[str, Array]
    ) -> Specialisation | None:
        wanted = _key({}, values).values
        for key, each in self._general:
            if key.values == wanted and each.coverage and self._history.fits(each.coverage, shapes):
                with suppress(KeyError):  # another thread has dropped it
                    self._recent.move_to_end(key)
                return each
        return None

    def _generalise(
        self, shapes: Mapping[str, Shape], values: Mapping[str, Array]
    ) -> Specialisation | None:
        """Values that are new may change with every shape, so they get an exact plan."""
        key = _key({}, values)._replace(shapes=object())
        if values and not any(each.values == key.values for each in self._recent.copy()):
            self._history.record(shapes)
            return None
        found = self._history.generalise(shapes, lambda symbolic: self._build(symbolic, values))
        return found and self._keep(key, *found)

    def _specialise(self, shapes: Mapping[str, Shape], tensors: Feeds) -> Specialisation:
        with _preparing:
            while True:
                values = self._values(tensors)
                try:
                    return (
                        self._recent.get(_key(shapes, values))
                        or self._covering(shapes, values)
                        or self._generalise(shapes, values)
                        or self._compile(shapes, values)
                    )
                except NeedsValues as needed:
                    if values.keys() >= set(needed.names):
                        raise
                    self._used_as_shapes = tuple(sorted({*values, *needed.names}))

    def _compile(self, shapes: Mapping[str, Shape], values: Mapping[str, Array]) -> Specialisation:
        return self._keep(_key(shapes, values), self._build(shapes, values))

    def _keep(self, key: _Key, graph: Graph, coverage: Coverage | None = None) -> Specialisation:
        chip = self.target.chip
        compiled = CompiledPlan(passes.plan(graph, chip, self._tuner), chip)
        if not self.target.simulate:
            _ = compiled.code  # so that a chip that is absent gets its errors now too
        return self._add(key, Specialisation(compiled, coverage, rest_of(graph)))

    def _add(self, key: _Key, made: Specialisation) -> Specialisation:
        self._recent[key] = made
        if len(self._recent) > MOST_SPECIALISATIONS:
            self._recent.popitem(last=False)
        self._general = [item for item in self._recent.copy().items() if item[1].coverage][::-1]
        return made

    def _load(self, specialisation: Specialisation) -> LoadedPlan:
        with _preparing:
            if specialisation.loaded is None:
                compiled, rest = specialisation.compiled, specialisation.rest
                loaded = self.device.load(compiled)
                if rest:
                    start = partial(_open, self.target, self._tuner is not None, self.device)
                    loaded = Staged(loaded, compiled, rest, self.device, start)
                specialisation.loaded = loaded
            return specialisation.loaded


def _open(target: Target, tune: bool, device: Device, stage: Stage) -> Preparer:
    signature = Signature(stage.inputs)
    executable = Executable(signature, stage.graph, target, tune=tune, device=device, lazy=True)

    def prepare(feeds: Feeds) -> tuple[LoadedPlan, CompiledPlan, Feeds]:
        loaded, tensors = executable.prepare(feeds)
        return loaded, executable.latest.compiled, tensors

    return prepare


class _Key(NamedTuple):
    shapes: Hashable
    values: Hashable


def _key(shapes: Mapping[str, Shape], values: Mapping[str, Array]) -> _Key:
    held = [(name, value.shape, value.tobytes()) for name, value in values.items()]
    return _Key(tuple(shapes.values()), tuple(held))
