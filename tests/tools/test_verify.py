"""`fusewright verify`."""

import re
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.graph import builder as b
from fusewright.kernel import ir
from fusewright.runtime import device
from fusewright.tools.analysis import onnx_runtime
from fusewright.tools.analysis.judging import Outcome, judge
from fusewright.tools.tolerance import compare
from tests.models import workloads
from tests.models.building import parsed
from tests.tools import samples
from tests.tools.samples import inject, named


def save(text, **weights):
    onnx.save(named(parsed(text, **weights)), "model.onnx")


def blamed(printed):
    """The number of the kernel that is said to go wrong first, and its nodes."""
    found = re.search(r"first kernel that goes wrong is kernel (\d+).*\n.*\n  nodes: (.*)", printed)
    return int(found[1]), found[2]


def test_a_right_model_passes_and_so_does_each_kernel(fusewright, where):
    status, printed, error = fusewright(f"verify layers.onnx --every-kernel {where}")
    assert (status, error) == (0, "") and "Passed" in printed
    assert re.findall(r"^  (\w+) .* ok  relative error", printed, re.M) == ["y", "0", "1", "2"]


def test_kernels_are_checked_in_the_layouts_that_were_chosen(fusewright, monkeypatch):
    monkeypatch.setattr(passes, "launch_cost", lambda chip: 1)  # so that small copies pay
    first, second = np.random.default_rng(0).standard_normal((2, 32, 32, 3, 3), np.float32) / 16
    body = "a = Conv<pads=[1,1,1,1]>(x, v) r = Relu(a) y = Conv<pads=[1,1,1,1]>(r, w)"
    save(f"(float[1, 32, 6, 7] x) => (float[] y) {{ {body} }}", v=first, w=second)
    assert "with its axes in the order [" in fusewright("inspect model.onnx --target sm_80")[1]
    command = "verify model.onnx --every-kernel --target sm_80 --simulate"
    assert fusewright(command)[0] == 0
    inject(monkeypatch, "y_node")
    assert "y_node" in blamed(fusewright(command)[1])[1]


def test_the_first_of_two_wrong_kernels_is_named_with_its_nodes(fusewright, where, monkeypatch):
    inject(monkeypatch, "c_node", "f_node")
    status, printed, error = fusewright(f"verify layers.onnx {where}")
    assert status == 1 and re.fullmatch(r"error: kernel 1 \(\w+\) is the first .* wrong\n", error)
    assert blamed(printed) == (1, "c_node (MatMul), d_node (Tanh)")
    assert "relative error 5.0e-01" in printed


def test_kernels_after_a_wrong_one_are_not_blamed_and_nothing_is_fused_anew(
    fusewright, monkeypatch
):
    inject(monkeypatch, "a_node")
    fuse, fusions = passes.fuse, []
    monkeypatch.setattr(passes, "fuse", lambda *given: fusions.append(given) or fuse(*given))
    status, printed, _ = fusewright("verify layers.onnx --target cpu --every-kernel")
    assert re.findall(r"^  \d .* (ok|WRONG) ", printed, re.M) == ["WRONG", "ok", "ok"]
    assert (status, blamed(printed)[0], len(fusions)) == (1, 0, 1)


def test_every_kernel_finds_a_fault_that_the_outputs_hide(fusewright, monkeypatch):
    body = "a = MatMul(x, u) c = MatMul(a, v) y = ArgMax<axis = 1>(c)"
    save(f"(float[4, 32] x) => (int64[4, 1] y) {{ {body} }}", **samples.weights(*"uv"))
    inject(monkeypatch, "a_node")
    assert fusewright("verify model.onnx --target cpu")[0] == 0
    status, printed, _ = fusewright("verify model.onnx --target cpu --every-kernel")
    assert status == 1 and blamed(printed) == (0, "a_node (MatMul)")


def test_a_kernel_that_stores_nothing_is_found(fusewright, where, monkeypatch):
    schedule = passes.schedule

    def idle(*given):
        plan, fused = schedule(*given)
        first, second, third = plan.launches
        body = tuple(each for each in second.kernel.body if isinstance(each, ir.GridDependencyWait))
        second = replace(second, kernel=replace(second.kernel, body=body))
        return replace(plan, launches=(first, second, third)), fused

    monkeypatch.setattr(passes, "schedule", idle)
    status, printed, _ = fusewright(f"verify layers.onnx {where}")
    assert status == 1 and blamed(printed)[0] == 1 and "nan, expected" in printed


