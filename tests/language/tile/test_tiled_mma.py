import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fusewright import lang as fl
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.target.chips import named_chip
from tests.language.tile.harness import CHIPS, run, small_integers

HOPPER = named_chip("sm_90")


def staged(*tensors):
    return fl.Pipeline(lambda _: tensors, 1, stages=1).wait(0)


def multiply(chip, atom, warps, shape, orders="CCC", dtypes=(np.float16, np.float16)):
    m, n, k = shape
    a = small_integers(m, k, dtype=dtypes[0]).copy(orders[0])
    b = abs(small_integers(n, k + 1)[:, 1:]).astype(dtypes[1], orders[1])
    a = abs(a) if a.dtype.kind == "u" else a
    sums = np.int32 if a.dtype.kind in "iu" else np.float64 if a.itemsize == 8 else np.float32
    c = np.zeros((m, n), sums, orders[2])

    def body(a, b, c):
        mma = fl.TiledMma(atom, warps)
        total = mma.make_fragment_C((m, n))
        total.store(5)
        mma.gemm(total, *staged(a, b), accumulate=False)
        mma.wait()
        mma.store(total, c)

    outcome = run(body, chip, fl.size(warps) * named_chip(chip).lanes, a=a, b=b, c=c)
    assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32).T)
    return outcome


def every_atom():
    found = {atom: name for name in reversed(CHIPS) for atom in named_chip(name).atoms}
    return [pytest.param(name, atom, id=f"{name}-{atom.name}") for atom, name in found.items()]


@pytest.mark.parametrize(("chip", "atom"), every_atom())
def test_every_warp_atom(chip, atom):
    dtypes = [dtype.numpy for dtype in atom.operands]
    multiply(chip, atom, (2, 1), (2 * atom.m, 3 * atom.n, 2 * atom.k), dtypes=dtypes)


@pytest.mark.parametrize("atom", HOPPER.group_atoms, ids=lambda atom: atom.name)
def test_every_group_atom(atom):
    dtypes = [dtype.numpy for dtype in atom.warp.operands]
    assert multiply("sm_90", atom, (4, 1), (64, 48, 128), dtypes=dtypes).all(ir.WgmmaBatch)


