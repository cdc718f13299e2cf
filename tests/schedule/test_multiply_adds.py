"""Exact float32 products: what keeps their inner loop full of multiply-adds."""

import itertools
import re
from collections import Counter

import pytest

from fusewright import passes
from fusewright.graph import builder as b
from fusewright.kernel.atom import fma_atom
from fusewright.language import float32
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from tests.support import ptxas
from tests.support.graph_runner import SM_80, SM_90, Sketch, check_config, configs, only_launch

ORDERS = pytest.mark.parametrize("order", ["nt", "nn", "tn", "tt"])


def product(make, m, n, k, order):
    """In BLAS's terms: "t" is an operand that is stored transposed."""
    x = make(m, k) if order[0] == "n" else b.transpose(make(k, m), (1, 0))
    w = make(k, n) if order[1] == "n" else b.transpose(make(n, k), (1, 0))
    return b.matmul(x, w)


def unfed(m, n, k, order="nt"):
    s = Sketch()
    return s.graph(product(s.unfed, m, n, k, order))


def sums(config):
    return config.shape.rows * config.shape.columns // config.threads


def inner_loop(graph):
    """The machine's instructions from the first multiply-add to the last."""
    (code,) = generate([only_launch(graph).kernel], SM_90)
    assert not ptxas.assemble(code.assembly, "sm_90").spills
    lines = ptxas.disassemble(code.assembly, "sm_90")
    places = [n for n, line in enumerate(lines) if line.startswith("FFMA")]
    return lines[places[0] : places[-1] + 1]


@pytest.mark.parametrize("transposed", [*itertools.product([False, True], repeat=2)], ids=str)
def test_pairs_of_lanes_share_their_loads(transposed):
    atom = fma_atom(float32, 32, None, transposed)
    for lane in range(32):
        assert atom.a(lane, 0) == atom.a(lane ^ 1, 0)
        assert atom.b(lane, 0) == atom.b(lane ^ 2, 0)


@ORDERS
def test_a_large_product_loads_few_and_whole_vectors(order):
    counts = Counter(line.split()[0] for line in inner_loop(unfed(4096, 4096, 4096, order)))
    assert [name for name in counts if name.startswith("LDS")] == ["LDS.128"]
    assert counts["FFMA"] == 128 * (4 if order == "nt" else 8)
    assert counts["FFMA"] > 0.94 * counts.total()


def test_sums_are_free_to_lie_in_the_other_bank():
    (code,) = generate([only_launch(unfed(4096, 4096, 4096)).kernel], SM_90)
    assert len(re.findall(r"add\.rn\.f32\s[^;]*0f00000000", code.assembly)) == 128


def test_a_small_tile_writes_its_whole_step_out():
    (config,) = configs(graph := unfed(512, 512, 512))
    counts = Counter(line.split()[0] for line in inner_loop(graph))
    assert sums(config) <= 64 and counts["FFMA"] == sums(config) * config.depth


@pytest.mark.parametrize("sizes", [(1024, 3072, 768), (1024, 768, 3072)], ids=str)
def test_a_middling_product_keeps_large_register_tiles_and_fills_the_chip(sizes):
    (config,) = configs(unfed(*sizes))
    assert sums(config) >= 96
    assert 0.9 < config.tiles / (SM_90.processors * config.resident_blocks) <= 1


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(("columns", "repackings"), [(256, 0), (255, 1)])
def test_constants_are_read_across_k(side, columns, repackings):
    s = Sketch()
    x, w = s.unfed(512, 128), s.weights(128, columns)
    y = b.matmul(x, w) if side else b.matmul(*(b.transpose(each, (1, 0)) for each in (w, x)))
    (config,) = configs(s.graph(y))
    assert [each.shape.transposed for each in config.stagings.values()] == [False, True]
    assert len(passes.plan(s.graph(y), SM_90).setup) == repackings


@pytest.mark.each_once
@ORDERS
@pytest.mark.parametrize("name", ["sm_80", "sm_90", "gfx1100"])
def test_the_largest_tiles_are_right_and_have_no_bank_conflict(name, order):
    s = Sketch()
    graph = s.graph(product(s.input, 132, 136, 72, order))
    _, report = check_config(graph, s.feeds, named_chip(name), lambda found: max(found, key=sums))
    assert not report.bank_conflicts


@pytest.mark.parametrize("chip", [SM_90, SM_80], ids=lambda chip: chip.name)
def test_a_constant_that_is_repacked_across_k_is_right(chip):
    s = Sketch()
    s.check(chip, b.matmul(s.input(70, 45), s.weights(45, 37)))


@pytest.mark.gpu
@ORDERS
@pytest.mark.parametrize("sizes", [(2048, 2048, 1024), (1024, 768, 3072), (1001, 1002, 1003)])
def test_real_sizes(sizes, order):
    s = Sketch()
    s.check({"target": "cuda"}, product(s.input, *sizes, order))
