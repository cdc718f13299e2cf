import numpy as np
import pytest

import fusewright as fw
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.fusion.buffer import Role
from fusewright.graph import builder as b
from tests.support.graph_runner import Sketch, groups


def start_at(s, value):
    return s.fed(np.array(value, np.int32))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_an_update_of_a_plain_tensor_works_on_a_copy(axis, target):
    s = Sketch(DType.F16)
    shape = [6, 7, 40]
    whole = s.input(*shape)
    shape[axis] = 3
    changed = b.update(whole, s.input(*shape) * 2, axis, start_at(s, 2))
    s.check(target, changed, changed + whole)


def test_each_batch_entry_may_start_elsewhere(target):
    s = Sketch()
    s.check(target, b.update(s.input(2, 9, 8), s.input(2, 3, 8), 1, start_at(s, [[[6]], [[1]]])))


def test_a_start_past_the_end_is_an_error(target):
    s = Sketch()
    with pytest.raises(fw.FusewrightError):
        s.check(target, b.update(s.input(9, 8), s.input(3, 8), 0, start_at(s, 7)))


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_projection_is_written_straight_into_state(tokens, target):
    s = Sketch(DType.F16)
    fresh = b.reshape(b.matmul(s.input(tokens, 64), s.weights(64, 96)), [tokens, 3, 32])
    fresh, start = b.transpose(fresh, [1, 0, 2]), start_at(s, 5)
    s.check(target, b.update(s.input(3, 50, 32), fresh, 1, start))
    cache = b.state("cache", DType.F16, [3, 50, 32])
    (group,) = groups(b.finish([*s.inputs, cache], {}, [b.update(cache, fresh, 1, start)]))
    assert group.buffer.role is Role.STATE


def test_old_contents_are_kept_for_whatever_still_needs_them():
    count, zero = b.state("count", DType.I32, [4]), b.constant(0, DType.I32)
    found = groups(b.finish([count], {"y": count * 2}, [b.update(count, count + 1, 0, zero)]))
    assert [{buffer.role for buffer in each.contents} for each in found] == [
        {Role.TEMPORARY, Role.OUTPUT},
        {Role.STATE},
    ]


def test_contents_between_two_updates_cannot_be_read():
    count, zero = b.state("count", DType.I32, [4]), b.constant(0, DType.I32)
    once = b.update(count, b.full([2], 1, DType.I32), 0, zero)
    twice = b.update(once, b.full([2], 2, DType.I32), 0, zero)
    with pytest.raises(fw.FusewrightError, match="between two of its updates"):
        groups(b.finish([count], {"y": once + 1}, [twice]))


def test_a_start_may_be_a_sum(target):
    s = Sketch()
    start = b.reduce(Op.ADD, s.fed(np.int32([1, 0, 1, 1] * 5)), 0)
    s.check(target, b.update(s.input(20, 8), s.input(3, 8), 0, start))