def scaled_operand(form, rows, k, seed):
    """Its bytes, their scales, and the numbers that those make."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, 16, (rows, k), np.uint8)
    powers = rng.integers(125, 130, (rows, k // 32), np.uint8)
    values = codes.view(DType.F4E2M1.numpy).astype(np.float32)
    stored = codes[:, ::2] | codes[:, 1::2] << 4 if form.bits == 4 else values
    return stored.astype(form.dtype.numpy), powers, values * 2.0 ** (powers.repeat(32, 1) - 127.0)


def every_scaled_atom():
    return [
        pytest.param(name, atom, id=f"{name}-{atom.m}-{a.value}-{b.value}")
        for name in ("sm_120", "gfx950", "gfx1250")
        for atom in named_chip(name).scaled_atoms
        for a, b in [atom.formats]
        if a is not fl.Format.E5M2 and b is not fl.Format.E4M3
    ]


@pytest.mark.parametrize(("chip", "atom"), every_scaled_atom())
def test_every_scaled_atom(chip, atom):
    m, n, k = 2 * atom.m, 4 * atom.n, 256
    (a, down, left), (b, across, right) = map(scaled_operand, atom.formats, (m, n), (k, k), (0, 1))
    c = np.zeros((m, n), np.float32)

    def body(a, b, down, across, c):
        mma = fl.TiledMma(atom, (1, 2))
        total = mma.make_fragment_C((m, n))
        mma.gemm(total, *staged(a, b), scales=(down, across))
        mma.store(total, c)

    run(body, chip, 2 * named_chip(chip).lanes, a=a, b=b, down=down, across=across, c=c)
    assert_array_equal(c, left @ right.T)


@pytest.mark.parametrize("orders", ["CCC", "FCF", "CFC"])
@pytest.mark.parametrize("chip", ["sm_90", "sm_80", "gfx942"])
def test_either_way_round_by_the_best_means(chip, orders):
    outcome = multiply(chip, DType.F16, (4, 2), (128, 128, 64), orders)
    assert bool(outcome.all(ir.WgmmaBatch)) == (chip == "sm_90")
    assert set(outcome.widths(ir.Store, "c")) == {4}
    if chip == "sm_80":
        loads = outcome.all(ir.LoadMatrices)
        assert [each.result.type.width for each in loads] == [8] * 4 * (2 + 4)
        assert {each.transposed for each in loads} == {order == "F" for order in orders[:2]}
        assert not any(each.memory.name.startswith("shared") for each in outcome.all(ir.Load))


@pytest.mark.parametrize("warps", [(3, 2), fl.row_major(3, 2)])
def test_sizes_need_not_be_powers_of_two(warps):
    multiply("sm_80", DType.F16, warps, (96, 48, 48))


def test_warps_stand_in_where_a_group_cannot_read_the_tiles():
    outcome = multiply("sm_90", DType.F16, (4, 1), (64, 16, 32))
    assert outcome.all(ir.Mma) and not outcome.all(ir.WgmmaBatch)
    with pytest.raises(KernelError, match="swizzled in rows of 128 bytes"):
        multiply("sm_90", HOPPER.group_atoms[0], (4, 1), (64, 16, 32))


@pytest.mark.parametrize("chip", CHIPS)
def test_unpacked_nibbles_feed_both_fragments(chip):
    a, b = (small_integers(rows, 64, dtype=np.int8) for rows in (64, 32))
    packed = [each[:, ::2] & 15 | each[:, 1::2] << 4 for each in (a, b)]
    c = np.zeros((64, 32), np.float32)

    def body(a, b, c):
        def unpacked(tensor, partition, fragment):
            rows = tensor.shape[0]
            twice = partition(fl.composition(tensor, (None, fl.Layout((2, 32), (0, 1)))))
            _, k = partition(fl.make_identity_tensor((rows, 64))).coordinates()
            fragment.store((twice.load() << (4 - k % 2 * 4).to(DType.I8) >> 4).to(DType.F16))
            return fragment

        mma = fl.TiledMma(DType.F16)
        total = mma.make_fragment_C((64, 32))
        left = unpacked(a, mma.partition_A, mma.make_fragment_A((64, 64)))
        mma.gemm(total, left, unpacked(b, mma.partition_B, mma.make_fragment_B((32, 64))))
        mma.partition_C(c).store(total.load())

    run(body, chip, 128, a=packed[0], b=packed[1], c=c)
    assert_array_equal(c, a.astype(np.float32) @ b.T)


@pytest.mark.parametrize("chip", CHIPS)
def test_results_are_reduced_by_rows_and_feed_the_next_product(chip):
    a, b, w = small_integers(128, 64), small_integers(128, 65)[:, :64], small_integers(16, 128)
    out = np.zeros((128, 16), np.float32)

    def body(a, b, w, out):
        mma, (a, b, w) = fl.TiledMma(DType.F16, (4, 1)), staged(a, b, w)
        first, second = mma.make_fragment_C((128, 128)), mma.make_fragment_C((128, 16))
        mma.gemm(first, a, b)
        mma.wait()
        below_peak = first.load() - mma.broadcast_rows(mma.reduce_rows(Op.MAX, first), first)
        mma.store(below_peak.to(DType.F16), left := mma.make_fragment_A((128, 128)))
        mma.gemm(second, left, w)
        mma.wait()
        mma.partition_C(out).store(second.load())

    outcome = run(body, chip, 4 * named_chip(chip).lanes, a=a, b=b, w=w, out=out)
    first = a.astype(np.float32) @ b.T
    assert_array_equal(out, (first - first.max(1, keepdims=True)) @ w.T)
    has_scratch = any(array.name.startswith("scratch") for array in outcome.kernel.shared)
    assert has_scratch == (chip in ("gfx950", "gfx1100"))


def test_a_stage_that_a_product_still_reads_must_be_kept():
    def body(a):
        mma = fl.TiledMma(DType.F16)
        pipeline = fl.Pipeline(lambda n: [fl.local_tile(a, (64, 64), (0, n))], 4, stages=2)
        total = mma.make_fragment_C((64, 64))
        with fl.loop(0, 4) as step:
            mma.gemm(total, *pipeline.wait(step) * 2)
            mma.wait(1)
        mma.wait()

    with pytest.raises(KernelError, match=r"(?s)test_tiled_mma.py:\d+.*test_tiled_mma.py:\d+"):
        run(body, threads=128, a=small_integers(64, 256))


def product(x, c, a, b):
    mma = fl.TiledMma(x.dtype)
    mma.gemm(mma.make_fragment_C(c), x[: a[0], : a[1]], x[: b[0], : b[1]])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: fl.TiledMma((DType.F16, DType.I8)), "no matrix instruction for f16 and i8"),
        (lambda x: fl.TiledMma(HOPPER.group_atoms[0]), "sm_80 has no wgmma"),
        (lambda x: fl.TiledMma(x.dtype, (2, 2)), "the block's 2 warps"),
        (lambda x: fl.TiledMma(x.dtype).partition_A(x[:24, :]), r"of \(16, 16\), not \(24, 64\)"),
        (lambda x: product(x, (16, 16), (16, 32), (16, 16)), "A is 32 deep, and B is 16"),
        (lambda x: product(x, (32, 16), (16, 16), (16, 16)), "needs a fragment of C"),
        (lambda x: fl.TiledMma(DType.BF16).gemm(x, x, x), "is bf16, not f16"),
        (lambda x: fl.TiledMma(x.dtype).store(x[0, :8], x), "results of a thread, not 8"),
        (lambda x: (m := fl.TiledMma(x.dtype)).reduce_rows(Op.ADD, m.partition_C(x)), "one warp"),
    ],
)
def test_mistakes_name_their_line(mistake, message):
    with pytest.raises(KernelError, match=rf"test_tiled_mma.py:\d+: .*{message}"):
        run(mistake, "sm_80", x=small_integers(64, 64))
