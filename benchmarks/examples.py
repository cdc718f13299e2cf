"""Times the GEMMs and the attention of examples/ beside the compiler's own, on an NVIDIA GPU.

Each figure is the median replay of a CUDA graph of one launch, and each result is checked against
PyTorch's. The run fails if one is wrong, or if an example has under 90% of the compiler's speed.
"""

import argparse
import sys
from functools import partial

import checkout
import torch
from gpu_bench import Bench, Load, to_numpy
from torch.nn import functional

from tests.models.building import ModelBuilder

sys.path.append(str(checkout.ROOT / "examples"))
from flash_attention import attention
from gemm import gemm
from persistent_gemm import persistent_gemm

_LEAST_SHARE = 0.9


class Comparison(Bench):
    """The compiler's kernel is the peer here. A rehearsal simulates the example."""

    def race(self, operator, inputs, example, want, load):
        b = ModelBuilder(to_numpy(want[..., :1]).dtype, seed=0)
        b.feeds.update({f"x{n}": to_numpy(each) for n, each in enumerate(inputs)})
        result = b.op(operator, *b.feeds)
        model, feeds = b.finish_several({"y": result}, tuple(want.shape), 23)
        self.time_ours("the compiler", model, feeds, [want], load)
        out = torch.full_like(want, torch.nan)
        where = {"target": "sm_90", "simulate": True} if self.rehearsal else {"target": "cuda"}

        def work():
            example(*inputs, out, **where)
            return [out]

        self.time_peer("the example", work, [want], load)
        if len(self._peers) == 2:
            share = self._peers[0].seconds / self._peers[1].seconds
            print(f"  the example has {share:.0%} of the compiler's speed", flush=True)
            if share < _LEAST_SHARE and not self.rehearsal:
                self.failures.append(f"{self._case}: too slow")

    def ours(self, figure):
        self.peer(figure)


def _gemm(bench, example=gemm):
    side = 64 if bench.rehearsal else 4096
    bench.begin(f"{example.__name__} f16 {side}x{side}x{side}")
    a, b = torch.randn(2, side, side, device=bench.device, dtype=torch.float16)
    b *= side**-0.5
    bench.race("MatMul", (a, b), example, a @ b, Load(operations=2 * side**3))


def _attention(bench):
    shape = batch, heads, length, width = (1, 1, 64, 64) if bench.rehearsal else (2, 32, 8192, 128)
    bench.begin(f"attention bf16 {'x'.join(map(str, shape))}")
    inputs = [torch.randn(shape, device=bench.device, dtype=torch.bfloat16) for _ in "qkv"]
    want = functional.scaled_dot_product_attention(*inputs).contiguous()
    load = Load(operations=4 * batch * heads * length * length * width)
    bench.race("Attention", inputs, attention, want, load)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="test this script without a GPU")
    rehearsal = parser.parse_args().rehearse
    if not (rehearsal or torch.cuda.is_available()):
        parser.error("PyTorch finds no NVIDIA GPU")
    bench = Comparison(rehearsal, tune=False)
    torch.manual_seed(0)
    for case in (_gemm, partial(_gemm, example=persistent_gemm), _attention):
        with bench.attempt("set-up"), torch.no_grad():
            case(bench)
    return bench.close()


if __name__ == "__main__":
    sys.exit(main())
