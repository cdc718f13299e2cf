"""Whole models through the whole compiler."""

import math
import os
import random
from functools import partial

import numpy as np
import pytest

import fusewright as fw
from fusewright import passes
from fusewright.ops import grouping
from fusewright.schedule.gpu.matmul import TiledMatmul
from fusewright.schedule.gpu.matvec.kernel import Matvec
from fusewright.target.chips import host_cpu
from tests.models import pitfalls, workloads
from tests.models.moe_spellings import MATVECS, SPELLINGS
from tests.models.real_models import minilm
from tests.models.seeded_weights import with_seeded_weights, without_weights
from tests.support import oracle
from tests.support.graph_runner import SM_90, configs, groups
from tests.support.onnx_runner import import_graph, run
from tests.support.planning_only import weightless

MOE = {spelling: partial(workloads.moe, spelling) for spelling in ("qmoe", "standard")}
LAYERS = MOE | SPELLINGS
NORMALISED = {"rms_norm", "torch_export"}
WIDTHS = [(32, 32), (64, 96), (256, 128), (2048, 768), (2880, 2880), (4096, 14336)]


def check(model, feeds, target, want=None):
    program = fw.compile(model, **target)
    problem = oracle.mismatch(program.run(feeds), want or oracle.expected(model, feeds))
    assert problem is None, problem
    return program


@pytest.mark.each_once
@pytest.mark.parametrize("spelling", MOE)
@pytest.mark.parametrize(
    "sizes",
    [{"layers": 2}, {"tokens": 3, "top": 2, "dtype": np.float32}, {"tokens": 17, "top": 1}],
    ids=["two_layers", "float32", "many_tokens"],
)
def test_expert_layer(spelling, sizes, target):
    check(*MOE[spelling](experts=8, hidden=64, inner=96, **sizes), target)


@pytest.mark.each_once
@pytest.mark.parametrize("name", SPELLINGS)
def test_expert_layer_spelling(name, target):
    check(*SPELLINGS[name](), target)


@pytest.mark.each_once
@pytest.mark.parametrize("name", SPELLINGS)
def test_expert_layer_spelling_when_grouped(name, target, monkeypatch):
    for limit in ("_FEWEST_REPEATED_BYTES", "_FEWEST_STREAMED_BYTES", "_FEWEST_CHOICES"):
        monkeypatch.setattr(grouping, limit, 0)
    program = check(*SPELLINGS[name](tokens=9, experts=4, top=2, hidden=128, inner=128), target)
    assert any("sort" in each.name for each in program.kernels)


@pytest.mark.parametrize("name", list(SPELLINGS)[::3])
def test_expert_layer_of_awkward_sizes(name, target):
    check(*SPELLINGS[name](tokens=3, experts=5, top=3, hidden=70, inner=38, dtype="f4"), target)


@pytest.mark.parametrize("name", MATVECS)
def test_matvec_spelling(name, target):
    check(*MATVECS[name](), target)
    check(*MATVECS[name](tokens=2, rows=10, columns=70, dtype="f4"), target)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_three_kernels_that_store_no_expert(name, monkeypatch):
    # Several tokens through large experts are grouped instead, which the next test covers.
    monkeypatch.setattr(grouping, "_FEWEST_REPEATED_BYTES", math.inf)
    monkeypatch.setattr(grouping, "_FEWEST_STREAMED_BYTES", math.inf)
    rng = random.Random(name)
    for hidden, inner in WIDTHS * 2 if name in MOE else rng.sample(WIDTHS, 2):
        sizes = {
            "tokens": (tokens := rng.choice([1, 1, 2, 5, 16, 17, 64, 512])),
            "experts": (experts := rng.choice([8, 32, 60, 128, 256])),
            "top": (top := rng.choice([1, 2, 3, 4, 6, 8])),
            "dtype": rng.choice([np.float16, np.float32]),
            **({"layers": rng.choice([1, 2, 3])} if name in MOE else {}),
        }
        found = groups(weightless(LAYERS[name], hidden=hidden, inner=inner, **sizes))
        # Every block of every expert would otherwise normalise or route its token again.
        allowed = 3 + (name in NORMALISED) + (tokens > 1 and sizes["dtype"] is np.float16)
        assert len(found) <= allowed * sizes.get("layers", 1), (hidden, inner, sizes)
        activations = tokens * max(experts, hidden, top * inner)
        assert max(group.buffer.size for group in found) <= activations, (hidden, inner, sizes)


@pytest.mark.each_once
@pytest.mark.parametrize("tokens", [4, 300])
@pytest.mark.parametrize("name", LAYERS)
def test_several_tokens_stream_real_size_experts_once(name, tokens):
    graph = weightless(LAYERS[name], tokens=tokens, experts=32, top=4, hidden=2880, inner=2880)
    found = configs(graph)
    products = [x.product for x in found if isinstance(x, TiledMatmul) and x.product.is_streamed]
    assert sum(bool(each.matmul.is_needed) for each in products) == 2
    assert len(found) <= 6 + (name in NORMALISED)


