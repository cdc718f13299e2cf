"""Expert layers that quantise their activations, beside the same weights with 16-bit ones."""

import numpy as np
from report import Figure

from fusewright.core.dtypes import DType
from fusewright.session.program import executable_of
from tests.models.quantized_layers import FP8, FP8_BLOCKS, INT8, MXFP4, MXFP8, Scheme, experts

# The weights, and the activations that they are timed with.
CASES = {
    "int4, a scale for each row": (Scheme(DType.I4), {"int8": INT8}),
    "int4, groups of 128": (Scheme(DType.I4, 128), {"int8": INT8, "fp8": FP8}),
    "int4, groups of 32": (Scheme(DType.I4, 32), {"int8": INT8, "fp8": FP8}),
    "fp8, groups of 128": (FP8_BLOCKS, {"fp8, groups of 128": FP8_BLOCKS}),
    "MXFP4": (MXFP4, {"MXFP8": MXFP8}),
}
_MOST_ERROR = 0.1  # beside 16 bits. Rounding to 8 bits gives less, and a wrong kernel more


def _time(bench, *arguments):
    model, feeds = experts(*arguments)
    program = bench.compile(model)
    added = program.run(feeds)["y"].astype(np.float32) - feeds["x"]
    loaded, tensors = executable_of(program).prepare(feeds)
    return loaded.time_run(tensors), added


def expert_codes(bench):
    sizes = (4, 2, 128, 128) if bench.rehearsal else (32, 4, 2880, 2880)
    for name, (weights, activations) in [*CASES.items()][: 1 if bench.rehearsal else None]:
        for tokens in (8,) if bench.rehearsal else (512, 4096):
            bench.begin(f"expert layer, {name}, {tokens} tokens")
            seconds, want = _time(bench, weights, None, tokens, *sizes)
            bench.peer(Figure("f16 activations", seconds))
            for kind, scheme in activations.items():
                seconds, got = _time(bench, weights, scheme, tokens, *sizes)
                error = np.linalg.norm(got - want) / np.linalg.norm(want)
                problem = None if error <= _MOST_ERROR else f"the error is over {_MOST_ERROR}"
                bench.ours(Figure(kind, seconds, f"error {error:.1e}", problem))
