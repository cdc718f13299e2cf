"""DistilGPT2 in float16 with seeded weights, beside PyTorch."""

import functools
import subprocess
import sys
import time
from importlib.metadata import version

import checkout
import torch
from gpu_bench import Load

from tests.models import real_models


def _maker(rehearsal):
    return real_models.tiny_gpt2 if rehearsal else real_models.distilgpt2_f16_random


@functools.cache
def start_exporting(rehearsal):
    """Starts the export in another process, unless it is cached. Gives what waits for its path."""
    # What a seed gives may change with either library, and the peer's weights must be the same.
    versions = f"torch-{version('torch')}-transformers-{version('transformers')}"
    folder = real_models.cache_folder() / versions
    command = [
        sys.executable,
        "-m",
        real_models.__name__,
        "--to",
        folder,
        _maker(rehearsal).__name__,
    ]
    exporter = subprocess.Popen(
        command, cwd=checkout.ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )

    def path():
        exporter.wait()
        return _maker(rehearsal)(folder)  # if that failed, this says why

    return path


def _count_kernels(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return sum(event.device_type.name == "CUDA" for event in profile.events())


def _time_module(bench, name, module, ids, want):
    with bench.attempt(name):
        start = time.perf_counter()
        module(ids)
        bench.wait()
        notes = [f"first call {time.perf_counter() - start:.1f} s"]
        if not bench.rehearsal:
            with bench.attempt("counting kernels"):
                notes.append(f"kernels {_count_kernels(lambda: module(ids))}")
        bench.time_peer(name, lambda: [module(ids)], want, Load(), notes)


def distilgpt2(bench, max_autotune):
    if bench.rehearsal:
        module, feeds = real_models.tiny_gpt2_module(), real_models.tiny_gpt2_feeds()
    else:
        module, feeds = real_models.random_gpt2().half(), real_models.token_feeds()
    bench.begin(f"DistilGPT2 f16 1x{feeds['x'].size}")
    module, ids = module.to(bench.device), bench.tensor(feeds["x"])
    want = [module(ids)]
    _time_module(bench, "PyTorch eager", module, ids, want)
    if not bench.rehearsal:
        name = "torch.compile" + " max-autotune" * max_autotune
        mode = "max-autotune-no-cudagraphs" if max_autotune else None
        _time_module(bench, name, torch.compile(module, mode=mode), ids, want)
    bench.time_ours("fusewright", start_exporting(bench.rehearsal)(), feeds, want, Load())
