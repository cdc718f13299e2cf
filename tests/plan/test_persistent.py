"""Producer warps and persistent blocks in a schedule: look-ups, early weights, and siblings."""

from dataclasses import replace

import onnx.parser
import pytest

import fusewright as fw
from fusewright import lang as fl
from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.errors import KernelError
from fusewright.graph import builder as b
from fusewright.graph.reference import evaluate
from fusewright.kernel import ir
from fusewright.kernel.roles import forks
from fusewright.plan.arena import Arena
from fusewright.plan.overlap import check_overlap
from fusewright.runtime.device import CompiledPlan
from fusewright.runtime.targets import Target
from fusewright.schedule.gpu.matmul import TiledMatmul
from fusewright.schedule.gpu.tiling import Shape
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from fusewright.target.nvidia.chips import needs_own_chip
from fusewright.tools.tolerance import mismatch
from tests.support import ptxas
from tests.support.graph_runner import SM_90, Sketch, check_config, loads_from, statements


def persistent(rows=128, columns=64, depth=64, producers=4, resident_blocks=1):
    """So few blocks that each takes several tiles."""

    def pick(configs):
        base = next(each for each in configs if isinstance(each, TiledMatmul))
        product = replace(base.product, chip=replace(base.product.chip, processors=3), outlines={})
        fields = Shape(rows, columns, (8, 1)), depth, 3, 1, base.order, product, (None, None)
        return TiledMatmul(*fields, resident_blocks, is_persistent=True, producers=producers)

    return pick


def experts(s, tiles=4, rows=128, columns=128, depth=320):
    """Gathered rows, which threads copy, times chosen weights, which TMA brings."""
    x = b.gather(s.input(50, depth), s.fed(s.rng.integers(0, 50, (tiles, rows), "int32")))
    weights = s.weights(3, columns, depth, scale=depth**-0.5)
    chosen = b.gather(weights, s.fed(s.rng.integers(0, 3, tiles, "int32")))
    return s.graph(b.matmul(x, b.transpose(chosen, [0, 2, 1])))


def launch_of(graph, pick):
    plan = passes.plan(graph, SM_90, lambda options: {n: pick(x) for n, x in options.items()})
    return plan, plan.launches[0]


@pytest.mark.parametrize(
    ("chip", "producers"), [("sm_90", 4), ("sm_90", 1), ("sm_90", 0), ("sm_80", 4), ("gfx950", 4)]
)
def test_gathered_rows_times_chosen_weights(chip, producers):
    s = Sketch(DType.F16)
    kernel, _ = check_config(experts(s), s.feeds, named_chip(chip), persistent(producers=producers))
    assert kernel.threads == (8 + producers * (chip == "sm_90")) * kernel.lanes


def test_producers_look_up_once_for_each_tile():
    _, launch = launch_of(experts(Sketch(DType.F16)), persistent())
    (fork,) = forks(launch.kernel)
    producers = fork.roles[1].body
    assert loads_from(launch, "x1", producers) and loads_from(launch, "x2", producers)
    *_, steps = statements(producers, ir.For)
    assert statements(steps.body, ir.AsyncCopy) and not statements(steps.body, ir.Load)
    accesses = [type(each) for each in statements(producers, ir.Load | ir.Store)]
    assert accesses == [ir.Load] * 9 + [ir.Store] * 9  # no load waits behind a fault's store


@pytest.mark.parametrize(("rows", "resident_blocks"), [(128, 1), (256, 1), (128, 2)])
def test_gathering_producers_do_not_spill(rows, resident_blocks):
    graph = experts(Sketch(DType.F16), 64, rows, 128, 2880)
    pick = persistent(rows, 64, 128 // resident_blocks * 128 // rows, 4, resident_blocks)
    _, launch = launch_of(graph, pick)
    ptx = generate([launch.kernel], SM_90)[0].assembly
    used = ptxas.assemble(ptx, "sm_90")
    assert (used.stack, used.registers) == (0, launch.kernel.most_registers)
    assert "cp.async.mbarrier.arrive.noinc" in ptx
    after_wait = ptx.split("wgmma.fence")[0].rsplit("mbarrier.try_wait", 1)[1]
    assert "fence.proxy.async" in after_wait


def test_weights_leave_before_the_wait_and_every_role_waits():
    s = Sketch(DType.F16)
    graph = s.graph(b.matmul(s.input(256, 320), s.weights(320, 128, scale=0.05)))
    kernel, report = check_config(graph, s.feeds, SM_90, persistent())
    assert any(each.access is ir.Access.CONSTANT for each in report.early_reads)
    (fork,) = forks(kernel)
    assert all(statements(role.body, ir.GridDependencyWait) for role in fork.roles)

    body = tuple(each for each in fork.roles[1].body if not isinstance(each, ir.GridDependencyWait))
    careless = replace(fork, roles=(fork.roles[0], replace(fork.roles[1], body=body)))
    faulty = replace(kernel, body=(*kernel.body[:-1], careless))
    _, launch = launch_of(graph, persistent())
    with pytest.raises(KernelError, match="must wait for its producer unconditionally"):
        check_overlap([replace(launch, kernel=faulty)], Arena({}, 0))


def test_products_side_by_side_each_have_their_producers():
    s = Sketch(DType.F16)
    x = s.input(256, 256)
    graph = s.graph(*(b.matmul(x, s.weights(256, n, scale=0.06)) for n in (192, 128)))
    plan, launch = launch_of(graph, persistent())
    assert len(plan.launches) == 1 and len(forks(launch.kernel)) == 2
    loaded = Target(SM_90, simulate=True).open().load(CompiledPlan(plan, SM_90))
    assert mismatch(loaded.run(s.feeds), evaluate(graph, s.feeds)) is None
    used = ptxas.assemble(generate([launch.kernel], SM_90)[0].assembly, "sm_90")
    assert (used.stack, used.registers) == (0, 168)


@fl.kernel
def _fetch(x: fl.Tensor, out: fl.Tensor):
    (tile,) = fl.Pipeline(lambda _: [x], 1, stages=1, producers=4).wait(0)
    out[fl.thread() // 32, fl.lane()] = tile[fl.thread() // 32, fl.lane()]


def test_a_saved_program_keeps_its_roles(tmp_path):
    @fl.onnx_operator("com.example.roles", "Fetch")
    def fetch(x):
        _fetch[1, 256](x, out := fl.Placeholder(x.shape, x.dtype))
        return out

    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "com.example.roles": 1]>
        fetch (float[8, 32] x) => (float[8, 32] y) { y = com.example.roles.Fetch(x) }
    """)
    fw.compile(model, target="sm_90").save(tmp_path / "fetch.fw")
    (launch,) = fw.load(tmp_path / "fetch.fw", target="sm_90")._executable.plan.launches
    assert launch.kernel.threads == 384 and needs_own_chip(launch.kernel)
