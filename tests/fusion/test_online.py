"""The law of online softmax, in attention and in a long row of its own."""

import math

import numpy as np
import pytest

import fusewright as fw
from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.builder.functions import exp
from fusewright.ops.norms import rms_norm
from tests.models.building import parsed
from tests.support import oracle
from tests.support.graph_runner import SM_80, Sketch, check, configs, groups

F16, F32 = DType.F16, DType.F32


def total(x):
    return b.reduce(Op.ADD, x, -1, keep=True)


def most(x):
    return b.reduce(Op.MAX, x, -1, keep=True)


def log_sum_exp(x):
    shift = b.where(abs(most(x)) < math.inf, most(x), 0)
    return b.apply(Op.LOG, total(exp(x - shift))) + shift


def hidden(s, x):
    """A mask that leaves some rows no key."""
    keep = s.rng.random(x.shape[-2:]) < 0.5
    keep[::5] = False
    return s.fed(keep)


def masked_twice(s, x, v, fill=-math.inf):
    keep = hidden(s, x)
    return [b.matmul(b.where(keep, b.softmax(b.where(keep, x, fill), -1), 0), v)]


def with_its_state(s, x, v):
    x = b.where(hidden(s, x), x, -math.inf)
    return [b.matmul(b.softmax(x, -1), v), log_sum_exp(x), most(x)]


def with_a_first_sink(s, x, v):
    shares = b.softmax(b.concat([s.input(*x.shape[:-1], 1), x], -1), -1)
    return [b.matmul(b.slice_axis(shares, -1, 1), v)]


def linear(s, x, v):
    weights = b.maximum(x, 0) + 0.5
    return [b.matmul(weights / total(weights), v)]


def causal_sigmoid(s, x, v):
    keep = b.constant(np.tri(*x.shape[-2:], dtype=bool))
    return [b.matmul(b.where(keep, 1 / (1 + exp(-x)), 0), v)]


LAYERS = {
    "no maximum, and scores that overflow": lambda s, x, v: [
        b.matmul(powers := exp(x * 40), v) / total(powers)
    ],
    "one more in the total": lambda s, x, v: [b.matmul(exp(x) / (total(exp(x)) + 1), v)],
    "a given log-sum-exp": lambda s, x, v: [b.matmul(exp(x - s.input(*x.shape[:-1], 1)), v)],
    "masked twice, by a finite fill": lambda s, x, v: masked_twice(s, x, v, -65504),
    "a gate": lambda s, x, v: [b.matmul(b.softmax(x, -1) * s.input(*x.shape[1:]), v)],
    **{
        each.__name__: each
        for each in (masked_twice, with_its_state, with_a_first_sink, linear, causal_sigmoid)
    },
}


@pytest.mark.each_once
@pytest.mark.parametrize(("rows", "keys", "dtype"), [(70, 150, F16), (1, 700, F16), (33, 45, F32)])
@pytest.mark.parametrize("layer", LAYERS)
def test_it_is_one_kernel(layer, rows, keys, dtype, target):
    s = Sketch(dtype)
    scores = b.matmul(s.input(2, rows, 32), s.input(2, 32, keys)) / 6
    compiled = s.check(target, *LAYERS[layer](s, scores, s.input(2, keys, 24)))
    assert [each.kernel.name.partition("_")[0] for each in compiled.plan.launches] == ["attention"]


def test_weights_that_are_zero_by_position_are_a_band():
    s = Sketch(F16)
    scores = b.matmul(s.unfed(256, 32), s.unfed(32, 256))
    (group,) = groups(s.graph(*causal_sigmoid(s, scores, s.unfed(256, 32))))
    assert group.algorithm.attention.band.lasts


def test_two_halves_of_the_keys_merge_by_their_log_sum_exps(target):
    s = Sketch(F16)
    q = s.input(2, 130, 32)
    scores = [b.matmul(q, s.input(2, 32, 200)) / 6 for _ in range(2)]
    first, second = (b.matmul(b.softmax(x, -1), s.input(2, 200, 32)) for x in scores)
    share = 1 / (1 + exp(log_sum_exp(scores[1]) - log_sum_exp(scores[0])))
    compiled = s.check(target, first * share + second * (1 - share))
    kinds = [each.kernel.name.partition("_")[0] for each in compiled.plan.launches]
    assert sorted(kinds) == ["attention", "attention", "pointwise"]


