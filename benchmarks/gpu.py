"""Times Fusewright beside its peers on an NVIDIA GPU, and checks each result against them.

Every figure is the median replay of a CUDA graph, on random data. Memory-bound work walks through
distinct weights, many times the size of L2. Needs PyTorch; moe also needs nvcc and sm_90,
moe-tokens and int4-rows need humming-kernels, and the models need transformers and onnxscript.
"""

import argparse
import functools
import gc
import subprocess
import sys
from contextlib import suppress

import checkout  # noqa: F401
import gpu_expert_codes
import gpu_experts
import gpu_models
import gpu_products
import gpu_quantized
import gpu_tokens
import torch
from gpu_bench import Bench
from report import parse_suites

SUITES = {
    "moe": gpu_experts.moe,
    "moe-tokens": gpu_tokens.experts,
    "moe-codes": gpu_expert_codes.expert_codes,
    "int4-rows": gpu_tokens.dense,
    "matvec": gpu_products.matvec,
    "gemm": gpu_products.gemm,
    "rows": gpu_products.few_rows,
    "attention": gpu_products.attention,
    "distilgpt2": gpu_models.distilgpt2,
    "fp8-gemm": gpu_quantized.gemm,
    "fp8-bert": gpu_quantized.bert,
    "int8-resnet": gpu_quantized.resnet,
}


def _arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, meaning in {
        "--tune": "compile with tune=True",
        "--max-autotune": "give torch.compile its two minutes of autotuning",
        "--rehearse": "run small sizes on the CPU, to test this script",
    }.items():
        parser.add_argument(flag, action="store_true", help=meaning)
    arguments = parse_suites(parser, SUITES)
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("PyTorch finds no NVIDIA GPU")
    return arguments


def _is_usable(bench):
    """A faulting kernel spoils the CUDA context for the rest of the process."""
    try:
        bench.wait()
    except RuntimeError:
        return False
    return True


def main():
    arguments = _arguments()
    bench, waiting = Bench(arguments.rehearse, arguments.tune), list(arguments.suites)
    with suppress(OSError, ImportError):  # the suite meets the error again, and reports it
        if "distilgpt2" in waiting:
            gpu_models.start_exporting(bench.rehearsal)
        if "moe" in waiting and not bench.rehearsal:
            gpu_experts.start_building()
    place = "A rehearsal on the CPU" if bench.rehearsal else torch.cuda.get_device_name()
    print(f"{place}, PyTorch {torch.__version__}", flush=True)
    tuned = functools.partial(gpu_models.distilgpt2, max_autotune=arguments.max_autotune)
    suites = SUITES | {"distilgpt2": tuned}
    while waiting and _is_usable(bench):
        gc.collect()
        torch.cuda.empty_cache()
        with bench.attempt(name := waiting.pop(0)), torch.no_grad():
            suites[name](bench)
    if waiting:
        flags = [word for word in sys.argv[1:] if word.startswith("-")]
        subprocess.run([sys.executable, __file__, *flags, *waiting], check=False)
        bench.failures.append("the CUDA context, so later suites ran in a new process")
    return bench.close()


if __name__ == "__main__":
    sys.exit(main())
