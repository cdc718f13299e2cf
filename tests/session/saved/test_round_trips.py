"""A loaded program is the one that was saved."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import fusewright as fw
from fusewright import lang as fl
from fusewright.errors import InputError, UnsupportedError
from fusewright.frontend.onnx.operators import OPERATORS
from fusewright.plan import tuning
from fusewright.session.program import executable_of
from fusewright.session.saved import container, programs
from tests.models import dynamic_models, workloads
from tests.models.building import parsed
from tests.runtime import models
from tests.saved.saved_models import FEEDS, SAMPLE_SHAPES, Y, layer, sample_path

pytestmark = pytest.mark.filterwarnings("error:.*model.fw")


def bits(outputs):
    return {name: (each.dtype, each.shape, each.tobytes()) for name, each in outputs.items()}


def test_the_results_kernels_and_faults_are_the_same(target, path):
    program = fw.compile(layer(), **target)
    program.save(path)
    loaded = fw.load(path)
    assert bits(loaded.run(FEEDS)) == bits(program.run(FEEDS)) == bits({"y": Y})
    assert repr(loaded) == repr(program)
    assert executable_of(loaded).compiler.target.simulate == target.get("simulate", False)
    if not target.get("simulate"):
        assert loaded.kernels == program.kernels
    with pytest.raises(InputError, match="out of range"):
        loaded.run(FEEDS | {"ids": np.array([0, 16])})


@pytest.mark.filterwarnings("ignore:.*compiled again")
@pytest.mark.parametrize("version", range(1, container.VERSION + 1))
def test_a_file_of_every_format_version_opens(version):
    loaded = fw.load(sample_path(version))
    assert bits(loaded.run(FEEDS)) == bits({"y": Y})
    recipe = programs.read_recipe(sample_path(version))
    assert (recipe.shapes, recipe.precision) == (SAMPLE_SHAPES[version], "f16")


LOADER = """
import subprocess, sys
import fusewright as fw
from tests.saved.saved_models import FEEDS, Y
subprocess.Popen = None
assert (fw.load(sys.argv[1]).run(FEEDS)["y"] == Y).all()
"""


def test_loading_and_running_import_no_onnx(saved, child_environment):
    script = f"""
