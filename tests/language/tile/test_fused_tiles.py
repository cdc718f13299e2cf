"""What a user's kernel shares with the compiler's: computed tiles, epilogues, and any chip."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fusewright import lang as fl
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.lang import CopyAtom
from fusewright.target.chips import named_chip
from tests.language.tile.harness import run, small_integers
from tests.support import ptxas

ROWS, COLUMNS, DEPTH = 64, 32, 64


def product(tiles, steps, dtype, shape=(ROWS, COLUMNS), **options):
    mma = fl.TiledMma(dtype, (4, 1))
    pipeline, total = fl.Pipeline(tiles, steps, stages=2, **options), mma.make_fragment_C(shape)
    with fl.loop(0, steps) as step:
        mma.gemm(total, *pipeline.wait(step))
        mma.wait()
    return mma, total, pipeline


def tile_of(x, rows, step, depth=DEPTH):
    return fl.local_tile(x, (rows, depth), (0, step))


def on(chip, body, **arrays):
    return run(body, chip, 4 * named_chip(chip).lanes, **arrays)


@pytest.mark.parametrize(
    ("chip", "atom"),
    [("sm_90", CopyAtom.ASYNC), ("sm_80", CopyAtom.ASYNC), ("gfx942", CopyAtom.VECTOR)],
)
def test_int4_stays_packed_until_it_is_widened(chip, atom):
    x, codes = small_integers(50, 160), abs(small_integers(30, 160, dtype=np.int8)).view(np.uint8)
    scales, out = small_integers(30, 5), np.zeros((50, 30), np.float32)

    def widened(row, columns, byte, scale):
        nibble = byte >> (columns % 2 * 4).to(fl.uint8) & 15
        return (nibble.to(fl.float16) - 8) * scale

    def body(x, packed, scales, out):
        twice = fl.composition(packed, (None, fl.Layout((2, 96), (0, 1))))
        by_group = fl.composition(scales, (None, fl.Layout((32, 6), (0, 1))))

        def tiles(step):
            parts = (tile_of(each, COLUMNS, step) for each in (twice, by_group))
            return tile_of(x, ROWS, step), fl.Computed(fl.float16, widened, *parts)

        mma, total, pipeline = product(tiles, 3, fl.float16)
        assert pipeline.atoms[1] is atom
        mma.store(total, tile_of(out, ROWS, 0, COLUMNS))

    packed = codes[:, ::2] | codes[:, 1::2] << 4
    outcome = on(chip, body, x=x, packed=packed, scales=scales, out=out)
    assert_array_equal(out, x @ ((codes - 8.0) * scales.repeat(32, 1)).T)
    as_bytes = [each.size for each in outcome.kernel.shared if each.dtype is fl.uint8]
    assert as_bytes == [2 * COLUMNS * DEPTH // 2] * (atom is CopyAtom.ASYNC)


@pytest.mark.parametrize("chip", ["sm_90", "sm_75", "gfx1201"])
def test_a_computed_tile_is_zero_outside_though_its_function_is_not(chip):
    a, b = small_integers(72, 64).T, small_integers(32, 72)
    out = np.zeros((ROWS, COLUMNS), np.float32)

    def body(a, b, out):
        def tiles(step):
            pairs = (a, ROWS), (b, COLUMNS)
            return [
                fl.Computed(x.dtype, lambda row, _, v: v + (row % 2).to(v.dtype) + 1, tile)
                for x, rows in pairs
                for tile in [tile_of(x, rows, step)]
            ]

        mma, total, pipeline = product(tiles, 2, fl.float16)
        assert set(pipeline.atoms) == {CopyAtom.TILE if chip == "sm_90" else CopyAtom.VECTOR}
        mma.store(total, out)

    on(chip, body, a=a, b=b, out=out)
    left, right = (x + np.arange(len(x))[:, None] % 2 + 1.0 for x in (a, b))
    assert_array_equal(out, left @ right.T)


@pytest.mark.parametrize("chip", ["sm_90", "gfx942", "gfx1100"])
def test_an_epilogue_gets_several_results_and_stores_what_it_likes(chip):
    a, b = small_integers(50, 64), small_integers(28, 64)
    out, doubled = np.zeros((50, 28), np.float32), np.zeros((28, 50), np.float32)

    def body(a, b, out, doubled):
        def epilogue(row, column, dots, twice, row_max):
            out[row, column : column + dots.width].store(dots - row_max)
            with fl.when(row % 2 == 0):
                doubled[column : column + dots.width, row].store(twice)

        mma, total, _ = product(lambda n: (tile_of(a, ROWS, n), tile_of(b, COLUMNS, n)), 1, a.dtype)
        other = mma.make_fragment_C((ROWS, COLUMNS))
        other.store(total.load() * 2)
        mma.store([total, other], epilogue, rows=[mma.reduce_rows(fl.Op.MAX, total)])

    outcome = on(chip, body, a=a, b=b, out=out, doubled=doubled)
    want = a.astype(np.float32) @ b.T
    assert_array_equal(out, want - want.max(1, keepdims=True).clip(0))
    assert_array_equal(doubled, 2 * want.T * (np.arange(50) % 2 == 0))
    assert set(outcome.widths(ir.Store, "out")) == {4}


@pytest.mark.parametrize(
    ("chip", "dtype"),
    [
        ("sm_90", np.float32),
        ("sm_80", np.float64),
        ("sm_75", ml_dtypes.bfloat16),
        ("sm_75", np.int16),
        ("gfx1201", np.float32),
    ],
)
def test_multiply_adds_stand_in_for_a_matrix_instruction(chip, dtype):
    a, b = small_integers(50, 70, dtype=dtype), small_integers(70, 30, dtype=dtype).T
    a += 4096 if a.itemsize >= 4 else 0  # which TF32 would not hold
    wide = {np.float64: np.float64, np.int16: np.int32}.get(dtype, np.float32)
    out, again = np.zeros((50, 30), wide), np.zeros((50, 30), wide)

    def body(a, b, out, again):
        def tiles(step):
            return tile_of(a, ROWS, step, 32), tile_of(b, COLUMNS, step, 32)

        mma, total, _ = product(tiles, 3, a.dtype)
        mma.store(total, tile_of(out, ROWS, 0, COLUMNS))
        mma.gemm(total, *tiles(0), accumulate=False)  # straight from global memory
        mma.partition_C(tile_of(again, ROWS, 0, COLUMNS)).store(total.load())

    assert not on(chip, body, a=a, b=b, out=out, again=again).all(ir.Mma)
    assert_array_equal(out, a.astype(wide) @ b.T)
    assert_array_equal(again, a[:, :32].astype(wide) @ b[:, :32].T)


@pytest.mark.each_once
@pytest.mark.parametrize("orders", ["CCC", "FFF"])
@pytest.mark.parametrize(
    ("dtype", "depth"), [(np.float16, 32), (np.float16, 64), (np.int8, 128), (np.float32, 16)]
)
@pytest.mark.parametrize("chip", ["gfx942", "gfx950", "gfx1201"])
def test_no_bank_conflict_on_amd_whichever_way_an_operand_lies(chip, dtype, depth, orders):
    a, b = (
        small_integers(n, depth, dtype=dtype).copy(o)
        for n, o in zip((128, 64), orders, strict=False)
    )
    c = np.zeros((128, 64), np.int32 if dtype is np.int8 else dtype, orders[2])

    def body(a, b, c):
        mma, total, _ = product(lambda _: (a, b), 1, a.dtype, (128, 64))
        mma.store(total.load().to(c.dtype), c)

    assert on(chip, body, a=a, b=b, c=c).report.bank_conflicts == {}
    assert_array_equal(c, a.astype(np.float32) @ b.T)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "where", [("sm_90", True), pytest.param(("cuda", False), marks=pytest.mark.gpu)], ids=str
)
def test_tma_brings_a_dynamic_tensor_with_zeros_past_its_rows(where, order):
    @fl.kernel
    def first_rows(x: fl.DynamicTensor, out: fl.Tensor):
        pipeline = fl.Pipeline(lambda n: [fl.local_tile(x, (32, 32), (n, 0))], 3, stages=2)
        for step in range(3):
            (tile,) = pipeline.wait(step)
            fl.TiledCopy.along(tile).copy(tile, fl.local_tile(out, (32, 32), (step, 0)))

    whole, out = small_integers(96, 32, dtype=np.float32).copy(order), np.ones((96, 32), np.float32)
    for rows in (40, 96, 1, 0, 41):
        first_rows.on(where[0], simulate=where[1])[1, 64](whole[:rows], out)
        assert_array_equal(out, np.pad(whole[:rows], ((0, 96 - rows), (0, 0))))
    code = first_rows.on("sm_90")[1, 64].compile(whole, out).assembly
    assert "cp.async.bulk.tensor" in code and ptxas.assemble(code, "sm_90").spills == 0


def test_gfx1250_s_tensor_copies_are_taken_on_request():
    a, b, out = small_integers(50, 104), small_integers(30, 104), np.zeros((50, 30), "f4")

    def body(a, b, out):
        def tiles(step):
            return tile_of(a, ROWS, step), tile_of(b, COLUMNS, step)

        mma, total, _ = product(tiles, 2, a.dtype, atom=CopyAtom.TILE)
        mma.store(total, tile_of(out, ROWS, 0, COLUMNS))

    assert on("gfx1250", body, a=a, b=b, out=out).all(ir.TensorCopy)
    assert_array_equal(out, a.astype(np.float32) @ b.T)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: fl.Computed(x.dtype, abs, x, x[:8, :]), "tiles of one shape"),
        (lambda x: fl.Computed(x.dtype, abs, x[0, :]), "tiles of two modes"),
        (
            lambda x: fl.Pipeline(
                lambda _: [fl.Computed(fl.float32, lambda r, c, v: v, x)], 1, stages=1
            ).wait(0),
            "expected f32",
        ),
        (lambda x: fl.TiledMma(x.dtype).store(x[0, :8].load(), print), "not a fragment of C"),
        (lambda x: fl.Pipeline(lambda _: [x], 1, stages=1, per_warp=True), "TMA brings"),
    ],
)
def test_mistakes_name_their_line(mistake, message):
    with pytest.raises(KernelError, match=rf"test_fused_tiles.py:\d+: .*{message}"):
        run(mistake, "sm_80", x=small_integers(64, 64))
