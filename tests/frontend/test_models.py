"""Whole models against ONNX Runtime."""

import tracemalloc

import numpy as np
import oracle
import pitfalls
import pytest
from moe_spellings import MATVECS, SPELLINGS
from onnx_runner import import_graph, run

from fusewright import workloads
from fusewright.graph.nodes import Constant, Map, Read, Reduce, TopK, in_order
from fusewright.graph.reference import evaluate

NEED_CONV = {"conv_residual_from_split", "old_opset_with_weights_as_inputs"}
SMALL = {"tokens": 3, "experts": 8, "hidden": 64, "inner": 96}


def assert_matches(model, feeds):
    assert oracle.mismatch(run(model, feeds), oracle.expected(model, feeds)) is None


@pytest.mark.parametrize("name", sorted(set(pitfalls.CASES) - NEED_CONV - {"offsets_past_int32"}))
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
    from huggingface_hub import hf_hub_download

    ids = np.random.default_rng(0).integers(0, 30000, (2, 9))
    mask = (np.arange(9) < [[9], [5]]).astype(np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 1 - mask}
    assert_matches(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), feeds)
