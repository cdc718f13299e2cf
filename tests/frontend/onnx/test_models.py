"""Whole models against ONNX Runtime."""

import tracemalloc

import numpy as np
import pytest

from fusewright.graph.nodes import Constant, Map, Read, Reduce, TopK, in_order
from fusewright.graph.reference import evaluate
from tests.models import pitfalls, real_models, workloads
from tests.models.building import ModelBuilder
from tests.models.moe_spellings import MATVECS, SPELLINGS
from tests.models.seeded_weights import with_seeded_weights, without_weights
from tests.support import oracle
from tests.support.onnx_runner import import_graph, run

SMALL = {"tokens": 3, "experts": 8, "hidden": 64, "inner": 96}


def assert_matches(model, feeds):
    assert oracle.mismatch(run(model, feeds), oracle.expected(model, feeds)) is None


@pytest.mark.parametrize("name", sorted(set(pitfalls.CASES) - {"offsets_past_int32"}))
def test_pitfall(name):
    assert_matches(*pitfalls.CASES[name]())


def test_offsets_past_int32():
    model, feeds = pitfalls.offsets_past_int32()
    column = feeds["column"][:, 0]
    np.testing.assert_array_equal(run(model, feeds)["y"], column[feeds["positions"] // len(column)])


@pytest.mark.parametrize(
    "build",
    [
        lambda: workloads.moe("qmoe", layers=2, **SMALL),
        lambda: workloads.moe("standard", dtype=np.float32, **SMALL),
        lambda: workloads.matvec(48, 96, bits=4),
        lambda: workloads.fed_expert_sum(rows=16, columns=24),
        lambda: workloads.interleaved_input(8, 96),
        lambda: workloads.gemm_reshape_gelu(5, 16),
        lambda: workloads.gemm_reshape_residual(5, 3, 8),
    ],
)
def test_workload(build):
    assert_matches(*build())


@pytest.mark.parametrize("name", SPELLINGS)
def test_expert_layer_spelling(name):
    assert_matches(*SPELLINGS[name]())
    assert_matches(*SPELLINGS[name](tokens=3, experts=5, top=3, hidden=70, inner=38, dtype="f4"))


@pytest.mark.parametrize("name", MATVECS)
def test_matvec_spelling(name):
    assert_matches(*MATVECS[name]())
    assert_matches(*MATVECS[name](tokens=2, rows=10, columns=70, dtype="f4"))


@pytest.mark.parametrize("spelling", ["qmoe", "standard"])
def test_experts_are_gathered_before_anything_is_computed_from_them(spelling):
    nodes = in_order(import_graph(*workloads.moe(spelling, **SMALL)).outputs.values())
    tables = {node for node in nodes if isinstance(node, Constant) and node.rank == 3}
    readers = [node for node in nodes if tables.intersection(node.operands)]
    assert len(tables) == len(readers) == 4
    assert all(isinstance(node, Read) and len(node.operands) == 2 for node in readers)
    assert sum(isinstance(node, TopK) for node in nodes) == 1
    dots = [n for n in nodes if isinstance(n, Reduce) and isinstance(n.source, Map)]
    assert max(node.source.size for node in dots) == 3 * 4 * 2 * 96 * 64


def test_real_size_experts_are_checked_without_dequantizing_them_whole():
    model, feeds = workloads.moe(experts=4, top=2)
    graph = import_graph(model, feeds)
    tracemalloc.start()
    got = evaluate(graph, feeds)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 << 20
    assert oracle.mismatch(got, oracle.expected(model, feeds)) is None


@pytest.mark.hub
def test_minilm():
    ids = np.random.default_rng(0).integers(0, 30000, (2, 9))
    mask = (np.arange(9) < [[9], [5]]).astype(np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 1 - mask}
    assert_matches(real_models.minilm(), feeds)


@pytest.mark.hub
def test_quantized_minilm_multiplies_integers():
    graph = import_graph(real_models.minilm_int8(), real_models.minilm_feeds(9))
    sums = [node for node in in_order(graph.outputs.values()) if isinstance(node, Reduce)]
    assert sum(node.dtype.is_integer and node.shape[-2:] == (9, 1536) for node in sums) == 6


@pytest.mark.hub
def test_resnet50():
    assert_matches(real_models.resnet50(), real_models.image_feeds())


def test_gpt2_as_pytorch_exports_it():
    assert_matches(real_models.tiny_gpt2(), real_models.tiny_gpt2_feeds())


def test_a_weight_free_copy_keeps_its_masks_and_gets_well_scaled_weights():
    b = ModelBuilder(np.float32, seed=0)
    mask = np.triu(np.full((96, 96), np.finfo(np.float32).min), 1)
    scores = b.op("MatMul", b.input("x", 96, 512), b.normal(512, 96, scale=100))
    model, feeds = b.finish(b.op("Add", scores, mask), 96, 96)
    copy = without_weights(model)
    assert copy.ByteSize() < mask.nbytes + 1024
    y = run(with_seeded_weights(copy), feeds)["y"]
    np.testing.assert_array_equal(y[mask < 0], mask[mask < 0])
    assert y[mask == 0].std() == pytest.approx(1, rel=0.1)
