"""Times the host's part of launching a compiled kernel, beside PyTorch's own `add`. Needs a GPU.

Each figure is the median of short bursts, so that the driver's queue never fills.
"""

import statistics
import time

import checkout  # noqa: F401
import torch

from fusewright import lang as fl

SIZE, BURST, BURSTS = 1024, 200, 100


@fl.kernel
def add(x: fl.Tensor, y: fl.Tensor, out: fl.Tensor, n: fl.Int32, BLOCK: fl.Const[int] = 256):
    i = fl.block() * BLOCK + fl.thread()
    if i < n:
        out[i] = x[i] + y[i]


tuned = fl.autotune([{"BLOCK": 128}, {"BLOCK": 256}])(add)


def blocks(config):
    return SIZE // config["BLOCK"]


def threads(config):
    return config["BLOCK"]


def microseconds(launch):
    launch()
    samples = []
    for _ in range(BURSTS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(BURST):
            launch()
        samples.append((time.perf_counter() - start) / BURST * 1e6)
    return statistics.median(samples)


def cases(x, y, out):
    kept = add[SIZE // 256, 256]
    return {
        "add[blocks, threads](...)": lambda: add[SIZE // 256, 256](x, y, out, SIZE),
        "with the launch kept": lambda: kept(x, y, out, SIZE),
        "autotuned": lambda: tuned[blocks, threads](x, y, out, SIZE),
    }


def main():
    x, y, out = torch.randn(3, SIZE, device="cuda")
    libraries = {"torch": (x, y, out)}
    try:
        import cupy

        libraries["cupy"] = tuple(map(cupy.from_dlpack, (x, y, out)))
    except ImportError:
        print("CuPy is not installed")
    print(torch.cuda.get_device_name())
    for library, arrays in libraries.items():
        for name, launch in cases(*arrays).items():
            out.zero_()
            print(f"{library:6}{name:28}{microseconds(launch):6.1f} µs")
            assert torch.equal(out, x + y)
    print(f"{'torch.add':34}{microseconds(lambda: torch.add(x, y, out=out)):6.1f} µs")


if __name__ == "__main__":
    main()
