"""Dimensions that vary are run-time values: few compiles, and the results of exact ones."""

from pathlib import Path

import numpy as np
import pytest

import fusewright as fw
from fusewright.errors import InputError
from fusewright.session.program import executable_of
from tests.models import workloads
from tests.models.building import model_of
from tests.models.dynamic_models import STEPS, chain, decoder, encoder
from tests.models.real_models import minilm
from tests.support import oracle
from tests.support.onnx_runner import run
from tests.support.sweeps import simulator_is_slow

GPT_OSS = Path(__file__).parents[1] / "exports" / "gpt_oss_int4" / "model.onnx"
SIMULATED = {"target": "sm_90", "simulate": True}


def check(program, model, feeds):
    outputs = program.run(feeds)
    assert oracle.mismatch(outputs, run(model, feeds)) is None
    return outputs


def kinds(plan):
    return [launch.kernel.name.split("_")[0] for launch in plan.launches]


def sentences(batch, length):
    random = np.random.default_rng([batch, length])
    mask = np.where(random.random((batch, length)) < 0.2, -1e4, 0).astype(np.float32)
    mask[:, 0] = 0
    return {"ids": random.integers(0, 64, (batch, length)), "mask": mask}


@simulator_is_slow
def test_an_encoder_is_compiled_exactly_and_then_once_for_all_sizes(target, plans):
    model = encoder()
    program = fw.compile(model, **target)
    for shape in [(2, 9), (3, 17), (1, 17), (4, 48), (1, 33), (2, 9)]:
        check(program, model, sentences(*shape))
    assert len(plans) == 2 and "attention" in kinds(plans[1])
    assert executable_of(program).plan is plans[1]
    check(program, model, sentences(1, 1))


def test_a_general_plan_stops_at_what_the_model_allows():
    program = fw.compile(encoder(), "cpu")
    for length in (5, 6):
        program.run(sentences(1, length))
    coverage = executable_of(program).latest.coverage
    assert [coverage.holds({"batch": 1, "length": n}) for n in (48, 49)] == [True, False]
    with pytest.raises(fw.FusewrightError, match=r"\[1, 49, 64\] and \[48, 64\] do not broadcast"):
        program.run(sentences(1, 49))


def test_run_time_extents_go_with_a_lower_precision(plans):
    model = encoder()
    program = fw.compile(model, "cpu", precision="f16")
    for shape in [(2, 5), (3, 17), (1, 9)]:
        feeds = sentences(*shape)
        np.testing.assert_allclose(program.run(feeds)["y"], run(model, feeds)["y"], atol=2e-2)
    assert len(plans) == 2


def test_a_growing_cache_causes_no_recompilation(target, plans):
    model, random = decoder(), np.random.default_rng(0)
    program = fw.compile(model, **target)
    for prompt, steps in [(5, 4), (9, 2), (3, 2)]:
        keys = values = np.zeros((1, 2, 0, 32), np.float32)
        for length in [prompt, *[1] * steps]:
            ids = random.integers(0, 64, (1, length))
            outputs = check(program, model, {"ids": ids, "past_keys": keys, "past_values": values})
            keys, values = outputs["keys"], outputs["values"]
    first_prompt, _, any_prompt = plans
    assert executable_of(program).plan not in (first_prompt, any_prompt)
    assert executable_of(program).latest.coverage.free == ["past"]


@pytest.mark.slow
def test_an_exported_decoder_compiles_nothing_as_its_cache_grows(plans):
    program, expected = fw.compile(GPT_OSS, "cpu"), oracle.loaded(GPT_OSS)
    random = np.random.default_rng(0)
    for prompt, steps in [(5, 20), (11, 3), (7, 3)]:
        caches = {
            f"past_key_values.{layer}.{kind}": np.zeros((1, 2, rows, 64), np.float32)
            for layer, rows in enumerate([16, 0])  # the first layer keeps a short cache
            for kind in ("key", "value")
        }
        for total in range(prompt, prompt + steps + 1):
            ids = random.integers(0, 512, (1, prompt if total == prompt else 1))
            feeds = {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64), **caches}
            got, want = program.run(feeds), expected(feeds)
            used = total if total <= 16 else 8 + (total - 17) % 9
            for name in ("present.0.key", "present.0.value"):
                want[name][:, :, used:] = 0  # ONNX Runtime leaves these rows uninitialised
            assert oracle.mismatch(got, want) is None
            caches = {name: got[name.replace("past_key_values", "present")] for name in caches}
    assert len(plans) == 3


def test_a_decoders_steps_stay_on_the_matvec_schedule(plans):
    inputs = "float16[batch, length, 1024] x, float16[batch, 1, past, 1024] cache"
    body = """t = com.microsoft.MatMulNBits <K = 1024, N = 1024, block_size = 32> (x, w, scales)
        u = Unsqueeze (t, $[1])  y = Concat <axis = 2> (cache, u)"""
    random = np.random.default_rng(0)
    weights = {
        "w": random.integers(0, 256, (1024, 32, 16), np.uint8),
        "scales": random.random((1024, 32)).astype(np.float16),
    }
    model = model_of(f"({inputs}) => (float16[?, ?, ?, ?] y)", body, **weights)
    executable = executable_of(fw.compile(model, **SIMULATED))
    for past, tokens in [(0, 40), (40, 30), (70, 1), (71, 1), (3000, 1)]:
        shapes = {"x": (1, tokens, 1024), "cache": (1, 1, past, 1024)}
        executable.prepare({name: np.zeros(shape, np.float16) for name, shape in shapes.items()})
    assert [kinds(plan)[0] for plan in plans] == ["matmul", "matmul", "matvec"]


