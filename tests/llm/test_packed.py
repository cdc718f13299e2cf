"""Packed matrices: their products in every encoding, and their parts and stacks."""

from dataclasses import replace

import numpy as np
import pytest

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.errors import UnsupportedError
from fusewright.fusion import matmul
from fusewright.graph import builder as b
from fusewright.graph.reference import evaluate
from fusewright.llm.checkpoint.matrices import Dense, stacked
from fusewright.llm.checkpoint.packed import PackedMatrix, Reordered
from fusewright.ops import experts, grouping
from fusewright.schedule.gpu import products
from fusewright.schedule.gpu.matvec.kernel import Matvec
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from tests.llm.packed_matrices import ENCODINGS, random_matrix, weights_of
from tests.support import ptxas
from tests.support.graph_runner import SM_90, Sketch, configs, only_launch, run


@pytest.fixture
def small_matrices_stream(monkeypatch):
    for module in (matmul, products):
        monkeypatch.setattr(module, "LARGE_MATRIX", 1 << 13)
    monkeypatch.setattr(grouping, "_FEWEST_STREAMED_BYTES", 0)


def assert_near(got, want, tolerance):
    assert np.linalg.norm(got.astype(np.float64) - want) <= tolerance * np.linalg.norm(want)


def check_products(name, target, tokens, shape=(40, 384)):
    is_cpu = target == {"target": "cpu"}
    s = Sketch(DType.F32 if is_cpu else DType.BF16)
    matrix = random_matrix(name, shape, s.rng)
    graph = s.graph(matrix.times(s.input(tokens, shape[-1])))
    want = s.feeds["x0"].astype(np.float64) @ weights_of(matrix).T
    assert_near(run(graph, s.feeds, target)["y0"], want, 1e-5 if is_cpu else 8e-3)
    return graph


def is_quick(config):
    if isinstance(config, Matvec):
        return all(term.bits <= 8 for term in config.packing.terms)
    return hasattr(config, "product") and config.product.is_narrow


def mixture(s, matrices, chosen, x):
    gate, up, down = (each.of_experts for each in matrices)
    shares = s.input(*chosen.shape)
    return experts.through_experts(x, chosen, shares, [gate, up], experts.swiglu, down)


def random_experts(name, count, inner, width, rng):
    shapes = (count, inner, width), (count, inner, width), (count, width, inner)
    gate, up, down = (random_matrix(name, shape, rng) for shape in shapes)
    return gate, Reordered(up.sorted, gate.order) if name == "reordered" else up, down


@pytest.mark.usefixtures("small_matrices_stream")
@pytest.mark.parametrize("name", ENCODINGS)
def test_a_product_is_that_of_the_weights(name, target):
    if target == {"target": "cpu"}:
        check_products(name, target, 1)
        return
    for tokens in 1, 9:
        assert is_quick(configs(check_products(name, target, tokens))[-1])


@pytest.mark.each_once
@pytest.mark.usefixtures("small_matrices_stream")
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize(
    ("name", "chip"),
    [
        *(("zero points", "gfx1100"), ("fp8 by blocks", "gfx942"), ("nvfp4", "gfx950")),
        *(("5 bits", "gfx1100"), ("6 bits", "gfx942"), ("offsets", "sm_80")),
    ],
)
def test_other_chips_widen_them_too(name, chip, tokens):
    chip = replace(named_chip(chip), processors=1)
    graph = check_products(name, chip, tokens, (40, 256))
    assert all(map(is_quick, configs(graph, chip)))
    generate([only_launch(graph, chip).kernel], chip)


@pytest.mark.usefixtures("small_matrices_stream")
@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.parametrize("name", ["reordered", "nvfp4"])
def test_experts_are_those_of_the_weights(name, tokens, target):
    is_cpu = target == {"target": "cpu"}
    s = Sketch(DType.F32 if is_cpu else DType.BF16)
    matrices = random_experts(name, 3, 128, 256, s.rng)
    chosen = np.argsort(s.rng.random((tokens, 3)))[:, :2]
    given = s.fed(chosen), s.input(tokens, 256)
    got = run(s.graph(mixture(s, matrices, *given)), s.feeds, target)["y0"]
    x, shares = (s.feeds[each].astype(np.float64) for each in ("x1", "x2"))
    gate, up = (np.einsum("tkrc,tc->tkr", weights_of(each)[chosen], x) for each in matrices[:2])
    hidden = gate / (1 + np.exp(-gate)) * up * shares[..., None]
    want = np.einsum("tkrc,tkc->tr", weights_of(matrices[2])[chosen], hidden)
    assert_near(got, want, 1e-5 if is_cpu else 1.5e-2)


