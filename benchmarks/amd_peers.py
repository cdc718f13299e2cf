"""A GEMM, attention and grouped experts in Triton, compiled for AMD with no GPU.

The configs are those in the tables of AMD's aiter, for the same chips and sizes. Sizes and strides
are constants here, as they are for Fusewright.
"""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def gemm(
    a, b, c, SIZE: tl.constexpr, TURNED: tl.constexpr, GROUP: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0)
    tl.assume(block >= 0)
    in_band = GROUP * (SIZE // N)
    rows = (block // in_band * GROUP + block % GROUP) * M + tl.arange(0, M)
    columns, k = block % in_band // GROUP * N + tl.arange(0, N), tl.arange(0, K)
    down: tl.constexpr = SIZE if TURNED else 1
    left = a + rows[:, None] * SIZE + k[None, :]
    right = b + k[:, None] * down + columns[None, :] * (SIZE // down)
    kind: tl.constexpr = tl.int32 if a.dtype.element_ty == tl.int8 else tl.float32
    total = tl.zeros((M, N), kind)
    for _ in range(SIZE // K):
        total = tl.dot(tl.load(left), tl.load(right), total, out_dtype=kind)
        left += K
        right += K * down
    tl.store(c + rows[:, None] * SIZE + columns[None, :], total.to(c.dtype.element_ty))


@triton.jit
def attention(
    q, k, v, out, LENGTH: tl.constexpr, HEAD: tl.constexpr, EARLY_VALUES: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0)
    tl.assume(block >= 0)
    channels, keys = tl.arange(0, HEAD), block * M // LENGTH * LENGTH + tl.arange(0, N)
    own = (block * M + tl.arange(0, M))[:, None] * HEAD + channels[None, :]
    queries, rate = tl.load(q + own), 1.4426950408889634 / HEAD**0.5
    k += keys[None, :] * HEAD + channels[:, None]
    v += keys[:, None] * HEAD + channels[None, :]
    top, sums = tl.full((M,), -float("inf"), tl.float32), tl.zeros((M,), tl.float32)
    total = tl.zeros((M, HEAD), tl.float32)
    for _ in range(LENGTH // N):
        tile = tl.load(k)
        if EARLY_VALUES:
            values = tl.load(v)
        scores = tl.dot(queries, tile)
        higher = tl.maximum(top, tl.max(scores, 1) * rate)
        weights, shrink = tl.exp2(scores * rate - higher[:, None]), tl.exp2(top - higher)
        top, sums = higher, sums * shrink + tl.sum(weights, 1)
        if not EARLY_VALUES:
            values = tl.load(v)
        total = tl.dot(weights.to(tl.float16), values, total * shrink[:, None])
        k += N * HEAD
        v += N * HEAD
    tl.store(out + own, (total / sums[:, None]).to(tl.float16))


@triton.jit
def experts(
    x, w, scales, out, tokens, chosen, SIZE: tl.constexpr, GROUP: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """Slots are sorted by expert. With a `GROUP`, weights are int4 with a scale for so many."""
    block = tl.program_id(0)
    tl.assume(block >= 0)
    tile, k = block // (SIZE // N), tl.arange(0, K)
    slots, columns = tile * M + tl.arange(0, M), block % (SIZE // N) * N + tl.arange(0, N)
    token, line = tl.load(tokens + slots), tl.load(chosen + tile) * SIZE + columns[None, :]
    left, is_used = x + token[:, None] * SIZE + k[None, :], token[:, None] >= 0
    if GROUP:
        right = w + line * (SIZE // 2) + k[:, None] // 2
        scales += line * (SIZE // GROUP) + k[:, None] // GROUP
    else:
        right = w + line * SIZE + k[:, None]
    total = tl.zeros((M, N), tl.float32)
    for _ in range(SIZE // K):
        weights = tl.load(right)
        if GROUP:
            codes = (weights >> (k[:, None] % 2 * 4)) & 15
            weights = ((codes.to(tl.float32) - 8) * tl.load(scales)).to(tl.float16)
            scales += K // GROUP
        total = tl.dot(tl.load(left, is_used, 0.0), weights, total)
        left += K
        right += K // 2 if GROUP else K
    tl.store(out + slots[:, None] * SIZE + columns[None, :], total.to(tl.float16), is_used)


def _compiled(kernel, chip, pointers, constants, **options):
    """The assembly, and the LDS that a launch would ask for."""
    kinds = [f"*{each}" for each in pointers] + ["constexpr"] * len(constants)
    # What Triton finds out at a launch: tensors are aligned, and small enough for buffer loads.
    known = [["tt.divisibility", 16], ["tt.pointer_range", 32]]
    source = triton.compiler.ASTSource(
        kernel,
        dict(zip(kernel.arg_names, kinds, strict=True)),
        constants,
        {(n,): known for n in range(len(pointers))},
    )
    made = triton.compile(source, GPUTarget("hip", chip, 64), options)
    return made.asm["amdgcn"], made.metadata.shared


def _options(warps, stages, waves, kpack=1):
    names = "num_warps", "num_stages", "waves_per_eu", "kpack", "matrix_instr_nonkdim"
    return dict(zip(names, (warps, stages, waves, kpack, 16), strict=True))


_GEMMS = {  # M, N, K and GROUP, and the options
    ("gfx942", "fp16"): ((256, 256, 64, 4), _options(8, 2, 2)),
    ("gfx950", "fp16"): ((256, 128, 64, 8), _options(8, 3, 2)),
    ("gfx942", "i8"): ((128, 128, 128, 4), _options(4, 2, 2, kpack=2)),
    ("gfx950", "i8"): ((128, 128, 128, 4), _options(8, 2, 4)),
}


def gemm_code(chip, size, dtype, turned):
    tile, options = _GEMMS[chip, dtype]
    constants = dict(zip(("M", "N", "K", "GROUP"), tile, strict=True), SIZE=size, TURNED=turned)
    result = "i32" if dtype == "i8" else dtype
    return _compiled(gemm, chip, (dtype, dtype, result), constants, **options)


def attention_code(chip, length, head):
    constants = {"LENGTH": length, "HEAD": head, "EARLY_VALUES": chip == "gfx950"}
    options = {"num_warps": 4, "num_stages": 1, "waves_per_eu": 2}
    return _compiled(attention, chip, ["fp16"] * 4, constants | {"M": 128, "N": 64}, **options)


def experts_code(chip, size, group):
    constants = {"SIZE": size, "GROUP": group, "M": 128 if group else 256, "N": 256, "K": 64}
    pointers = "fp16", "u8" if group else "fp16", "fp16", "fp16", "i32", "i32"
    options = _options(8, 2, 0, kpack=2 if group and chip == "gfx942" else 1)
    return _compiled(experts, chip, pointers, constants, **options)