def test_a_wrong_index_is_the_kernels_fault_only_if_the_input_is_right(fusewright, monkeypatch):
    np.save("ids.npy", np.array([[3]]))
    status, _, error = fusewright("verify embedding.onnx -i ids.npy --target cpu")
    assert status == 1 and "index 3 is out of range" in error and "kernel" not in error
    text = "(float[2, 2000] x) => (float[2, 40] y) { v, at = TopK(x, k) y = Gather(table, at) }"
    save(text, k=np.array([40]), table=np.random.default_rng(0).random(2000, np.float32))
    inject(monkeypatch, "v_node", fault=lambda at: e.apply(Op.ADD, at, e.const(5000, at.dtype)))
    status, printed, _ = fusewright("verify model.onnx --target cpu")
    assert status == 1 and "The run failed: an index is out of range" in printed
    assert blamed(printed) == (0, "v_node (TopK)")


def test_a_wrong_memory_plan_is_told_from_a_wrong_kernel(fusewright, monkeypatch):
    plan_arena = device.plan_arena

    def overlaid(launches):
        arena = plan_arena(launches)
        return replace(arena, offsets=dict.fromkeys(arena.offsets, 0))

    monkeypatch.setattr(device, "plan_arena", overlaid)
    body = "a = MatMul(x, u) c = MatMul(a, v) d = MatMul(c, w) y = Add(d, a)"
    save(f"(float[4, 32] x) => (float[4, 32] y) {{ {body} }}", **samples.weights(*"uvw"))
    status, printed, error = fusewright("verify model.onnx --target cpu")
    assert status == 1 and "right when it is launched alone" in printed and "memory plan" in error


def test_nan_and_infinity_must_be_where_the_reference_has_them(fusewright, monkeypatch):
    save("(float[2, 3] x) => (float[2, 3] y) { s = Sub(x, one) y = Log(s) }", one=np.ones(1, "f4"))
    assert fusewright("verify model.onnx -i x.npy --target cpu --every-kernel")[0] == 0
    floor = e.const(-1e30, DType.F32)
    inject(monkeypatch, "y_node", fault=lambda value: e.apply(Op.MAX, value, floor))
    status, printed, _ = fusewright("verify model.onnx -i x.npy --target cpu")
    assert status == 1 and "NaN or infinity differs in 1 of 6 elements, first at [0, 1]" in printed


def test_integers_must_be_equal_however_large_and_whatever_the_tolerance(fusewright, monkeypatch):
    save("(int64[3] x) => (int64[3] y) { y = Add(x, big) }", big=np.array([2**60]))
    inject(monkeypatch, "y_node", fault=lambda v: e.apply(Op.ADD, v, e.const(1, DType.I64)))
    status, printed, _ = fusewright("verify model.onnx --target cpu --tolerance 0.5")
    assert status == 1 and "values differ in 3 of 3 elements" in printed and blamed(printed)


def test_huge_doubles_and_float8_nan_compare_rightly():
    huge, nan = np.array([1e200, -1e200]), np.array([np.nan], DType.F8E4M3.numpy)
    assert compare(huge * (1 + 1e-9), huge, 1e-10).problem and not compare(nan, nan, None).problem


def test_a_near_tie_is_not_called_wrong_but_a_clear_loser_is():
    x = b.placeholder("x", DType.F32, (1, 3))
    best = b.top_k(x * 3, 1, -1)[1].node
    known = {x.node: np.array([[1, 1 + 2**-23, 0.9]], np.float32)}
    outcomes = [judge(best, np.array([[at]]), known, None)[0] for at in range(3)]
    assert outcomes == [Outcome.SENSITIVE, Outcome.RIGHT, Outcome.WRONG]


def test_precision_is_held_against_the_float32_model_with_its_own_tolerance(
    fusewright, monkeypatch
):
    line = "verify layers.onnx --target cpu --precision f16"
    status, printed, _ = fusewright(line)
    assert status == 0 and re.search(r"relative error \d\.\de-04 \(tolerance 0.01\)", printed)
    np.save("large.npy", np.random.default_rng(0).standard_normal((4, 32), np.float32) * 1000)
    save(
        "(float[4, 32] x) => (float[4, 32] y) { a = MatMul(x, u) y = Sin(a) }",
        **samples.weights("u"),
    )
    status, printed, error = fusewright(
        "verify model.onnx -i large.npy --target cpu --precision f16"
    )
    assert status == 1 and "No kernel is further" in printed and "leave out --precision" in error
    inject(monkeypatch, "c_node")
    assert blamed(fusewright(line)[1]) == (1, "c_node (MatMul), d_node (Tanh)")


def test_an_output_has_the_tolerance_of_the_coarsest_arithmetic_before_it(fusewright):
    body = "h = Tanh(x) y = Cast<to = 1>(h) f = Cast<to = 1>(x) z = Tanh(f)"
    save(f"(float16[9] x) => (float[9] y, float[9] z) {{ {body} }}")
    status, printed, _ = fusewright("verify model.onnx --target cpu")
    assert status == 0 and re.findall(r"tolerance (.*)\)", printed) == ["0.01", "0.0001"]


