"""Each schedule that a chip can be given, in its main forms and on each kind of operand."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.schedule.cpu.attention import CpuAttention
from fusewright.schedule.cpu.decoding import CpuAttentionStep
from fusewright.schedule.cpu.matmul import CpuMatmul
from fusewright.schedule.cpu.matvec import CpuMatvec
from fusewright.schedule.cpu.pixels import Pixels
from fusewright.schedule.cpu.sliding import Sliding
from fusewright.schedule.cpu.transposing import Transposing
from fusewright.schedule.generic.pointwise import Pointwise
from fusewright.schedule.generic.reduction import Reduction
from fusewright.schedule.generic.selection import Selection
from fusewright.schedule.generic.transpose import TiledTranspose
from fusewright.schedule.gpu.attention import TiledAttention
from fusewright.schedule.gpu.deferred_steps import DeferredSteps
from fusewright.schedule.gpu.matmul import TiledMatmul
from fusewright.schedule.gpu.matvec.kernel import Matvec
from fusewright.schedule.gpu.promoted_steps import PromotedSteps
from fusewright.schedule.gpu.quantized.steps import BlockScaledSteps, GroupScaledSteps
from fusewright.schedule.gpu.sliding.kernel import TiledSliding
from fusewright.schedule.gpu.steps import PlainSteps
from fusewright.schedule.gpu.widened_steps import WidenedSteps
from fusewright.target.chip import Chip, Family
from fusewright.target.chips import with_tf32
from fusewright.tools.check import workloads as w
from fusewright.tools.check.case import Case
from fusewright.tools.check.graphs import Takes, Workload, graph_case, products_of

F16, BF16, F32 = DType.F16, DType.BF16, DType.F32

_Row = tuple[str, Callable[[], Workload], Takes]

_ELEMENTARY = """
    a = Erf(x)  b = Tanh(x)  c = Sin(x)  power = Exp(x)  d = Log(power)  e = Sqrt(power)
    y = Sum(a, b, c, d, e)
