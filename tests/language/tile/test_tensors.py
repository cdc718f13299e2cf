import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fusewright import lang as fl
from fusewright.core.dtypes import DType
from fusewright.errors import KernelError
from fusewright.kernel import ir
from tests.language.tile.harness import counting, run


def test_elements_by_any_mix_of_coordinates():
    x, out = counting(64, 6), np.zeros((3, 64), np.float32)

    def body(x, out):
        assert (x.shape, x.dtype, x.layout) == ((64, 6), DType.F32, fl.row_major(64, 6))
        me = fl.thread()
        out[0, me] = x[me, 2]
        out[1, :][me] = x[None, me % 6][63 - me]
        out.T[me, 2] = x[me + 64]  # one number counts along the first mode first

    run(body, x=x, out=out)
    me = np.arange(64)
    assert_array_equal(out, [x[:, 2], x[63 - me, me % 6], x[:, 1]])


@pytest.mark.parametrize(
    ("pitch", "first", "widths"),
    [(8, 0, [8]), (12, 0, [4, 4]), (16, 2, [2] * 4), (9, 0, [1] * 8), (16, 8, [8])],
)
def test_access_is_as_wide_as_is_provable(pitch, first, widths):
    x, out = counting(64, pitch, dtype=np.float16), np.zeros((64, 8), np.float16)

    def body(x, out):
        out[fl.thread(), :] = x[fl.thread(), first : first + 8]

    outcome = run(body, x=x, out=out)
    assert_array_equal(out, x[:, first : first + 8])
    assert outcome.widths(ir.Load, "x") == widths
    assert outcome.widths(ir.Store, "out") == [8]
    assert not outcome.all(ir.If)


def test_alignment_follows_arithmetic_on_loaded_integers():
    x, starts, out = counting(300), np.arange(64, dtype=np.int32), np.zeros((64, 4), np.float32)

    def body(x, starts, out):
        first = starts[fl.thread()] * 4 + 8
        out[fl.thread(), :] = x[first : first + 4]

    assert run(body, x=x, starts=starts, out=out).widths(ir.Load, "x") == [4]
    assert_array_equal(out.ravel(), x[8:264])


def test_a_broadcast_is_loaded_once():
    x, out = counting(64, 4), np.zeros((64, 12), np.float32)

    def body(x, out):
        out[fl.thread(), :] = fl.composition(x[fl.thread(), :], fl.Layout((3, 4), (0, 1)))

    assert run(body, x=x, out=out).widths(ir.Load, "x") == [4]
    assert_array_equal(out, np.repeat(x, 3, axis=1))