def test_a_few_tokens_that_vary_meet_their_experts_as_vectors(plans):
    model, feeds = workloads.moe("qmoe", tokens=5, hidden=256, inner=128, experts=4, top=2)
    for each in (*model.graph.input, *model.graph.output):
        each.type.tensor_type.shape.dim[-2].dim_param = "tokens"
    program = fw.compile(model, **SIMULATED)
    executable_of(program).prepare(feeds)
    check(program, model, {name: array[..., :3, :] for name, array in feeds.items()})
    assert "matvec" in kinds(plans[1])


SCHEDULES = {
    "pointwise": "y = Neg (x)",
    "reduction": "y = Softmax (x)",
    "matmul": "y = MatMul (x, w)",
    "attention": "t = Transpose (x)  u = MatMul (x, t)  v = Softmax (u)  y = MatMul (v, x)",
}


@pytest.mark.parametrize("chip", ["sm_90", "gfx942", "cpu"])
@pytest.mark.parametrize("kind", SCHEDULES)
def test_each_schedule_takes_a_run_time_extent(kind, chip):
    random = np.random.default_rng(0)
    weights = random.standard_normal((64, 64), np.float32)
    model = model_of("(float[n, 64] x) => (float[n, 64] y)", SCHEDULES[kind], w=weights)
    program = fw.compile(model, chip, simulate=True)
    for rows in (600, 70, 20):
        feeds = {"x": random.standard_normal((rows, 64), np.float32) / 4}
        executable_of(program).prepare(feeds)
    check(program, model, feeds)
    assert kinds(executable_of(program).plan) == [kind]
    assert executable_of(program).latest.coverage.free == ["n"]


def test_a_narrow_product_on_the_cpu_finishes_no_sum_that_it_skipped():
    weights = np.random.default_rng(0).standard_normal((512, 8), np.float32)
    model = model_of("(float[n, 512] x) => (float[n, 8] y)", "y = MatMul (x, w)", w=weights)
    program = fw.compile(model, "cpu", simulate=True)
    executable_of(program).prepare({"x": weights.T[:2]})
    check(program, model, {"x": weights.T[:3]})


def test_only_a_live_index_can_be_out_of_range(target):
    body = "y = Gather (x, at)"
    model = model_of("(float[n] x, int64[m] at) => (float[m] y)", body)
    program = fw.compile(model, **target)
    for size, at in [(2, [1]), (5, [4, -5, 0]), (3, [-1, 2])]:
        check(program, model, {"x": np.arange(size, dtype=np.float32), "at": np.array(at)})
    for wrong in (3, -4):
        with pytest.raises(InputError, match="out of range"):
            program.run({"x": np.zeros(3, np.float32), "at": np.array([0, wrong])})


def test_a_dimension_that_broadcasts_or_is_empty_gets_its_own_program():
    model = model_of("(float[n] a, float[m] b) => (float[?] y)", "y = Sub (a, b)")
    program = fw.compile(model, "cpu")
    for n, m in [(2, 2), (3, 3), (4, 1), (1, 1), (1, 4), (0, 1), (5, 5), (6, 1)]:
        feeds = {"a": np.arange(n, dtype=np.float32), "b": np.arange(m, dtype=np.float32) + 9}
        np.testing.assert_array_equal(program.run(feeds)["y"], feeds["a"] - feeds["b"], strict=True)


def test_a_reduction_of_a_broadcast_reduction():
    model = chain([("join", 1), ("ones", 2), ("expand", 1), ("sum_of_two", 2)])
    program = fw.compile(model, "cpu")
    for shape in [(2, 3, 3), (3, 5, 3)]:
        check(program, model, {"v0": np.random.default_rng(0).random(shape, np.float32)})


@pytest.mark.parametrize("seed", range(len(STEPS)))
def test_random_chains_match_the_exact_graphs(seed):
    random, names = np.random.default_rng(seed), list(STEPS)
    chosen = [random.choice(names), names[seed % len(names)], random.choice(names)]
    model = chain([(name, random.integers(3)) for name in chosen])
    program = fw.compile(model, **SIMULATED)
    executable_of(program).prepare({"v0": np.zeros((2, 4, 3), np.float32)})
    for a, b in [(3, 5), (4, 8), (1, 1)]:
        check(program, model, {"v0": random.standard_normal((a, b, 3), np.float32)})
        assert a == 1 or executable_of(program).latest.coverage.free


@pytest.mark.slow
@pytest.mark.hub
def test_minilm_at_fifty_shapes_compiles_at_most_four_times(plans):
    path, random = minilm(), np.random.default_rng(0)
    shapes = {(1, 1): None, (1, 512): None, (32, 1): None, (32, 9): None, (2, 300): None}
    while len(shapes) < 50:
        batch = int(2 ** random.uniform(0, 5))
        shapes[batch, int(random.integers(1, 128 // batch + 1))] = None
    program, expected = fw.compile(path, "cpu"), oracle.loaded(path)
    for batch, length in shapes:
        ids = random.integers(0, 30000, (batch, length))
        mask = np.arange(length) < random.integers(1, length + 1, (batch, 1))
        feeds = {"input_ids": ids, "attention_mask": mask * 1, "token_type_ids": ids % 2}
        assert oracle.mismatch(program.run(feeds), expected(feeds)) is None
    assert len(plans) <= 4 and kinds(plans[-1]).count("attention") == 6
