"""Splits an expert layer's experts over ranks, and compares the result with one process's.

    torchrun --nproc-per-node 2 examples/distributed/expert_parallel.py

Each rank has all the tokens and a share of the experts. Its part of the sum is one compiled
region, PyTorch adds the parts up, and a second region follows. With a GPU for each rank that is
done by NCCL, and otherwise by gloo on the CPU.
"""

import os

import torch
import torch.distributed as dist
from torch import nn

EXPERTS, TOP, HIDDEN, INNER, TOKENS = 8, 2, 64, 128, 4


class ExpertLayer(nn.Module):
    """Holds share number `rank` of `ranks`. All of them draw the same whole layer first."""

    def __init__(self, rank=0, ranks=1):
        super().__init__()
        draws = torch.Generator().manual_seed(0)
        self.first, last = (EXPERTS * each // ranks for each in (rank, rank + 1))
        self.is_split = ranks > 1

        def weight(*shape):
            return torch.randn(*shape, generator=draws) * shape[-1] ** -0.5

        self.router = nn.Parameter(weight(EXPERTS, HIDDEN))
        self.gate_up = nn.Parameter(weight(EXPERTS, 2 * INNER, HIDDEN)[self.first : last].clone())
        self.down = nn.Parameter(weight(EXPERTS, HIDDEN, INNER)[self.first : last].clone())
        self.norm = nn.RMSNorm(HIDDEN)

    def forward(self, x):
        scores, chosen = (x @ self.router.T).topk(TOP)
        local = chosen - self.first
        is_here = (local >= 0) & (local < len(self.down))
        local, shares = local * is_here, scores.softmax(-1) * is_here
        # The gathers fuse into the products, so no expert is copied.
        gate, up = torch.einsum("tkih,th->tki", self.gate_up[local], x).chunk(2, -1)
        results = torch.einsum("tkhi,tki->tkh", self.down[local], nn.functional.silu(gate) * up)
        y = (shares[..., None] * results).sum(1)
        if self.is_split:
            dist.all_reduce(y)
        return self.norm(x + y)


@torch.no_grad()
def main():
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if ranks > EXPERTS:
        raise SystemExit(f"{EXPERTS} experts cannot be split over {ranks} ranks")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        x = torch.randn(TOKENS, HIDDEN, generator=torch.Generator().manual_seed(1)).to(device)
        part = ExpertLayer(rank, ranks).to(device)
        got = torch.compile(part, backend="fusewright", fullgraph=True, options={"strict": True})(x)
        want = ExpertLayer().to(device)(x)
        torch.testing.assert_close(got, want)
        print(
            f"rank {rank} of {ranks} on {device}: off by {(got - want).abs().max():.1e}\n", end=""
        )
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
