"""A layer that is rewritten by algebraic identities keeps its kinds of kernel, and its results.

Each writer takes one of several equal spellings at every step, by its seed.
"""

import math
import random

import numpy as np
import pytest

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.reference import evaluate
from fusewright.ops import grouping
from fusewright.ops.quantized import dequantize_blocks, unpack
from fusewright.tools.tolerance import mismatch
from tests.support.graph_runner import SM_90, Sketch, run
from tests.support.sweeps import sweep


def exp(x):
    return b.apply(Op.EXP, x)


def log(x):
    return b.apply(Op.LOG, x)


class Writer:
    """With no seed, it takes the first spelling of each."""

    def __init__(self, seed=None):
        self.rng = None if seed is None else random.Random(seed)

    def any(self, *spellings):
        return (self.rng.choice(spellings) if self.rng else spellings[0])()

    def times(self, x, y):
        return self.any(lambda: x * y, lambda: y * x)

    def scaled(self, x, number):
        return self.any(
            lambda: self.times(x, number), lambda: x / (1 / number), lambda: -(x * -number)
        )

    def minus(self, x, y):
        return self.any(lambda: x - y, lambda: x + -y, lambda: -(y - x), lambda: y * -1 + x)

    def over(self, x, y):
        return self.any(
            lambda: x / y, lambda: self.times(x, 1 / y), lambda: x * b.apply(Op.POW, y, -1)
        )

    def total(self, x):
        return b.reduce(Op.ADD, x, -1, keep=True)

    def mean(self, x):
        n = x.shape[-1]
        return self.any(lambda: b.mean(x, -1, True), lambda: self.scaled(self.total(x), 1 / n))

    def most(self, x):
        return self.any(
            lambda: b.reduce(Op.MAX, x, -1, keep=True), lambda: -b.reduce(Op.MIN, -x, -1, keep=True)
        )

    def matmul(self, x, y):
        def turned(z):
            return b.move_axis(z, -1, -2)

        return self.any(
            lambda: b.matmul(x, y),
            lambda: turned(b.matmul(turned(y), turned(x))),
            lambda: b.einsum("...ik,...kj->...ij", x, y),
            lambda: b.reduce(Op.ADD, b.unsqueeze(x, -1) * b.unsqueeze(y, -3), -2),
        )

    def view(self, x):
        return self.any(lambda: x, lambda: b.reshape(b.reshape(x, (-1, x.shape[-1])), x.shape))

    def log_sum_exp(self, x):
        most = self.most(x)
        return log(self.total(exp(self.minus(x, most)))) + most

    def powers(self, x, rate):
        """In proportion to `exp(rate * x)` along each row."""
        scaled = self.scaled(x, rate)
        return self.any(
            lambda: exp(self.minus(scaled, self.most(scaled))),
            lambda: exp(self.scaled(self.minus(x, self.most(x)), rate)),
            lambda: exp(self.minus(scaled, self.scaled(self.most(x), rate))),
            lambda: exp(self.minus(scaled, self.most(scaled) + 1)),
            lambda: self.over(exp(scaled), exp(self.most(scaled))),
            lambda: exp(scaled),
        )

    def softmax(self, x, rate):
        scaled, powers = self.scaled(x, rate), self.powers(x, rate)
        return self.any(
            lambda: b.softmax(scaled, -1),
            lambda: b.softmax(self.minus(scaled, self.most(scaled)), -1),
            lambda: self.over(self.view(powers), self.total(powers)),
            lambda: self.over(powers, self.total(self.view(powers))),
            lambda: exp(b.log_softmax(scaled, -1)),
            lambda: exp(self.minus(scaled, self.log_sum_exp(scaled))),
        )

    def attention(self, s, n, variant):
        q, k, v = (s.input(2, n, 64) for _ in range(3))
        x = self.view(self.matmul(q, b.move_axis(k, -1, -2)))
        if variant == "two dots":
            x = x + self.matmul(s.input(2, n, 32), s.input(2, 32, n))
        if variant == "causal":
            x = b.where(b.constant(np.tri(n, dtype=bool)), x, -math.inf)
        if variant == "sigmoid":
            small = self.scaled(x, 1 / 8)
            weights = self.any(
                lambda: 1 / (1 + exp(-small)),
                lambda: b.apply(Op.TANH, small * 0.5) * 0.5 + 0.5,
                lambda: self.over(power := exp(small), power + 1),
            )
            return [self.matmul(weights, v)]
        powers = self.powers(x, 1 / 8)
        y = self.any(
            lambda: self.matmul(self.view(self.softmax(x, 1 / 8)), v),
            lambda: self.matmul(self.softmax(x, 1 / 8), v),
            lambda: self.over(self.matmul(powers, v), self.total(powers)),
        )
        if variant == "base two":
            powers = b.apply(Op.POW, 2, self.scaled(self.minus(x, self.most(x)), 1 / 8))
            y = self.matmul(self.over(powers, self.total(powers)), v)
        if variant == "weights from the log-sum-exp":
            small = self.scaled(x, 1 / 8)
            lse = self.any(lambda: b.log_sum_exp(small, -1, True), lambda: self.log_sum_exp(small))
            return [self.matmul(exp(self.minus(small, lse)), v), b.squeeze(lse, -1)]
        if variant == "row state":
            powers = exp(self.scaled(self.minus(x, most := self.most(x)), 1 / 8))
            return [self.matmul(self.over(powers, total := self.total(powers)), v), most, total]
        if variant == "log-sum-exp":
            return [b.transpose(y, (1, 0, 2)), self.log_sum_exp(self.scaled(x, 1 / 8))]
        return [y]

    def norm(self, s, n, variant):
        x = s.input(n, 256) + s.input(n, 256)
        centred = self.minus(x, self.mean(x)) if variant != "rms" else x
        spread = self.any(
            lambda: self.mean(centred * centred),
            lambda: self.mean(b.apply(Op.POW, centred, 2)),
            lambda: self.minus(self.mean(x * x), (m := self.mean(x)) * m * (variant != "rms")),
        )
        root, gain = b.apply(Op.SQRT, spread + 1e-5), s.weights(256)
        y = self.any(
            lambda: self.times(self.over(centred, root), gain),
            lambda: self.over(self.times(centred, gain), root),
            lambda: self.view(centred * b.apply(Op.POW, spread + 1e-5, -0.5)) * gain,
        )
        return [x, y] if variant == "residual" else [y]

    def experts(self, s, tokens, variant):
        count, top, width = 4, 2, 128
        x, (scores, chosen) = s.input(tokens, width), b.top_k(s.input(tokens, count), top)
        shares = b.unsqueeze(b.softmax(scores, -1), -1)

        def project(rows):
            if variant == "dense":
                parts, decode = [s.weights(count, width, width, scale=0.1)], lambda w: w
            else:
                codes = s.rng.integers(0, 256, (count, width, width // 2), np.uint8)
                parts = [b.constant(codes), s.weights(count, width, width // 32, scale=0.02)]

                def decode(packed, scales):
                    return dequantize_blocks(unpack(packed, 4, width), scales, 8, 32)

            def picked(each):
                flat = b.gather(each, b.reshape(chosen, (-1,)))
                return self.any(
                    lambda: b.gather(each, chosen),
                    lambda: b.reshape(flat, (tokens, top, *each.shape[1:])),
                )

            w = self.any(lambda: decode(*map(picked, parts)), lambda: picked(decode(*parts)))
            return b.squeeze(self.matmul(w, b.unsqueeze(rows, -1)), -1)

        gate, up = (project(b.unsqueeze(x, 1)) for _ in range(2))
        outputs = project(self.times(self.over(gate, 1 + exp(-gate)), up))
        return [
            self.any(
                lambda: b.reduce(Op.ADD, self.times(outputs, shares), 1),
                lambda: b.squeeze(b.matmul(b.move_axis(shares, 1, 2), outputs), 1),
            )
        ]


LAYERS = [
    *(
        ("attention", 96, 1024, each)
        for each in ("plain", "causal", "two dots", "sigmoid", "base two", "log-sum-exp")
    ),
    *(("attention", 96, 1024, each) for each in ("weights from the log-sum-exp", "row state")),
    *(("norm", 40, 1024, each) for each in ("layer", "rms", "residual")),
    *(("experts", tokens, tokens, each) for tokens in (1, 256) for each in ("dense", "int4")),
]
SEEDS = range(6)


@pytest.fixture(autouse=True)
def small_matrices_pay(monkeypatch):
    monkeypatch.setattr(grouping, "_FEWEST_REPEATED_BYTES", 0)


def written(layer, size, variant, seed):
    s = Sketch(DType.F16)
    return s.graph(*getattr(Writer(seed), layer)(s, size, variant)), s.feeds


def kinds(graph, chip):
    launches = passes.plan(passes.finished(graph), chip).launches
    return [launch.kernel.name.partition("_")[0] for launch in launches]


@pytest.mark.parametrize("seeds", sweep([SEEDS[:1], SEEDS[1:]], quick=[SEEDS[:1]]), ids=str)
@pytest.mark.parametrize(("layer", "small", "large", "variant"), LAYERS)
def test_the_kinds_of_kernel_do_not_change(layer, small, large, variant, seeds):
    want = kinds(written(layer, large, variant, None)[0], SM_90)
    if layer != "experts":
        assert want == [{"attention": "attention", "norm": "reduction"}[layer]]
    else:
        assert want.count("matvec" if large == 1 else "matmul") == 2
    for seed in seeds:
        seed = f"{variant} {seed}"
        assert kinds(written(layer, large, variant, seed)[0], SM_90) == want, seed


@pytest.mark.each_once
@pytest.mark.parametrize(("layer", "small", "large", "variant"), LAYERS)
def test_nor_do_the_results(layer, small, large, variant, target):
    want = evaluate(*written(layer, small, variant, None))
    for seed in SEEDS[: 1 if target.get("simulate") else 2]:
        graph, feeds = written(layer, small, variant, f"{variant} {seed}")
        assert mismatch(run(passes.finished(graph), feeds, target), want) is None, seed
