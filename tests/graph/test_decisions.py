import numpy as np
import pytest

import fusewright as fw
from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from tests.models import workloads
from tests.support import oracle
from tests.support.graph_runner import Sketch, groups


@pytest.mark.parametrize("spelling", ["qmoe", "standard"])
def test_logits_that_round_to_a_tie_still_choose_the_right_expert(spelling, target):
    model, feeds = workloads.moe(spelling, tokens=3, experts=70, top=2, hidden=64, inner=288)
    got = fw.compile(model, **target).run(feeds)
    assert oracle.mismatch(got, oracle.expected(model, feeds)) is None


def test_only_the_logits_are_stored_wide():
    s = Sketch(DType.F16)
    hidden = b.matmul(s.input(1, 512), s.weights(512, 512))
    logits = b.matmul(hidden, s.weights(512, 32)) + s.weights(32)
    stored = [group.buffer for group in groups(s.graph(b.top_k(b.softmax(logits, -1), 4)[1]))]
    assert [(each.size, each.dtype) for each in stored[:2]] == [(512, DType.F16), (32, DType.F32)]


def test_a_cast_still_makes_its_ties(target):
    s = Sketch()
    rounded = s.fed(np.array([1, 1.0001, 0], np.float32)).cast(DType.F16)
    s.check(target, b.top_k(rounded * 2, 1)[1])