@pytest.mark.parametrize(
    ("shape", "width"), [((13, 20), 4), ((13, 18), 2), ((13, 17), 1), ((1, 4), 4)]
)
def test_tiles_keep_within_the_edges(shape, width):
    x, out = counting(16, 32)[: shape[0], : shape[1]], np.zeros((16, 32), np.float32)
    marks = np.zeros((16, 32), np.float32)

    def body(x, out, marks):
        def mine(tensor):
            return fl.local_tile(tensor, (2, 4), (fl.thread() % 8, fl.thread() // 8))

        mine(out).store(mine(x).load(fill=-1))
        mine(marks).store(7)

    outcome = run(body, x=x, out=out, marks=marks[: shape[0], : shape[1]])
    padding = (0, 16 - shape[0]), (0, 32 - shape[1])
    assert_array_equal(out, np.pad(x, padding, constant_values=-1))
    assert_array_equal(marks, np.pad(np.full(shape, 7), padding))
    assert set(outcome.widths(ir.Load, "x")) == {width}


def test_a_tile_of_a_tile_keeps_within_both():
    x, out = counting(100), np.zeros((64, 4), np.float32)

    def body(x, out):
        inner = fl.logical_divide(fl.local_tile(x, (10,), (2,)), 4)
        out[fl.thread(), :] = inner[:, fl.thread() - 1]

    run(body, x=x, out=out)
    assert_array_equal(out.ravel(), np.pad(x[20:30], (4, 242)))


def test_a_range_may_be_known_only_at_run_time():
    out, ends = np.zeros(300, np.int32), np.array([10, 201], np.int32)

    def body(out, ends):
        fl.local_tile(out[ends[0] : ends[1]], (4,), (fl.thread(),)).store(1)

    run(body, out=out, ends=ends)
    assert_array_equal(np.flatnonzero(out), np.arange(10, 201))


def test_contiguous_modes_can_be_joined_and_cut_anew():
    x, out = counting(10, 25).T, np.zeros((64, 4), np.float32)

    def body(x, out):
        assert fl.coalesce(x).layout == fl.Layout(250)
        out[fl.thread(), :] = fl.logical_divide(x, 4)[:, fl.thread()]

    run(body, x=x, out=out)
    assert_array_equal(out.ravel(), np.pad(np.arange(1, 251), (0, 6)))


def test_coordinates_make_predicates():
    x, out = counting(16, 16), np.zeros((16, 16), np.float32)

    def body(x, out):
        share = fl.TiledCopy.along(x)
        places = share.partition(fl.make_identity_tensor((16, 16)))
        rows, columns = places.coordinates()
        row, _ = places[0]
        lower = share.partition(x).load(where=columns <= rows, fill=-1)
        share.partition(out).store(lower, where=row < 12)

    run(body, x=x, out=out)
    assert_array_equal(out[:12], np.where(np.tri(16), x, -1)[:12])
    assert not out[12:].any()


def test_register_tensors_outlive_a_loop_and_take_views():
    x, out = counting(5, 64, 3), np.zeros((64, 8), np.float32)

    def body(x, out):
        held = fl.register_tensor(DType.F32, (3, 2))
        with fl.loop(0, 5) as step:
            held[:, 0] = held[:, 0].load() + x[step, fl.thread(), :].load()
            held[2, 1] = held[2, 1] + 1
        held[:, 1].store(9, where=fl.literal([1, 0, 0], DType.BOOL))
        out[fl.thread(), :] = fl.logical_divide(held, 4).load(fill=-1)

    run(body, x=x, out=out)
    assert_array_equal(out, np.hstack([x.sum(0), np.tile([9, 0, 5, -1, -1], (64, 1))]))


@pytest.mark.parametrize("swizzle", [fl.Swizzle(0, 0, 0), fl.Swizzle(3, 2, 3)])
def test_a_swizzle_spreads_a_column_over_the_banks(swizzle):
    x, out = counting(64, 32), np.zeros((64, 32), np.float32)

    def body(x, out):
        tile = fl.shared_tensor(DType.F32, fl.composition(swizzle, fl.row_major(64, 32)))
        fl.TiledCopy.along(x).copy(x, tile)
        out[fl.thread(), :] = tile[fl.thread(), :]

    outcome = run(body, x=x, out=out)
    assert_array_equal(out, x)
    assert set(outcome.widths(ir.Load, "shared0")) == {4}
    assert bool(outcome.report.bank_conflicts) == (swizzle.bits == 0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x[64, 0], "64 lies outside the shape 64"),
        (lambda x: x[-1, 0], "-1 lies outside"),
        (lambda x: x[0, 0, 0], "3 coordinates do not fit"),
        (lambda x: x[0.5, 0], "an integer, not float"),
        (lambda x: x[x[0, 0], 0], "one integer, not f32"),
        (lambda x: x[::2, 0], "no step"),
        (lambda x: x[3:99, 0], "does not lie within"),
        (lambda x: x.load(), "take this thread's part"),
        (lambda x: list(x), "cannot be iterated"),
        (lambda x: x[0, :].store(x[:4, 0].load()), "expected f32x32, got f32x4"),
        (lambda x: x[0, :].load(where=x[:4, 0].load() > 0), "expected boolx32"),
        (lambda x: fl.zipped_divide(x, (2, 2, 2)), "does not fit the shape"),
        (lambda x: fl.register_tensor(x.dtype, 64)[fl.thread()], "chosen at compile time"),
        (lambda x: fl.shared_tensor(x.dtype, (1024, 1024)), "bytes of shared memory"),
        (lambda x: fl.make_identity_tensor(4).load(), "has only coordinates"),
    ],
)
def test_mistakes_name_their_line(mistake, message):
    with pytest.raises(KernelError, match=rf"test_tensors.py:\d+: .*{message}"):
        run(mistake, x=counting(64, 32))