@pytest.mark.parametrize(
    ("rows", "make"), [(512, Sketch.weights), (4096, Sketch.unfed), (197, Sketch.unfed)]
)
def test_an_mlp_stays_two_products(rows, make):
    s = Sketch(F16)
    hidden = b.maximum(b.matmul(s.unfed(rows, 96), make(s, 96, 384)), 0)
    assert len(groups(s.graph(b.matmul(hidden, make(s, 384, 96))))) == 2


def test_so_do_narrow_experts():
    s = Sketch(F16)
    chosen = s.unfed(4, dtype=DType.I64)
    hidden = b.maximum(b.matmul(s.unfed(4, 32, 64), b.gather(s.unfed(8, 64, 256), chosen)), 0)
    assert len(groups(s.graph(b.matmul(hidden, b.gather(s.unfed(8, 256, 64), chosen))))) == 2


@pytest.mark.parametrize(
    "weights",
    [
        "m=ReduceMax(s,$[-1]) n=Neg(m) d=Add(s,n) e=Exp(d) t=ReduceSum(e,$[-1]) w=Div(e,t)",
        "l=LogSoftmax(s) w=Exp(l)",
        "w=Sigmoid(s)",
    ],
)
def test_the_keys_may_vary(weights):
    model = parsed(
        f"""(float[2,n,16] q, float[2,16,n] k, float[2,n,16] v) => (float y) {{
        s=MatMul(q,k) {weights} y=MatMul(w,v) }}"""
    )
    program, s = fw.compile(model, "cpu"), Sketch()
    for n in (40, 70, 50):
        feeds = {"q": s.normal(2, n, 16), "k": s.normal(2, 16, n), "v": s.normal(2, n, 16)}
        assert oracle.mismatch(program.run(feeds), oracle.expected(model, feeds)) is None
    assert [each.name.partition("_")[0] for each in program.kernels] == ["attention"]


@pytest.mark.parametrize("make", [lambda x: b.softmax(x, -1), log_sum_exp])
def test_a_long_row_is_summed_in_the_loop_of_its_maximum(make, target):
    s = Sketch()
    x = s.normal(5, 30011, scale=20)
    x[0, :20000], x[1], x[2, 7], x[3, -1] = -np.inf, -np.inf, np.inf, np.nan
    graph = s.graph(make(s.fed(x)))
    assert configs(graph, SM_80)[0].online
    check(graph, s.feeds, target)


def only_kinds(graph):
    return [each.kernel.name.partition("_")[0] for each in passes.plan(graph, SM_80).launches]


@pytest.mark.parametrize("tokens", [7, 300])
def test_norms_of_the_queries_and_keys_do_not_hide_it(tokens):
    s = Sketch(F16)
    x = s.unfed(tokens, 256)
    q, k, v = (b.matmul(x, s.weights(256, 128)) for _ in range(3))
    q, k = (rms_norm(each, s.weights(128), 1e-6) for each in (q, k))
    mixed = b.matmul(b.softmax(b.matmul(q, b.transpose(k, (1, 0))), -1), v)
    assert "attention" in only_kinds(s.graph(b.matmul(mixed, s.weights(128, 256))))


def test_nor_do_larger_or_smaller_products_in_the_scores(target):
    """A gathered one for relative positions, as in DeBERTa, and one for each key."""
    s = Sketch(F16)
    q, k, v = (s.input(4, 100, 32) for _ in range(3))
    distances = s.fed(np.broadcast_to(s.rng.integers(0, 512, (100, 100)), (4, 100, 100)).copy())
    relative = b.gather_elements(b.matmul(q, s.weights(32, 512)), distances, -1)
    keys = b.move_axis(k, -1, -2)
    scores = (b.matmul(q, keys) + relative + b.matmul(s.weights(1, 32), keys)) / 8
    graph = s.graph(b.matmul(b.softmax(scores, -1), v))
    assert only_kinds(graph)[-1] == "attention"
    check(graph, s.feeds, target)