def test_expected_files_are_compared_and_blamed_if_they_are_wrong(fusewright, monkeypatch):
    assert fusewright("run layers.onnx --target cpu -o right.npz")[0] == 0
    assert fusewright("verify layers.onnx --target cpu --expected right.npz")[0] == 0
    y = np.load("right.npz")["y"]
    np.save("swapped.npy", y.astype(">f4"))
    assert fusewright("verify layers.onnx --target cpu -e y=swapped.npy")[0] == 0
    wrongs = {"relative error": y * 1.01, "expected float32[128]": y.ravel(), "float64": y * [1.0]}
    for words, wrong in wrongs.items():
        np.save("wrong.npy", wrong)
        status, printed, error = fusewright("verify layers.onnx --target cpu -e wrong.npy")
        assert status == 1 and words in printed and "but agree with the float64 reference" in error
        assert "What differs from it is the expected outputs" in printed
    inject(monkeypatch, "f_node")
    assert blamed(fusewright("verify layers.onnx --target cpu -e right.npz")[1])[0] == 2


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("-e z=x.npy", 1, "has no output 'z'; it gives ['y']"),
        ("-e none.npz", 1, "nothing to compare"),
        ("-e x.npy --against onnxruntime", 2, "give one"),
        ("--tolerance nan", 2, "takes a number from 0 up"),
    ],
)
def test_a_check_that_would_say_nothing_is_refused(fusewright, options, status, message):
    np.savez("none.npz")
    ended, _, error = fusewright(f"verify difference.onnx --target cpu {options}")
    assert ended == status and message in error


def test_onnx_runtime_is_kept_from_rounding_activations(fusewright):
    model, _ = workloads.matvec(64, 128, bits=4, dtype=np.float32)
    (node,) = (each for each in model.graph.node if each.op_type == "MatMulNBits")
    node.attribute.append(onnx.helper.make_attribute("accuracy_level", 4))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights")
    status, printed, _ = fusewright("verify model.onnx --target cpu --against onnxruntime")
    assert status == 0 and "agree with ONNX Runtime" in printed


def test_onnx_runtime_is_blamed_where_it_is_the_one_that_differs(fusewright, monkeypatch):
    run = onnx_runtime.Session.run
    monkeypatch.setattr(onnx_runtime.Session, "run", lambda *given: {"y": -run(*given)["y"]})
    status, printed, _ = fusewright("verify layers.onnx --target cpu --against onnxruntime")
    assert status == 1 and "What differs from it is ONNX Runtime" in printed
    assert "goes wrong" not in printed


def test_a_model_that_onnx_runtime_refuses_is_one_message(fusewright):
    model = samples.layers()
    model.ir_version = 99
    onnx.save(model, "model.onnx")
    status, _, error = fusewright("verify model.onnx --target cpu --against onnxruntime")
    assert status == 1 and re.fullmatch("error: ONNX Runtime cannot load the model: .*\n", error)


@pytest.mark.parametrize("command", ["verify", "bench"])
def test_a_missing_onnx_runtime_is_explained(fusewright, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, printed, error = fusewright(f"{command} layers.onnx --against onnxruntime")
    assert (status, printed) == (1, "") and "pip install onnxruntime" in error


def test_a_saved_program_is_checked_with_its_own_code(fusewright):
    with pytest.MonkeyPatch.context() as patch:
        inject(patch, "c_node")
        assert fusewright("compile layers.onnx --target cpu -o bad.fw")[0] == 0
    status, printed, _ = fusewright("verify bad.fw --against onnxruntime")
    assert status == 1 and blamed(printed) == (1, "c_node (MatMul), d_node (Tanh)")


def test_a_model_in_stages_is_checked_through_its_loop(fusewright, where, monkeypatch):
    status, printed, _ = fusewright(f"verify looping.onnx --every-kernel {where}")
    assert status == 0 and "WRONG" not in printed
    inject(monkeypatch, "g_node")
    status, printed, _ = fusewright(f"verify looping.onnx {where}")
    assert status == 1 and blamed(printed)[1] == "g_node (MatMul), k_node (Tanh)"


@pytest.mark.gpu
def test_the_short_sums_of_fp8_products_are_not_blamed(fusewright):
    codes = np.random.default_rng(0).random((1024, 256)).astype(DType.F8E4M3.numpy)
    body = "a = Abs(x) q = Cast<to=17>(a) f = Cast<to=1>(q) g = Cast<to=1>(w) y = MatMul(f, g)"
    save(f"(float[256, 1024] x) => (float[] y) {{ {body} }}", w=codes)
    assert fusewright("verify model.onnx --every-kernel --target cuda")[0] == 0
