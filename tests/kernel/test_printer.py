from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.kernel import ir
from fusewright.kernel.ir import Access
from fusewright.kernel.printer import show
from fusewright.language.copies import tensor_map
from fusewright.language.matrices import (
    await_wgmma,
    descriptor,
    load_matrices,
    wgmma,
)
from fusewright.language.memory import parameter
from fusewright.target.chips import named_chip
from tests.kernel.support import ints, shared_ints, tracing

EXPECTED = """\
kernel probe(blocks=3, threads=128, lanes=32, resident_blocks=1, most_registers=64):
  x: i32[64] = Parameter(access=constant)
  y: f32[8] = Parameter(access=write)
  count: u32[1] = Parameter(access=write)
  z: f16[4096] = TensorMapped(access=read, extents=[64, 64], strides=[1, 64], box=[64, 8])
  tile: i32[64] = Shared(per_warp=False)
  full: u64[1] = Mbarriers(per_warp=False)
  own: i32[2] = Shared(per_warp=True)
  panel: f16[4096] = Shared(per_warp=False, disjoint=True, swizzled=True)
  n: i32 = Scalar()
  %0: i32 = thread
  %1: bool = eq(%0, 0)
  if %1:
    InitMbarrier(mbarriers=full, slot=0)
    BulkCopy(mbarriers=full, slot=0, cache=stream):
      RangeTransfer(destination=tile, to=0, source=x, start=0, count=64)
      TmaTransfer(destination=panel, to=0, source=z, corner=[0, -8])
  else:
    %2: i32 = block
    Prefetch(memory=x, offset=%2)
  GridDependencyWait()
  LaunchDependents()
  Barrier(warp_only=False)
  AwaitMbarrier(mbarriers=full, slot=0, phase=0)
  %3: f32x4 = [0.0, 0.1, -1.0, inf]
  $0 = %3
  for %4: i32 in range(0, 64, 4) unroll 2:
    %5: i32x4 = tile[%4 +: 4] align 4
    %6: f16x8 = bitcast(%5: i32x4)
    %7: f16x4 = Permute(sources=[%6], picks=[4, 5, 6, 7])
    %8: f32x4 = $0
    %9: f32x4 = Mma(atom=mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32, a=%6, b=%7, c=%8)
    $0 = %9
  %10: bool = Arrive(counters=count, offset=0, expected=3)
  if %10:
    %11: u32 = count[0] coherent
    %12: u32 = MergeBits(word=%11, mask=983055, fill=1677747200)
  if false:
    pass
  %13: f32 = y[0]
  %14: f32 = mul(%13, 0.5)
  %15: f32 = LaneReduce(op=max, value=%14, lanes=8)
  %16: f32 = LaneRead(value=%15, lane=3)
  y[4] = %16 align 4
  Barrier(warp_only=True)
  Barrier(warp_only=False)
  AsyncCopy(transfer=RangeTransfer(destination=tile, to=0, source=x, start=8, count=4), valid=%1)
  CommitCopies()
  AwaitCopies(pending=1)
  %17: f16x8 = LoadMatrices(memory=panel, offset=%0, transposed=True)
  WgmmaBatch(atom=wgmma.mma_async.sync.aligned.m64nNk16.f32.f16.f16):
    Wgmma(accumulator=$0, a=MatrixDescriptor(memory=panel, offset=0), b=MatrixDescriptor(memory=panel, offset=16), overwrites=True)
    Wgmma(accumulator=$0, a=%17, b=MatrixDescriptor(memory=panel, offset=0, transposed=True, panel=512))
  AwaitWgmma(pending=0)
  $1 = true
  while $1:
    %18: i32 = Argument(scalar=n)
    %19: i32 = Atomic(op=compare_exchange, memory=own, offset=0, value=%18, expected=0)
    %20: f32 = exp(%13) fast
    y[0] = %20 stream
    %21: i64 = cast(%19: i32)
    Print(format='got %lld\\n', values=[%21])
    SchedulingBarrier(crossing=memory)
    $1 = false"""  # noqa: E501