"""
_SOFTMAX, _TRANSPOSE = "y = Softmax(x)", "y = Transpose(x)"
_QDQ = partial(w.quantized_convolutions, 64, 9)


def schedule_cases(chip: Chip) -> Iterator[Case]:
    rows = [*_generic(), *(_on_cpu() if chip.lanes == 1 else _on_gpu(chip))]
    for name, make, takes in rows:
        yield graph_case(f"schedule/{name}", chip, make, takes)
    if (rounding := with_tf32(chip)) != chip:
        takes = Takes(TiledMatmul, lambda c: c.product.atom.warp.is_tf32, has=products_of)
        yield graph_case("schedule/matmul-tf32", rounding, partial(_matmul, F32), takes)


def _matmul(a: DType, b: DType | None = None) -> Workload:
    return w.linear(a, 200, 136, 320, b)


def _generic() -> Iterator[_Row]:
    for dtype in (F32, F16, BF16):
        yield f"pointwise-{dtype}", partial(w.layer, _ELEMENTARY, dtype, 37, 99), Takes(Pointwise)
    yield "softmax", partial(w.layer, _SOFTMAX, F32, 37, 300), Takes(Reduction)
    yield "layer-norm", partial(w.layer_norm, F16, 24, 768), Takes(Reduction)
    yield "top-k", partial(w.top_k, 40, 6, 1000), Takes(Selection)
    columns = partial(w.layer, "y = Softmax<axis = 0>(x)", F32, 300, 40)
    yield "reduction-across", columns, Takes(Reduction, lambda c: c.interleaved)
    total = partial(w.layer, "y = ReduceL2(x)", F32, 1 << 17)
    yield "reduction-split", total, Takes(Reduction, lambda c: c.splits > 1)


def _on_cpu() -> Iterator[_Row]:
    yield "transpose", partial(w.layer, _TRANSPOSE, F32, 70, 100), Takes(Transposing)
    for dtype in (F32, F16, BF16, DType.I8):
        yield f"matmul-{dtype}", partial(_matmul, dtype), Takes(CpuMatmul)
    yield "matmul-u8-i8", partial(_matmul, DType.U8, DType.I8), Takes(CpuMatmul)
    yield "matmul-int4", partial(w.int4_linear, F32, 48, 256, 256), Takes(CpuMatmul)
    yield "matvec-int4", partial(w.int4_linear, F32, 1, 256, 512), Takes(CpuMatvec)
    yield "experts-one-token", partial(w.experts, F32, 1), Takes(CpuMatvec)
    yield "convolution", partial(w.convolutions, F32, 32, 12), Takes(CpuMatmul)
    yield "convolution-qdq", _QDQ, Takes(CpuMatmul)
    yield "depthwise", partial(w.depthwise, F32, 4, 40), Takes(Sliding)
    yield "depthwise-channels-last", partial(w.convolutions, F32, 32, 12, 32), Takes(Pixels)
    causal = partial(w.attention, F32, 2, 100, 100, is_causal=True)
    yield "attention", causal, Takes(CpuAttention)
    yield "attention-decode", partial(w.attention, F32, 8, 1, 320), Takes(CpuAttentionStep)


def _on_gpu(chip: Chip) -> Iterator[_Row]:
    yield "transpose", partial(w.layer, _TRANSPOSE, F16, 200, 136), Takes(TiledTranspose)
    long_rows = partial(w.layer, _SOFTMAX, F32, 16, 40_000)
    yield "softmax-online", long_rows, Takes(Reduction, lambda c: c.online)
    for dtype in (F16, BF16):
        yield f"matvec-{dtype}", partial(w.linear, dtype, 1, 256, 1024), Takes(Matvec)
    yield "matvec-int4", partial(w.int4_linear, F16, 2, 256, 1024), Takes(Matvec)
    yield "experts-one-token", partial(w.experts, F16, 1), Takes(Matvec)
    yield from _matmuls(chip)
    yield from _scaled_matmuls(chip)
    yield "depthwise", partial(w.depthwise, F16, 8, 40), Takes(TiledSliding)
    yield "depthwise-channels-last", partial(w.convolutions, F16, 32, 12, 32), Takes(TiledSliding)
    yield from _attentions(chip)


def _multiplies(chip: Chip, *operands: DType) -> Callable[[ir.Kernel], bool]:
    """With the chip's instruction for these types, if it has one."""
    is_known = any(atom.operands == operands for atom in chip.atoms)
    return lambda kernel: not is_known or bool({operands, operands[::-1]} & products_of(kernel))


def _multiplies_bytes(kernel: ir.Kernel) -> bool:
    return any(a.bits == 8 for a, _ in products_of(kernel))


def _steps(chip: Chip, a: DType, b: DType) -> type[PlainSteps] | None:
    """Those of a product that the chip has a matrix instruction for."""
    if not any(atom.operands == (a, b) and not atom.is_fma for atom in chip.atoms):
        return None
    if chip.family is Family.AMD:
        return DeferredSteps
    return PromotedSteps if chip.group_atoms and a.is_float and a.bits == 8 else PlainSteps


