"""A model on a target, compiled for its first shapes and then for ranges of them. Internal."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import cached_property, partial

import numpy as np

from fusewright import pipeline, tuning
from fusewright.capacities import Coverage, History
from fusewright.dtypes import Array
from fusewright.errors import InputError
from fusewright.frontend.onnx_model import InputSpec, NeedsValues
from fusewright.graph.nodes import Graph, Shape
from fusewright.runtime.device import CompiledPlan, Device, Feeds, LoadedPlan, Tensor
from fusewright.runtime.targets import Target
from fusewright.schedule.plan import Launch, Plan
from fusewright.signature import Signature
from fusewright.target.compile import Code

MOST_SPECIALISATIONS = 32

GraphBuilder = Callable[[Mapping[str, Shape], Mapping[str, Array]], Graph]

# Compiling and loading share tables across programs. A run of what is ready takes no part in this.
_preparing = threading.RLock()


def _after_fork_in_child() -> None:
    global _preparing
    _preparing = threading.RLock()  # its holder may not have been copied


os.register_at_fork(after_in_child=_after_fork_in_child)


class Specialisation:
    """The model at one set of shapes and of values that are used as shapes, or over `coverage`."""

    def __init__(self, compiled: CompiledPlan, coverage: Coverage | None = None) -> None:
        self.compiled, self.coverage = compiled, coverage
        self.rest: object | None = None  # the stages that follow, if any
        self.loaded: LoadedPlan | None = None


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
        self._recent: OrderedDict[Hashable, Specialisation] = OrderedDict()
        self._general: list[tuple[Hashable, Specialisation]] = []  # a copy, for any thread to read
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
        compiled = self.latest.compiled
        return [(launch, compiled.code[launch.kernel]) for launch in compiled.plan.launches]

    def adopt(self, shapes: Mapping[str, Shape], compiled: CompiledPlan) -> None:
        """Takes a plan that was compiled before, for these shapes, in place of compiling it."""
        with _preparing:
            self._latest = self._recent[_key(shapes, {})] = Specialisation(compiled)

    def prepare(self, feeds: Mapping[str, object]) -> tuple[LoadedPlan, dict[str, Tensor]]:
        """Checks a caller's feeds. Gives the plan for them, and the feeds as it takes them."""
        tensors = self.signature.accept(feeds, self.device.accept)
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        key = _key(shapes, self._values(tensors))
        try:
            self._recent.move_to_end(key)
            found = self._recent[key]
        except KeyError:
            self.signature.check_shapes(shapes)
            found = self._covering(shapes) or self._specialise(shapes, tensors)
        self._latest = found
        if found.coverage:
            tensors = found.coverage.feeds(tensors, self._history.sizes(shapes))
        return found.loaded or self._load(found), tensors

    def _values(self, tensors: Feeds) -> dict[str, Array]:
        """Copies, since a graph may keep them as constants."""
        specs = self.signature.inputs
        return {n: np.array(tensors[n], specs[n].dtype.numpy) for n in self._used_as_shapes}

    def _covering(self, shapes: Mapping[str, Shape]) -> Specialisation | None:
        for key, each in self._general:
            if each.coverage and self._history.fits(each.coverage, shapes):
                with suppress(KeyError):  # another thread has dropped it
                    self._recent.move_to_end(key)
                return each
        return None

    def _generalise(self, shapes: Mapping[str, Shape]) -> Specialisation | None:
        found = self._history.generalise(shapes, lambda symbolic: self._build(symbolic, {}))
        return found and self._keep(object(), *found)

    def _specialise(self, shapes: Mapping[str, Shape], tensors: Feeds) -> Specialisation:
        with _preparing:
            is_new = not self._used_as_shapes and _key(shapes, {}) not in self._recent
            if is_new and (general := self._covering(shapes) or self._generalise(shapes)):
                return general
            while True:
                values = self._values(tensors)
                try:
                    return self._recent.get(_key(shapes, values)) or self._compile(shapes, values)
                except NeedsValues as needed:
                    if values.keys() >= set(needed.names):
                        raise
                    self._used_as_shapes = tuple(sorted({*values, *needed.names}))

    def _compile(self, shapes: Mapping[str, Shape], values: Mapping[str, Array]) -> Specialisation:
        return self._keep(_key(shapes, values), self._build(shapes, values))

    def _keep(
        self, key: Hashable, graph: Graph, coverage: Coverage | None = None
    ) -> Specialisation:
        chip = self.target.chip
        compiled = CompiledPlan(pipeline.plan(graph, chip, self._tuner), chip)
        if not self.target.simulate:
            _ = compiled.code  # so that a chip that is absent gets its errors now too
        made = self._recent[key] = Specialisation(compiled, coverage)
        if len(self._recent) > MOST_SPECIALISATIONS:
            self._recent.popitem(last=False)
        self._general = [item for item in self._recent.copy().items() if item[1].coverage][::-1]
        return made

    def _load(self, specialisation: Specialisation) -> LoadedPlan:
        with _preparing:
            if specialisation.loaded is None:
                specialisation.loaded = self.device.load(specialisation.compiled)
            return specialisation.loaded


def _key(shapes: Mapping[str, Shape], values: Mapping[str, Array]) -> Hashable:
    return (*shapes.values(), *[(name, value.tobytes()) for name, value in values.items()])