ROLES = """\
kernel probe(blocks=3, threads=384, lanes=32, resident_blocks=1, most_registers=168):
  full: u64[1] = Mbarriers(per_warp=False, arrivals=4)
  %0: i32 = thread
  role of warps 0:8 with 232 registers:
    NamedBarrier(number=0, warps=8, waits=True)
  role of warps 8:12 with 40 registers:
    %1: i32 = thread
    ArriveMbarrier(mbarriers=full, slot=0, by=warp)"""

# No one chip has these as well as Hopper's statements.
ONLY_ON_AMD = {ir.ScaledMma, ir.Dot2, ir.IntegerDot, ir.TensorCopy, ir.AwaitTensorCopies}
ONLY_ON_AMD |= {ir.LoadTransposed}


def _kinds(base):
    return {kind for sub in base.__subclasses__() for kind in _kinds(sub)} or {base}


def test_every_statement_prints():
    chip = named_chip("sm_90")
    with tracing(chip, warps=4) as trace:
        x, y = (
            ints("x", 64, Access.CONSTANT),
            parameter("y", DType.F32, 8, ir.Access.WRITE),
        )
        count = parameter("count", DType.U32, 1, ir.Access.WRITE)
        tile, full = shared_ints(64), lang.Signals("full", 1)
        own = shared_ints(2, "own", per_warp=True)
        panel = lang.shared("panel", DType.F16, 4096, disjoint=True, swizzled=True)
        shape = {"extents": (64, 64), "strides": (1, 64), "box": (64, 8)}
        z = tensor_map(ir.Parameter("z", DType.F16, 4096, ir.Access.READ), **shape)
        box = lang.TileTransfer(panel, 0, z, (0, -8))
        with lang.when(lang.thread().eq(0)):
            full.init(0)
            full.copy(0, [lang.Transfer(tile, 0, x, 0, 64), box], lang.Cache.STREAM)
        with lang.otherwise():
            x.prefetch(lang.block())
        lang.grid_dependency_wait()
        lang.launch_dependents()
        full.wait(0)
        total = lang.Variable(lang.literal([0, 0.1, -1, float("inf")], DType.F32))
        with lang.loop(0, 64, 4, unroll=2) as at:
            words = tile.load(at, 4, alignment=4).view(DType.F16)
            total.set(lang.mma(chip.atoms[0], words, words[4:], total.get()))
        with lang.when(count.arrive(0, 3)):
            lang.merge_bits(count.load(0, cache=lang.Cache.COHERENT), 0xF000F, 0x64006400)
        with lang.when(False):
            pass
        loaded = y.load(0)
        y.store(4, lang.lane_read(lang.lane_reduce(Op.MAX, loaded * 0.5, 8), 3), alignment=4)
        lang.barrier(warp_only=True)
        lang.copy_async(lang.Transfer(tile, 0, x, 8, 4), lang.thread().eq(0))
        lang.commit_copies()
        lang.await_copies(1)
        a = load_matrices(panel, lang.thread(), 4, transposed=True)
        operands = (descriptor(panel, offset) for offset in (0, 16))
        first = ir.Wgmma(total.ir, *operands, overwrites=True)
        second = ir.Wgmma(total.ir, a.ir, descriptor(panel, 0, True, 512))
        wgmma(chip.group_atoms[0], [first, second])
        await_wgmma()
        lang.occupancy(lang.Occupancy.REGISTERS, 64)
        trace.scalars.append(scalar := ir.Scalar("n", DType.I32))
        with lang.repeat(going := lang.Variable(lang.literal(True, DType.BOOL))):
            n = lang.Value(trace.define(ir.Argument, ir.Type(DType.I32), scalar))
            old = lang.atomic_compare_exchange(own, 0, 0, n)
            with lang.fast_math():
                y.store(0, lang.exp(loaded), cache=lang.Cache.STREAM)
            lang.print("got", old)
            lang.scheduling_barrier(lang.Crossing.MEMORY)
            going.set(False)
    with tracing(chip, warps=8) as forked:
        full = lang.Signals("full", 1, arrivals=4)
        with lang.role(4, registers=40):
            full.arrive(0, lang.ArrivalKind.WARP)
        lang.NamedBarriers(1, 8).wait(0)
    everything = ir.walk(trace.kernel.body + forked.kernel.body)
    assert set(map(type, everything)) == _kinds(ir.Statement) - ONLY_ON_AMD
    assert show(forked.kernel) == ROLES
    assert show(trace.kernel) == EXPECTED