import sys
import numpy as np
from fusewright import load
feeds = np.load(sys.argv[2])
assert load(sys.argv[1]).run(dict(feeds))["y"].tolist() == {Y.tolist()}
assert "onnx" not in sys.modules
"""
    np.savez(feeds := saved.with_name("feeds.npz"), **FEEDS)
    subprocess.run([sys.executable, "-c", script, saved, feeds], env=child_environment, check=True)


def test_another_process_needs_no_cache_and_starts_no_llvm(saved, child_environment):
    environment = child_environment | {"FUSEWRIGHT_CACHE": str(saved.parent / "cache")}
    subprocess.run([sys.executable, "-c", LOADER, saved], env=environment, check=True)
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("precision", [None, "f16", "bf16"])
def test_weights_are_held_once(precision, path, not_compiling):
    weight = np.random.default_rng(0).standard_normal((512, 512), np.float32)
    text = "(float[1, 512] x) => (float[1, 512] y) { t = MatMul(x, a)  y = MatMul(t, b) }"
    program = fw.compile(parsed(text, a=weight, b=-weight), "cpu", precision=precision)
    program.save(path)
    assert path.stat().st_size < 1.05 * 2 * weight.nbytes
    with not_compiling():
        loaded, feeds = fw.load(path), {"x": weight[:1]}
        assert bits(loaded.run(feeds)) == bits(program.run(feeds))
    plan = executable_of(loaded).plan
    held = [b.data for each in plan.setup + plan.launches for b in each.arguments]
    weights = [each for each in held if each is not None and each.size == weight.size]
    assert weights and all(each.flags.writeable == bool(precision) for each in weights)


def test_every_plan_of_shapes_that_vary_is_kept(path, not_compiling):
    def feeds(length):
        return {"v0": np.random.default_rng(0).standard_normal((2, length, 3), np.float32)}

    program = fw.compile(dynamic_models.chain([("softmax", 1), ("last_three", 1)]), "cpu")
    program.save(path)
    assert bits(fw.load(path).run(feeds(5))) == bits(program.run(feeds(5)))
    before = [bits(program.run(feeds(length))) for length in (5, 9, 30)]
    program.save(path)
    with not_compiling():
        loaded = fw.load(path)
        assert loaded.kernels == program.kernels
        assert [bits(loaded.run(feeds(length))) for length in (5, 9, 30)] == before
    assert bits(loaded.run(feeds(2))) == bits(program.run(feeds(2)))


def test_an_input_that_is_used_as_a_shape_can_still_change(path, not_compiling):
    def shape_of(program, *shape):
        return program.run({"x": np.ones(6, np.float32), "shape": np.array(shape)})["y"].shape

    program = fw.compile(models.reshaping(), "cpu")
    shape_of(program, 2, 3)
    program.save(path)
    with not_compiling():
        assert shape_of(loaded := fw.load(path), 2, 3) == (2, 3)
    assert shape_of(loaded, 3, 2) == (3, 2)


def test_a_model_that_runs_in_stages_is_saved_whole(path):
    text = """(float[4] x, bool go) => (float[4] y) { y = If(go) <
        then_branch = yes () => (float[4] a) { a = Neg(x) },
        else_branch = no () => (float[4] b) { b = Add(x, x) }> }"""
    program, x = fw.compile(parsed(text), "cpu"), np.arange(4, dtype=np.float32)
    program.run({"x": x, "go": np.array(True)})
    program.save(path)
    loaded = fw.load(path)
    for go, y in ((False, 2 * x), (True, -x)):
        assert (loaded.run({"x": x, "go": np.array(go)})["y"] == y).all()


def test_the_stages_that_runs_have_reached_are_kept_and_others_still_compile(path, not_compiling):
    text = """(float[n] x) => (float[?] y) {
        keep = Greater(x, $0.0)  kept = Compress(x, keep)
        total = ReduceSum <keepdims = 0> (kept)  go = Greater(total, $50.0)
        y = If(go) <then_branch = yes () => (float[?] a) { a = Neg(kept) },
                    else_branch = no () => (float[?] b) { b = Add(x, x) }> }"""
    program, x = fw.compile(parsed(text), "cpu"), np.arange(-2, 20, dtype=np.float32)
    for length in (6, 8):
        program.run({"x": x[:length]})
    program.save(path)
    with not_compiling():
        loaded = fw.load(path)
        assert (loaded.run({"x": x[:7]})["y"] == 2 * x[:7]).all()
    assert (loaded.run({"x": x})["y"] == -x[3:]).all()
    assert (loaded.run({"x": x[:2]})["y"] == 2 * x[:2]).all()


def test_tuned_kernels_are_kept_and_a_new_compile_tunes(path, monkeypatch, not_compiling):
    tuned = []

    def last(candidates, **_):
        tuned.append(candidates)
        return {nest: options[-1] for nest, options in candidates.items()}

    monkeypatch.setattr(tuning, "tune", last)
    program = fw.compile(layer(), "cpu", tune=True)
    program.save(path)
    with not_compiling():
        assert fw.load(path).kernels == program.kernels
    monkeypatch.setattr(programs, "this_build", lambda: "a later one")
    with pytest.warns(UserWarning, match="another build"):
        assert fw.load(path).kernels == program.kernels and len(tuned) == 2


def test_a_custom_operator_is_needed_only_to_compile_again(path, monkeypatch):
    @fl.kernel
    def double(x: fl.Tensor, out: fl.Tensor):
        out[fl.thread()] = 2 * x[fl.thread()]

    @fl.onnx_operator("com.example", "SavedDouble")
    def doubled(x):
        double[1, 4](x, out := fl.Placeholder(x.shape, x.dtype))
        return out

    model = parsed("(float[4] x) => (float[4] y) { y = com.example.SavedDouble(x) }")
    model.opset_import.add(domain="com.example", version=1)
    fw.compile(model, "cpu").save(path)
    del OPERATORS["com.example", "SavedDouble"]
    fw.load(path).save(path)
    assert fw.load(path).run({"x": np.ones(4, np.float32)})["y"].tolist() == [2] * 4
    monkeypatch.setattr(programs, "this_build", lambda: "a later one")
    with pytest.raises(UnsupportedError, match=r"(?s)model\.fw.*com\.example\.SavedDouble"):
        fw.load(path)


@pytest.fixture
def external(tmp_path):
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(layer(), tmp_path / "layer.onnx", **options)
    return tmp_path / "layer.onnx", tmp_path / "weights"


def test_the_model_s_files_may_go_before_the_save(external, path):
    program = fw.compile(external[0], "cpu")
    for each in external:
        with pytest.raises(InputError, match="which is read"):
            program.save(each)
        each.unlink()
    program.save(path)
    assert (fw.load(path).run(FEEDS)["y"] == Y).all()


def test_a_loaded_program_can_be_saved_over_its_own_file(saved):
    before, loaded = saved.read_bytes(), fw.load(saved)
    loaded.save(saved)
    assert len(saved.read_bytes()) == pytest.approx(len(before), abs=256)
    assert (fw.load(saved).run(FEEDS)["y"] == Y).all()
    fw.compile(models.difference(), "cpu").save(saved)
    assert (loaded.run(FEEDS)["y"] == Y).all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda", "sm_80"])
@pytest.mark.parametrize("make", [workloads.moe, workloads.gemm_reshape_gelu])
def test_fast_kernels_run_from_a_file(make, name, path, not_compiling):
    model, feeds = (
        make(experts=8, top=2, hidden=256, inner=256) if make is workloads.moe else make()
    )
    program = fw.compile(model, name)
    program.save(path)
    with not_compiling():
        assert bits(fw.load(path).run(feeds)) == bits(program.run(feeds))
