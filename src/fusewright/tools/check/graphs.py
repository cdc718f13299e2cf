"""Cases of a whole graph, which must take the schedule or the routine that it is named for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, helper, numpy_helper, parser

from fusewright import passes
from fusewright.core.dtypes import Array, DType
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.fusion.nest import Nest
from fusewright.graph import builder as b
from fusewright.graph.nodes import Graph
from fusewright.graph.reference import evaluate
from fusewright.kernel import ir
from fusewright.plan.launches import Launch
from fusewright.runtime.device import CompiledPlan
from fusewright.schedule.heuristics import Schedule
from fusewright.target.chip import Chip
from fusewright.tools.check.case import Case, CaseFailure, PlanTrial

# With few processors, small tensors get the configs that large ones get on a whole chip. And every
# card with that chip runs the same kernels, as does the simulator.
PROCESSORS = 4


class Workload(NamedTuple):
    graph: Graph
    feeds: Mapping[str, Array]
    wanted: Mapping[str, Array] | None = None  # where the reference cannot say


class Draws:
    """Seeded values. Those of float32 fit TF32, so that one tolerance serves both."""

    def __init__(self, dtype: DType = DType.F32) -> None:
        self.dtype, self.rng = dtype, np.random.default_rng(0)

    def __call__(self, *shape: int, scale: float = 1.0, dtype: DType | None = None) -> Array:
        dtype = dtype or self.dtype
        if dtype.is_integer:
            low, high = map(int, dtype.limits)
            return self.rng.integers(low, high + 1, shape).astype(dtype.numpy)
        values = scale * self.rng.standard_normal(shape, np.float32)
        return values.astype(np.float16).astype(dtype.numpy)


def built(function: Callable[..., b.Proxy | Sequence[b.Proxy]], *arrays: Array) -> Workload:
    feeds = {f"x{n}": each for n, each in enumerate(arrays)}
    inputs = [b.placeholder(name, DType.of(x.dtype), x.shape) for name, x in feeds.items()]
    results = function(*inputs)
    listed = [results] if isinstance(results, b.Proxy) else results
    return Workload(b.finish(inputs, {f"y{n}": each for n, each in enumerate(listed)}), feeds)


def onnx_model(nodes: str, feeds: Mapping[str, Array], **weights: Array) -> ModelProto:
    """From nodes in ONNX's syntax, of which one gives `y`."""
    header = '<ir_version: 12, opset_import: ["" : 24, "com.microsoft" : 1]>'
    model = parser.parse_model(f"{header} check () => (y) {{ {nodes} }}")
    for name, x in feeds.items():
        kind = helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, kind, x.shape))
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def onnx_code(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype.numpy))


def imported(model: ModelProto, feeds: Mapping[str, Array]) -> Workload:
    return Workload(OnnxModel(model).graph({name: x.shape for name, x in feeds.items()}), feeds)


def written(nodes: str, feeds: Mapping[str, Array], **weights: Array) -> Workload:
    return imported(onnx_model(nodes, feeds, **weights), feeds)


def products_of(kernel: ir.Kernel) -> set[tuple[DType, ...]]:
    """The types of the operands of each of its matrix instructions."""
    found: set[tuple[DType, ...]] = set()
    for each in ir.walk(kernel.body):
        if isinstance(each, ir.Mma | ir.WgmmaBatch | ir.ScaledMma):
            found.add(each.atom.warp.operands)
    return found


@dataclass(frozen=True)
class Takes:
    """A launch that a plan must have."""

    kind: type[Any]  # of schedule
    test: Callable[[Any], object] = lambda config: True
    steps: type[Any] | None = None  # a matmul's kind of step
    has: Callable[[ir.Kernel], object] = lambda kernel: True

    def suits(self, config: Any) -> bool:
        is_kind = type(config) is self.kind and (not self.steps or config.kind is self.steps)
        return is_kind and bool(self.test(config))

    def plan(self, graph: Graph, chip: Chip) -> CompiledPlan:
        """The likeliest config that suits is chosen, as if by tuning."""
        texts: set[str] = set()

        def choose(options: Mapping[Nest, Sequence[Schedule]]) -> dict[Nest, Schedule]:
            firsts = {nest: next(filter(self.suits, each), None) for nest, each in options.items()}
            chosen = {nest: config for nest, config in firsts.items() if config}
            texts.update(map(repr, chosen.values()))
            return chosen

        plan = passes.plan(graph, chip, choose)
        if not any(self.has(x.kernel) for x in plan.launches if texts & {*x.config.split("; ")}):
            raise _missed(plan.launches)
        return CompiledPlan(plan, chip)


@dataclass(frozen=True)
class Launches:
    routines: tuple[Callable[..., None], ...]

    def plan(self, graph: Graph, chip: Chip) -> CompiledPlan:
        plan = passes.plan(graph, chip)
        if {each.__name__ for each in self.routines} - {x.kernel.name for x in plan.launches}:
            raise _missed(plan.launches)
        return CompiledPlan(plan, chip)


def _missed(launches: Sequence[Launch]) -> CaseFailure:
    taken = ", ".join(f"{each.kernel.name} {each.config}".strip() for each in launches)
    return CaseFailure(f"it did not take the path that it is named for, but {taken}")


def graph_case(name: str, chip: Chip, make: Callable[[], Workload], path: Takes | Launches) -> Case:
    def prepare() -> PlanTrial:
        graph, feeds, wanted = make()
        compiled = path.plan(graph, replace(chip, processors=PROCESSORS))
        return PlanTrial(compiled, feeds, wanted or evaluate(graph, feeds))

    covers = path.routines if isinstance(path, Launches) else (path.kind, path.steps)
    return Case(name, prepare, covers)
