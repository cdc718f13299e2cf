import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fusewright import lang as fl
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.lang import CopyAtom
from tests.language.tile.harness import CHIPS, counting, run


def test_each_thread_has_the_patch_that_the_layouts_give_it():
    owners = np.full((12, 30), -1, np.int32)
    threads, values = fl.row_major(3, 5), fl.Layout((2, 3))

    def body(owners):
        share = fl.TiledCopy(threads, values)
        part = share.partition(owners)
        assert (share.tile, [mode.size for mode in part.layout.modes]) == ((6, 15), [6, 2, 2])
        part.store(fl.thread() * 6 + fl.literal(list(range(6)) * 4, owners.dtype))

    run(body, owners=owners)
    rows, columns = np.indices(owners.shape)
    patch = threads(rows // 2 % 3, columns // 3 % 5)
    assert_array_equal(owners, patch * 6 + values(rows % 2, columns % 3))


@pytest.mark.parametrize("shape", [(24, 40), (7, 8), (100,), (3, 5, 16)])
@pytest.mark.parametrize("order", "CF")
def test_the_suitable_copy_moves_every_element(shape, order):
    x = counting(*shape).copy(order)
    out = np.zeros_like(x)
    outcome = run(lambda x, out: fl.TiledCopy.along(x).copy(x, out), threads=96, x=x, out=out)
    assert_array_equal(out, x)
    length = shape[-1 if order == "C" else 0]
    assert set(outcome.widths(ir.Store, "out")) == {np.gcd(length, 4)}


def test_an_asynchronous_copy_fills_what_is_outside_with_zeros():
    x, out = counting(10, 24), np.ones((16, 32), np.float32)

    def body(x, out):
        tile = fl.shared_tensor(x.dtype, fl.row_major(16, 32), disjoint=True)
        fl.TiledCopy.along(tile, CopyAtom.ASYNC).copy(fl.local_tile(x, (16, 32), (0, 0)), tile)
        fl.commit_copies()
        fl.await_copies()
        fl.TiledCopy.along(out).copy(tile, out)

    assert len(run(body, "sm_80", x=x, out=out).all(ir.AsyncCopy)) == 2
    assert_array_equal(out, np.pad(x, ((0, 6), (0, 8))))


def stream(chip, x, tile, steps, *, counted=False, **options):
    """Copies a row of tiles through a pipeline, and gives the means that it chose."""
    out, atoms = np.ones((tile[0], tile[1] * steps), x.dtype), []

    def body(x, out, count):
        end = count[0] if counted else steps
        pipeline = fl.Pipeline(lambda n: [fl.local_tile(x, tile, (0, n))], end, **options)
        atoms.extend(pipeline.atoms)
        with fl.loop(0, end) as step:
            (staged,) = pipeline.wait(step)
            fl.TiledCopy.along(staged).copy(staged, fl.local_tile(out, tile, (0, step)))

    outcome = run(body, chip, x=x, out=out, count=np.array([steps], np.int32))
    assert_array_equal(
        out, np.pad(x, [(0, a - b) for a, b in zip(out.shape, x.shape, strict=True)])
    )
    return atoms[0], outcome


@pytest.mark.parametrize("chip", CHIPS)
def test_a_pipeline_takes_the_best_means_of_the_chip(chip):
    best = {"sm_90": CopyAtom.TILE, "sm_80": CopyAtom.ASYNC, "gfx1250": CopyAtom.ASYNC}
    atom, outcome = stream(chip, counting(13, 300), (16, 64), 5, stages=3)
    assert atom is best.get(chip, CopyAtom.VECTOR)
    (loop,) = outcome.all(ir.For)
    barriers = [each for each in ir.walk(loop.body) if isinstance(each, ir.Barrier)]
    assert len(barriers) == (2 if atom is CopyAtom.VECTOR else 1)


@pytest.mark.parametrize(
    ("x", "tile", "best"),
    [
        (counting(60, 32).T, (32, 12), CopyAtom.TILE),
        (counting(500, 64), (512, 32), CopyAtom.TILE),
        (counting(16, 40), (16, 8), CopyAtom.ASYNC),
        (counting(16, 150), (16, 32), CopyAtom.ASYNC),
        (counting(16, 149, dtype=np.float16), (16, 64), CopyAtom.VECTOR),
    ],
    ids=["transposed", "two boxes", "short lines", "rows of 8 bytes", "odd rows"],
)
def test_a_pipeline_takes_the_best_means_for_the_strides(x, tile, best):
    assert stream("sm_90", x, tile, -(-x.shape[1] // tile[1]), stages=2)[0] is best


@pytest.mark.parametrize("atom", CopyAtom)
@pytest.mark.parametrize(("steps", "stages", "keep"), [(1, 4, 0), (3, 3, 1), (4, 1, 0), (5, 2, 1)])
@pytest.mark.parametrize("counted", [False, True])
def test_any_number_of_steps_and_stages(atom, steps, stages, keep, counted):
    options = {"stages": stages, "keep": keep, "atom": atom, "counted": counted}
    assert stream("sm_90", counting(8, 32 * steps), (8, 32), steps, **options)[0] is atom


@pytest.mark.parametrize("atom", CopyAtom)
def test_a_kept_step_is_still_there(atom):
    x, out = counting(8, 192), np.zeros((8, 160), np.float32)

    def body(x, out):
        pipeline = fl.Pipeline(
            lambda n: [fl.local_tile(x, (8, 32), (0, n))], 6, stages=3, keep=1, atom=atom
        )
        (before,), share = pipeline.wait(0), fl.TiledCopy(fl.Layout((8, 8)), fl.Layout((1, 4)))
        for step in range(1, 6):
            (now,) = pipeline.wait(step)
            total = share.partition(before).load() + share.partition(now).load()
            share.partition(fl.local_tile(out, (8, 32), (0, step - 1))).store(total)
            before = now

    run(body, x=x, out=out)
    assert_array_equal(out, x[:, :160] + x[:, 32:])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: fl.TiledCopy(fl.Layout(8, 2), fl.Layout(4)), "numbers its coordinates"),
        (lambda x: fl.TiledCopy(fl.Layout(128), fl.Layout(1)).partition(x), "needs 128 threads"),
        (lambda x: fl.TiledCopy.along(x).copy(x, x.T), "shapes differ"),
        (lambda x: fl.copy(x[0, :], x[:, 0]), "sizes or types differ"),
        (lambda x: fl.copy(x[0, :], x[1, :], atom=CopyAtom.TILE), "a thread copies by"),
        (lambda x: fl.copy(x[0, :], x[1, :], atom=CopyAtom.ASYNC), "from global to shared"),
        (lambda x: fl.Pipeline(lambda n: [x], 9, stages=1, keep=1), "cannot have 1 stages"),
        (lambda x: fl.Pipeline(lambda n: [x[n, :]], 9, stages=2), "tiles of two modes"),
        (lambda x: fl.Pipeline(lambda n: [x], 2, stages=2).wait(2), "no step 2"),
        (lambda x: fl.Pipeline(lambda n: [x], 2, stages=2, atom=CopyAtom.TILE), "no TMA"),
    ],
)
def test_mistakes_name_their_line(mistake, message):
    with pytest.raises(KernelError, match=rf"test_tiled_copies.py:\d+: .*{message}"):
        run(mistake, "sm_80", x=counting(16, 32))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("dtype", "lines", "length", "boxes"),
    [
        (np.uint32, 32, 128, 1),
        (np.uint32, 8, 32, 1),
        (np.uint8, 32, 32, 1),
        (np.float16, 6, 24, 1),
        (np.uint8, 4, 512, 2),
    ],
)
def test_an_unswizzled_tile_is_row_major(chip, dtype, lines, length, boxes):
    x = counting(lines, 3 * length, dtype=dtype)
    out = np.zeros_like(x)

    def body(x, out):
        indices = fl.IndexEmitter.current()

        def tiles(step):
            source = fl.Computed(x.dtype, None, fl.local_tile(x, (lines, length), (0, step)))
            atom = CopyAtom.TILE if chip == "gfx1250" else None
            plain = {"transposes": False, "swizzled": False}
            return [fl.Staging(source, (lines, length), fl.chip(), atom, **plain).at({}, 0, 0)]

        pipeline = fl.Pipeline(tiles, 3, stages=2)
        with fl.loop(0, 3) as step:
            (tile,) = pipeline.wait(step)
            assert not tile.swizzles
            with fl.loop(fl.thread(), lines * length, 64) as n:
                place = map(indices.index_of, divmod(n, length))
                out[n // length, step * length + n % length] = tile.read(*place)

    copies = run(body, chip, x=x, out=out).all(ir.BulkCopy)
    assert_array_equal(out, x)
    if chip == "sm_90":
        assert {len(each.transfers) for each in copies} == {boxes}
        assert not copies[0].transfers[0].source.swizzled