def router_and_experts(name, tokens):
    """Of a real model's sizes, but with zeros that take no memory."""
    s, encoding = Sketch(DType.BF16), ENCODINGS[name]

    def zeros(*shape):
        sizes = [((*shape[:-1], x.entries(shape[-1])), x.held.numpy) for x in encoding.tables]
        return PackedMatrix(shape, encoding, lambda: [np.zeros(*each) for each in sizes])

    matrices = zeros(128, 768, 2048), zeros(128, 768, 2048), zeros(128, 2048, 768)
    _, chosen = b.top_k(s.input(tokens, 128), 8)
    return passes.finished(s.graph(mixture(s, matrices, chosen, s.unfed(tokens, 2048))))


def test_experts_are_grouped_from_a_few_tokens_on():
    quick = [each for each in configs(router_and_experts("symmetric", 8)) if is_quick(each)]
    assert [each.product.matmul.is_needed is not None for each in quick] == [True, True]


def test_an_experts_matvec_spends_few_instructions_on_shifts_and_on_ranking():
    launch = passes.plan(router_and_experts("symmetric", 1), SM_90).launches[0]
    lines = ptxas.disassemble(generate([launch.kernel], SM_90)[0].assembly, "sm_90")
    shifts, tests, products = (sum(x in line for line in lines) for x in ("SHF", "ISETP", "HMMA"))
    assert shifts < 2 * products and tests < 80


def test_gate_and_up_of_many_tokens_leave_registers_for_their_products_to_overlap():
    launches = passes.plan(router_and_experts("symmetric", 2048), SM_90).launches
    launch = next(each for each in launches if "TiledMatmul" in each.config)
    # Assembling fails if the products are serialised.
    assert ptxas.assemble(generate([launch.kernel], SM_90)[0].assembly, "sm_90").spills < 64


def test_one_vector_meets_float16_scales_and_gains_unrounded():
    for name in "int8", "fp8 by rows":
        s = Sketch(DType.BF16)
        matrix = random_matrix(name, (16, 256), s.rng)
        y = matrix.times(s.input(1, 256))
        want = s.feeds["x0"].astype(np.float64) @ weights_of(matrix).T
        got = run(s.graph(y - b.constant(want, DType.BF16)), s.feeds, SM_90)["y0"]
        assert_near(got + want.astype(DType.BF16.numpy).astype(np.float64), want, 1e-4)


def test_products_with_one_order_share_a_gather_which_is_stored():
    s = Sketch(DType.BF16)
    gate, down = (random_matrix("reordered", (512, 512), s.rng) for _ in range(2))
    up = Reordered(random_matrix("symmetric", (512, 512), s.rng), lambda: gate.order().copy())
    x = s.input(1, 512)
    graph = passes.finished(s.graph(down.times(experts.swiglu(gate.times(x), up.times(x)))))
    assert [is_quick(each) for each in configs(graph)] == [False, True, False, True]
    assert len({term.vector for term in configs(graph)[1].contraction.terms}) == 1


@pytest.mark.parametrize("name", ["zero points", "reordered", "nvfp4", "6 bits", "int8 by rows"])
def test_parts_and_stacks_have_the_same_weights(name):
    s = Sketch(DType.F32)
    each = [random_matrix(name, (12, 640), s.rng) for _ in range(2)]
    if name == "reordered":
        each[0] = each[0].sorted
    want = np.stack([*map(weights_of, each)])[:, 4:, 256:]
    matrix = stacked(each).part(-2, 4, 12).part(-1, 256, 640)
    assert matrix.shape == want.shape
    assert matrix.bytes == sum(array.nbytes for array in matrix.arrays)
    y = matrix.of_experts(s.input(1, 1, 384), s.fed(np.array([[1, 0]])))
    got = evaluate(s.graph(y), s.feeds)["y0"]
    assert_near(got[0], want[::-1] @ s.feeds["x0"][0, 0], 1e-5)


def test_what_cannot_be_parted_or_stacked_is_refused():
    rng = np.random.default_rng(0)
    packed, other = (random_matrix(name, (8, 256), rng) for name in ("symmetric", "int8"))
    with pytest.raises(UnsupportedError, match="groups of 128 columns cannot be parted at 64"):
        packed.part(-1, 64, 256)
    for second in other, Dense(np.zeros((8, 256), np.float32)):
        with pytest.raises(UnsupportedError, match="quantised in different ways"):
            stacked([packed, second])
