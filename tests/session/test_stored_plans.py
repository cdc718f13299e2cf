"""A plan is read back from disk for a graph like the one that it was made for, and for no other."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

import fusewright as fw
import fusewright.lang as fl
from fusewright import passes
from fusewright.core.extents import Assumptions, assuming
from fusewright.core.system import cache
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.fusion.buffer import Buffer
from fusewright.graph import builder as b
from fusewright.graph.nodes import Constant
from fusewright.runtime.targets import Target
from fusewright.session import plan_keys, stored_plans
from fusewright.session.compiler import Compiler
from fusewright.session.program import executable_of
from fusewright.target.chips import host_cpu, named_chip
from tests.models.building import model_of
from tests.models.large_graphs import GRAPHS
from tests.support import oracle
from tests.support.graph_runner import SM_90, Sketch, check

CPU = {"target": "cpu"}
RNG = np.random.default_rng(0)
FEEDS = {"x": RNG.standard_normal((8, 32), np.float32)}


@pytest.fixture(autouse=True)
def planned(monkeypatch, tmp_path, recalled):
    """Counts the plans that are made. Only the folder of plans starts empty."""
    made, plan, folder = [], passes.plan, cache.folder
    monkeypatch.setattr(stored_plans, "recalled", recalled)
    monkeypatch.setattr(
        cache, "folder", lambda kind: tmp_path / kind if kind == "plans" else folder(kind)
    )
    monkeypatch.setattr(passes, "plan", lambda *given: made.append(given) or plan(*given))
    return made


def entries():
    return sorted(cache.folder("plans").iterdir())


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def layer(body="h = MatMul(x, w) s = Mul(h, scale) y = Add(s, bias)", rows=8, **changed):
    weights = {"w": normal(32, 32), "scale": np.float32(0.5), "bias": normal(32)} | changed
    return model_of(f"(float[{rows}, 32] x) => (float[{rows}, 32] y)", body, **weights)


def has_tf32(program):
    return any("f32.tf32" in kernel.assembly for kernel in program.kernels)


def test_tf32_has_plans_of_its_own(planned):
    model = layer(rows=128)
    for precision in (None, "tf32", None, "tf32"):
        assert has_tf32(fw.compile(model, "sm_90", precision=precision)) == bool(precision)
    assert len(planned) == 2


def test_a_saved_program_keeps_tf32(tmp_path):
    model, path = layer(rows=128), tmp_path / "model.fw"
    fw.compile(model, "sm_90", precision="tf32").save(path)
    assert has_tf32(fw.load(path, "sm_90")) and has_tf32(fw.load(path, "sm_80"))
    check_model(model, {"x": normal(128, 32)}, fw.load(path, "cpu"))


def check_model(model, feeds=FEEDS, program=None):
    got = (program or fw.compile(model, "cpu")).run(feeds)["y"]
    np.testing.assert_allclose(got, oracle.expected(model, feeds)["y"], rtol=1e-4, atol=1e-4)


def test_other_weights_in_the_same_file_are_bound_to_the_same_plan(planned, tmp_path):
    for model in (layer(), layer()):
        onnx.save(model, path := tmp_path / "model.onnx")
        check_model(model, program=fw.compile(path, "cpu"))
    (entry,) = entries()
    assert len(planned) == 1
    assert not any(
        each.raw_data[:64] in entry.read_bytes() for each in model.graph.initializer[::2]
    )


def test_another_process_neither_fuses_nor_traces(tmp_path, child_environment):
    onnx.save(layer(), path := tmp_path / "model.onnx")
    script = (
        "import sys, numpy, fusewright as fw, fusewright.passes, fusewright.target.workers as w\n"
        "if sys.argv[2] == '2': del fusewright.passes.plan, w.POOL._size\n"
        "print(fw.compile(sys.argv[1], 'cpu').run({'x': numpy.ones((8, 32), 'f')})['y'].tolist())"
    )
    environment = child_environment | {"FUSEWRIGHT_CACHE": str(tmp_path)}
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script, path, seed], env=environment | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert first == second


@pytest.mark.parametrize(
    "change",
    [
        {"scale": np.float32(0.25)},
        {"bias": np.zeros(32, np.float32)},
        {"w": np.tril(np.ones((32, 32), np.float32))},
        {"body": "h = MatMul(x, w) s = Mul(h, scale) y = Sub(s, bias)"},
        {"body": "h = MatMul(x, w) s = Mul(h, scale) y = Add(x, s)"},
        {"rows": 4},
    ],
    ids=["a number", "a uniform vector", "a triangle", "an operator", "a wire", "a shape"],
)
def test_what_planning_saw_is_part_of_the_key(planned, change):
    check_model(layer())
    check_model(layer(**change), {"x": FEEDS["x"][: change.get("rows")]})
    check_model(layer())
    assert len(planned) == 2


def test_planning_looks_at_a_constant_only_where_the_key_does(monkeypatch):
    model = GRAPHS["transformer"](20)
    graph, readers = passes.prepared(OnnxModel(model).graph({}), named_chip("sm_90")), set()

    def spy(name):
        def read(record):
            readers.add(sys._getframe(1).f_code.co_name)
            return vars(record)[name]

        return property(read, lambda record, value: vars(record).update({name: value}))

    monkeypatch.setattr(Constant, "value", spy("value"), raising=False)
    monkeypatch.setattr(Buffer, "data", spy("data"))
    for chip in (host_cpu(), SM_90):
        passes.plan(graph, chip, None, None, True)
    assert readers == {"_formula", "_part"}


def test_constants_that_shared_an_array_are_not_taken_to_share_one():
    for is_shared in (True, False):
        s = Sketch()
        first = s.normal(32)
        second = first if is_shared else s.normal(32)
        s.check(CPU, s.input(8, 32) * b.constant(first) + b.constant(second))


def test_converted_weights_are_those_of_the_model_at_hand(planned):
    for model in (layer(), layer()):
        got = fw.compile(model, "cpu", precision="f16").run(FEEDS)["y"]
        np.testing.assert_allclose(got, oracle.expected(model, FEEDS)["y"], atol=0.03)
    check_model(model)
    assert len(planned) == 2


def test_the_compilers_own_routines_are_kept(planned):
    for seed in range(2):
        s = Sketch(seed=seed)
        s.check(CPU, b.top_k(s.input(2, 512), 100)[0])
    assert len(planned) == 1 and "merge_runs" in str(passes.plan(*planned[0]))


def test_a_plan_with_a_users_kernel_is_not_kept(planned):
    for factor in (2.0, 3.0):

        @fl.kernel
        def scale(x: fl.Tensor, y: fl.Tensor):
            y[fl.block()] = x[fl.block()] * factor  # noqa: B023

        @fl.onnx_operator("stored.plans", "Scale")
        def operator(x):
            scale[x.size, 1](x, y := fl.Placeholder(x.shape, x.dtype))
            return y

        model = model_of("(float[4] x) => (float[4] y)", "y = stored.plans.Scale(x)")
        model.opset_import.add(domain="stored.plans", version=1)
        assert fw.compile(model, "cpu").run({"x": np.ones(4, np.float32)})["y"][0] == factor
    assert not cache.folder("plans").exists()


@pytest.mark.parametrize(
    "change", [{"processors": 7}, {"memory_bytes": 1000}, {"features": ""}, {"cache_bytes": 1}]
)
def test_all_of_the_chip_is_part_of_the_key(change):
    s = Sketch()
    graph = s.graph(-s.input(4))
    texts = {plan_keys.identify(graph, c).text for c in (host_cpu(), replace(host_cpu(), **change))}
    assert len(texts) == 2


def test_another_build_plans_again(planned, monkeypatch):
    check_model(layer())
    monkeypatch.setattr(plan_keys, "_SOFTWARE", ("another",))
    check_model(layer())
    assert len(planned) == 2


@pytest.mark.parametrize(
    "damage", [lambda x: x[:-9], lambda x: x[:99] + b"?" + x[100:], bytes.lower]
)
def test_a_damaged_entry_is_made_again(planned, damage):
    check_model(layer())
    (entry,) = entries()
    entry.write_bytes(damage(entry.read_bytes()))
    check_model(layer())
    check_model(layer())
    assert len(planned) == 2


def test_a_folder_that_cannot_be_written_only_costs_time(planned, tmp_path):
    (tmp_path / "plans").write_text("in the way")
    check_model(layer())
    check_model(layer())
    assert len(planned) == 2


def test_the_simulator_an_observer_and_tuning_get_plans_of_their_own(planned):
    s, seen = Sketch(), []
    graph = s.graph(-s.input(4))
    for target in (Target(SM_90, named=True), Target(host_cpu())):
        Compiler(target).compile(graph)
    check(graph, s.feeds, SM_90)
    Compiler(target, observe=lambda *given: seen.append(given)).compile(graph)
    Compiler(target, tune=True).compile(graph)
    assert len(planned) == 5 and len(seen) == 1


@pytest.mark.parametrize("chip", ["cpu", "sm_90", "gfx942"])
def test_a_plan_that_was_read_back_can_be_saved(planned, tmp_path, chip):
    model = layer()
    for name in ("made.fw", "read.fw"):
        fw.compile(model, chip, precision="f16").save(tmp_path / name)
    assert len(planned) == 1
    made, read = (executable_of(fw.load(tmp_path / n, chip)) for n in ("made.fw", "read.fw"))
    assert str(made.plan) == str(read.plan) and len(planned) == 1
    assert [*made.latest.compiled.code.values()] == [*read.latest.compiled.code.values()]


def test_what_planning_assumed_comes_back_with_its_plan(planned):
    def compiled(likely, most=1 << 40):
        with assuming(assumptions := Assumptions({"n": likely})):
            s = Sketch()
            x = s.unfed(assumptions.dimension("n", 1, most), 1024)
            graph, before = s.graph(b.softmax(x, -1)), len(assumptions.made)
            plan = Compiler(Target(SM_90, named=True)).compile(graph).plan
        assert plan.inputs[0].shape[0].index is x.shape[0].index
        return [(str(each), origin) for each, origin in assumptions.made.items()][before:]

    assert compiled(100) == compiled(100) != []
    assert len(planned) == 1
    compiled(101), compiled(100, 4000)
    assert len(planned) == 3


def test_plans_for_sizes_that_vary_are_kept(planned):
    for _ in range(2):
        planned.clear()
        program = fw.compile(model := layer(rows="rows"), "cpu")
        for rows in (3, 5, 4, 40, 1, 7):
            check_model(model, {"x": normal(rows, 32)}, program)
    assert not planned