def _matmuls(chip: Chip) -> Iterator[_Row]:
    pairs = [(each, each) for each in (F32, F16, BF16, DType.I8)]
    pairs += (atom.operands for atom in chip.atoms)
    for a, b in dict.fromkeys(pairs):
        takes = Takes(TiledMatmul, steps=_steps(chip, a, b), has=_multiplies(chip, a, b))
        yield f"matmul-{a}-{b}", partial(_matmul, a, b), takes
    halves = partial(Takes, TiledMatmul, has=_multiplies(chip, F16, F16))
    yield "matmul-ragged", partial(w.linear, F16, 131, 77, 203), halves()
    yield "matmul-transposed", partial(w.transposed_product, F16, 136, 200, 192), halves()
    yield "matmul-split-k", partial(w.linear, F16, 128, 64, 2048), halves(lambda c: c.splits > 1)
    yield "convolution", partial(w.convolutions, F16, 64, 12), halves(_is_window)
    yield "convolution-qdq", _QDQ, Takes(TiledMatmul, _is_window, has=_multiplies_bytes)
    yield "matmul-int4", partial(w.int4_linear, F16, 48, 256, 512), halves()
    if any(atom.operand is F16 and not atom.is_fma for atom in chip.atoms):
        yield "experts-grouped", partial(w.experts, F16, 80, 384), halves(_is_grouped)
        few = partial(w.linear, F16, 24, 1024, 1024)
        yield "matmul-streamed", few, halves(lambda c: c.product.is_streamed)
    if chip.group_atoms:
        windows = Takes(TiledMatmul, _is_window, has=_has_im2col)
        yield "convolution-im2col", partial(w.convolutions, F16, 128, 8), windows
        wide = partial(w.linear, F16, 640, 512, 256)
        yield "matmul-producers", wide, halves(lambda c: c.producers and not c.overlaps)
        yield "matmul-overlapped", wide, halves(lambda c: c.overlaps)
        narrow = partial(w.int4_linear, BF16, 16, 1024, 1024)
        yield "matmul-widened", narrow, Takes(TiledMatmul, steps=WidenedSteps)


def _scaled_matmuls(chip: Chip) -> Iterator[_Row]:
    fp4, fp8, powers = DType.F4E2M1, DType.F8E4M3, DType.F8E8M0
    known = {atom.operand for atom in chip.atoms if not atom.is_fma}
    by_groups = Takes(TiledMatmul, steps=GroupScaledSteps, has=_multiplies_bytes)
    if DType.I8 in known:
        yield "matmul-w4a8-i8", partial(w.scaled_linear, DType.I4, DType.I8, 128, F16), by_groups
        yield "matmul-mxfp4-i8", partial(w.scaled_linear, fp4, DType.I8, 32, powers), by_groups
    if fp8 in known:
        yield "matmul-w4a8-fp8", partial(w.scaled_linear, DType.I4, fp8, 128, F16), by_groups
        yield "matmul-fp8-blocks", partial(w.scaled_linear, fp8, fp8, 128, F16), by_groups
    if {fp8, DType.F8E4M3FNUZ} & known:
        yield "matmul-qdq-fp8", w.fp8_linear, Takes(TiledMatmul, has=_multiplies_bytes)
    if chip.scaled_atoms:
        by_blocks = Takes(TiledMatmul, steps=BlockScaledSteps, has=products_of)
        for name, a, b in (("mxfp4", fp4, fp4), ("mxfp4-mxfp8", fp4, fp8), ("mxfp8", fp8, fp8)):
            yield f"matmul-{name}", partial(w.scaled_linear, a, b, 32, powers), by_blocks


def _is_window(config: TiledMatmul) -> bool:
    return config.product.matmul.depth.size % 9 == 0


def _has_im2col(kernel: ir.Kernel) -> bool:
    return any(isinstance(each, ir.TensorMapped) and each.windows for each in kernel.parameters)


def _is_grouped(config: TiledMatmul) -> bool:
    return config.product.matmul.is_needed is not None


def _attentions(chip: Chip) -> Iterator[_Row]:
    for dtype in (F16, BF16):
        takes = Takes(TiledAttention, has=_multiplies(chip, dtype, dtype))
        yield f"attention-{dtype}", partial(w.attention, dtype, 2, 200, 200, is_causal=True), takes
    yield "attention-wide", partial(w.attention, F16, 2, 100, 150, 128), Takes(TiledAttention)
    yield "attention-masked", partial(w.masked_attention, F16), Takes(TiledAttention)
    step = partial(w.attention, F16, 1, 4, 2048)
    yield "attention-split", step, Takes(TiledAttention, lambda c: c.splits > 1)
    if chip.group_atoms:
        long = partial(w.attention, F16, 3, 384, 384, is_causal=True)
        yield "attention-producers", long, Takes(TiledAttention, lambda c: c.is_persistent)