@pytest.mark.parametrize("name", sorted(set(LAYERS) - {"group_16"}))
def test_real_size_experts_are_matvecs(name):
    graph = weightless(LAYERS[name], experts=32, top=4, hidden=2880, inner=2880)
    assert [type(config) for config in configs(graph)[1 + (name == "rms_norm") :]] == [Matvec] * 2


@pytest.mark.parametrize("spelling", MOE)
def test_real_size_layers_share_their_kernels(spelling):
    launches = passes.plan(weightless(MOE[spelling], layers=4), SM_90).launches
    assert len(launches) == 12
    assert [each.kernel for each in launches[3:6]] == [each.kernel for each in launches[6:9]]
    assert 55e6 < sum(each.traffic for each in launches[:3]) < 57e6


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("chip", [SM_90, host_cpu()], ids=["sm_90", "cpu"])
def test_fed_and_interleaved_inputs_are_one_kernel_at_any_size(chip, dtype):
    for experts, top in [(2, 1), (8, 2), (32, 4), (128, 8), (256, 100)]:
        for rows, columns in [(1, 1), (3, 7), (16, 16), (1, 4099), (512, 17), (2880, 2880)]:
            graph = weightless(workloads.fed_expert_sum, experts, top, rows, columns, dtype=dtype)
            assert len(groups(graph, chip)) == 1, (experts, top, rows, columns)
    for rows in (1, 7, 64, 14336):
        for columns in (32, 96, 2880, 14336):
            graph = weightless(workloads.interleaved_input, rows, columns, dtype=dtype)
            assert len(groups(graph, chip)) == 1, (rows, columns)


@pytest.mark.parametrize(
    "build",
    [
        partial(workloads.fed_expert_sum, 8, 3, 20, 203),
        partial(workloads.interleaved_input, 20, 2880),
        partial(workloads.gemm_reshape_gelu, 20, 32),
        partial(workloads.gemm_reshape_residual, 20, 3, 8),
    ],
    ids=lambda build: build.func.__name__,
)
def test_workload(build, target):
    model, feeds = build()
    check(model, feeds, target)
    assert len(groups(import_graph(model, feeds))) == 1


@pytest.mark.parametrize("name", pitfalls.CASES)
def test_pitfall(name, target):
    model, feeds = pitfalls.CASES[name]()
    too_large_for_the_oracle = name == "offsets_past_int32"
    check(model, feeds, target, run(model, feeds) if too_large_for_the_oracle else None)


def expected_anywhere(model, feeds):
    """An older ONNX Runtime lacks some operators' options."""
    from onnxruntime.capi import onnxruntime_pybind11_state as errors

    try:
        return oracle.expected(model, feeds)
    except (errors.Fail, errors.InvalidArgument, errors.InvalidGraph, errors.NotImplemented):
        return run(model, feeds)


REAL_SIZES = MOE | {
    f"matvec_{rows}x{columns}_{bits}_bits": partial(workloads.matvec, rows, columns, bits=bits)
    for rows, columns in [(4096, 4096), (14336, 4096), (4096, 14336), (5120, 2880)]
    for bits in (16, 4)
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", REAL_SIZES)
def test_real_size_on_the_gpu_twice_with_the_same_bits(name):
    model, feeds = REAL_SIZES[name]()
    program = check(model, feeds, {"target": "cuda"}, expected_anywhere(model, feeds))
    assert program.run(feeds)["y"].tobytes() == program.run(feeds)["y"].tobytes()


def sentences(batch, length):
    """The last one is padded."""
    ids = np.random.default_rng(0).integers(0, 30000, (batch, length))
    mask = np.ones_like(ids)
    mask[-1, length * 2 // 3 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 1 - mask}


@pytest.mark.hub
def test_minilm_on_the_cpu():
    path = minilm()
    program = fw.compile(path, "cpu")
    for feeds in (sentences(1, 128), sentences(3, 11)):
        assert oracle.mismatch(program.run(feeds), oracle.expected(path, feeds)) is None


@pytest.mark.gpu
def test_minilm_with_seeded_weights_on_the_gpu():
    """FUSEWRIGHT_TEST_MINILM names a copy made by seeded_weights.py, for use without a network."""
    weight_free = os.environ.get("FUSEWRIGHT_TEST_MINILM")
    if not weight_free:
        try:
            weight_free = without_weights(minilm())
        except (ImportError, OSError) as error:
            pytest.skip(f"needs huggingface.co or FUSEWRIGHT_TEST_MINILM: {error}")
    check(with_seeded_weights(weight_free), sentences(2, 37), {"target": "cuda"})
