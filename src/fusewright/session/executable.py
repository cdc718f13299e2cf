"""A model on a target, whose inputs a caller feeds by name. Internal."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from fusewright.frontend.inputs import InputSpec, NeedsValues
from fusewright.graph.nodes import Graph, Shape
from fusewright.runtime.device import AnyArray, Device, Feeds
from fusewright.runtime.targets import Target
from fusewright.session.compiler import PREPARING, Compiler
from fusewright.session.history import History
from fusewright.session.patterns import Request
from fusewright.session.plans import Link, PlanCache, SizedPlan
from fusewright.session.signature import Signature
from fusewright.session.stages import GraphBuilder
from fusewright.session.up_front import compile_ranges


class Executable(PlanCache):
    def __init__(self, signature: Signature, build: GraphBuilder, compiler: Compiler) -> None:
        declared = {name: spec.shape for name, spec in signature.inputs.items()}
        super().__init__(build, compiler, History(declared))
        self.signature = signature
        self._is_loaded = False

    @classmethod
    def from_graph(cls, graph: Graph, target: Target, device: Device | None = None) -> Executable:
        specs = [InputSpec(each.name, each.dtype, each.shape, False) for each in graph.inputs]
        return cls(Signature(specs), lambda shapes, values: graph, Compiler(target, device)).ready()

    def ready(self) -> Executable:
        """Compiles at once, if its shapes are all known or have ranges."""
        with PREPARING:
            if self.signature.ranges:
                compile_ranges(self, self.signature)
            elif (shapes := self.signature.static_shapes) is not None:
                with suppress(NeedsValues):
                    self.make(Request(shapes), None, logs=False)
        if not self.compiler.target.named:
            self.load()
        return self

    def load(self) -> None:
        """Puts the latest plan on the device, and all that were made up front."""
        if self.plans:
            self.latest.load()
        self._load_up_front()

    def prepare(self, feeds: Mapping[str, object]) -> tuple[SizedPlan, dict[str, AnyArray]]:
        """Checks a caller's feeds. Gives the plan for them, and the feeds as it takes them."""
        tensors = self.signature.accept(feeds, self.compiler.device.accept)
        return self.plan_for({name: each.shape for name, each in tensors.items()}, tensors), tensors

    def _fit(self, shapes: Mapping[str, Shape], feeds: Feeds, link: Link | None) -> SizedPlan:
        self.signature.check_shapes(shapes)
        self._load_up_front()
        return super()._fit(shapes, feeds, link)

    def _load_up_front(self) -> None:
        if not self._is_loaded:
            for plan in (plan for cache in self.caches() for plan in cache.plans):
                if plan.is_up_front:
                    plan.load()
            self._is_loaded = True
