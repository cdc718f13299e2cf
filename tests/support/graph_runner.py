"""Graphs that tests build by hand: planning them, running them, and looking into their kernels."""

from dataclasses import replace

import numpy as np

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.fusion.groups import Group
from fusewright.graph import builder as b
from fusewright.graph.reference import evaluate
from fusewright.kernel import ir
from fusewright.plan.planner import schedule
from fusewright.runtime.device import CompiledPlan
from fusewright.runtime.targets import Target, find_target
from fusewright.schedule.heuristics import candidates
from fusewright.session.executable import Executable
from fusewright.session.program import Program
from fusewright.target.chips import named_chip
from fusewright.tools.tolerance import mismatch

SM_90, SM_80 = named_chip("sm_90"), named_chip("sm_80")
# With few processors, small tensors get the configs that large ones get on a real chip.
SMALL_GPU = replace(SM_90, processors=2)
WIDE_WARPS = replace(SM_80, name="wide_warps", lanes=64, atoms=(), processors=4)


class Sketch:
    """Collects a graph's inputs, with seeded values for them."""

    def __init__(self, dtype=DType.F32, seed=0):
        self.dtype, self.rng = dtype, np.random.default_rng(seed)
        self.inputs, self.feeds = [], {}

    def normal(self, *shape, scale=1.0):
        return (scale * self.rng.standard_normal(shape, np.float32)).astype(self.dtype.numpy)

    def fed(self, value):
        name, value = f"x{len(self.inputs)}", np.asarray(value)
        self.feeds[name] = value
        self.inputs.append(b.placeholder(name, DType.of(value.dtype), value.shape))
        return self.inputs[-1]

    def input(self, *shape):
        return self.fed(self.normal(*shape))

    def unfed(self, *shape, dtype=None):
        """An input without a value, for a graph that is only planned."""
        self.inputs.append(b.placeholder(f"x{len(self.inputs)}", dtype or self.dtype, shape))
        return self.inputs[-1]

    def weights(self, *shape, scale=1.0):
        return b.constant(self.normal(*shape, scale=scale))

    def graph(self, *outputs):
        return b.finish(self.inputs, {f"y{place}": each for place, each in enumerate(outputs)})

    def check(self, target, *outputs):
        return check(self.graph(*outputs), self.feeds, target)


def executable(graph, target):
    """`target` is what the fixture of that name gives, or a chip to simulate."""
    if isinstance(target, dict):
        found = find_target(target["target"], simulate=target.get("simulate", False))
        return Executable.from_graph(graph, found)
    return Executable.from_graph(graph, Target(target, simulate=True))


def run(graph, feeds, target):
    return Program(executable(graph, target)).run(feeds)


def check(graph, feeds, target):
    """Holds a graph's results against the reference, and gives the executable that made them."""
    compiled = executable(graph, target)
    problem = mismatch(Program(compiled).run(feeds), evaluate(graph, feeds))
    assert problem is None, problem
    return compiled


def groups(graph, chip=SM_90):
    """One for each launch, found without scheduling."""
    return passes.fused(graph, chip).groups


def configs(graph, chip=SM_90):
    fused = (group for group in groups(graph, chip) if isinstance(group, Group))
    return [candidates(group.algorithm, chip)[0] for group in fused]


def only_launch(graph, chip=SM_90):
    (launch,) = passes.plan(graph, chip).launches
    return launch


def generic_launch(graph, chip):
    """The only launch, under the schedule that takes any nest."""
    fused = passes.fused(graph, chip)
    (launch,) = schedule(fused, chip, plain={fused.groups[0].algorithm.nest})[0].launches
    return launch


def statements(body, kind):
    return [each for each in ir.walk(body) if isinstance(each, kind)]


def loads_from(launch, name, body=None):
    """The loads of one buffer, in a launch's kernel or in a part of it."""
    pairs = zip(launch.kernel.parameters, launch.arguments, strict=True)
    wanted = {parameter for parameter, buffer in pairs if buffer.name == name}
    loads = statements(launch.kernel.body if body is None else body, ir.Load)
    return [load for load in loads if load.memory in wanted]


def access_bytes(load):
    """How much of a load one instruction can read."""
    if load.offset.type.width > 1:
        return load.memory.dtype.bytes
    return min(load.result.type.width, load.alignment) * load.memory.dtype.bytes


def check_config(graph, feeds, chip, pick, change=lambda kernel: kernel):
    """Simulates a one-kernel graph under the config that `pick` takes from its candidates.

    `change` may alter the kernel first. Gives the kernel, and the simulator's report.
    """
    plan = passes.plan(graph, chip, lambda options: {n: pick(each) for n, each in options.items()})
    (launch,) = plan.launches
    launch = replace(launch, kernel=change(launch.kernel))
    device = Target(chip, simulate=True).open()
    loaded = device.load(CompiledPlan(replace(plan, launches=(launch,)), chip))
    problem = mismatch(loaded.run(feeds), evaluate(graph, feeds))
    assert problem is None, problem
    return launch.kernel, loaded.reports[0]


def without_barrier(kernel, barrier):
    def stripped(body):
        bodies = ("body", "then", "otherwise")
        return tuple(
            replace(each, **{n: stripped(getattr(each, n)) for n in bodies if hasattr(each, n)})
            for each in body
            if each is not barrier
        )

    return replace(kernel, body=stripped(kernel.body))
