"""Random operators. A node's `seed`, or else its name, decides what it draws on every run."""

from collections.abc import Sequence

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import Call, operator
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops import draws

RANDOM_OPERATORS = frozenset(
    {"Bernoulli", "Multinomial"}
    | {f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")}
)


def _key(call: Call) -> str:
    return f"seed {call.real('seed')}" if call.has("seed") else f"node {call.identity}"


def _form(call: Call) -> tuple[Sequence[int], DType]:
    """The result's shape and type: its attributes', or its input's."""
    if call.input_count:
        shape, dtype = list(call.input(0).shape), call.dtype("dtype", call.input(0).dtype)
    else:
        shape, dtype = call.ints("shape"), call.dtype("dtype", DType.F32)
    if not dtype.is_float or dtype.bits < 16:
        raise ModelError(f"the result must be a float of 16 bits or more, not {dtype}")
    if any(extent < 0 for extent in shape):
        raise ModelError(f"the shape {shape} has a negative extent")
    return shape, dtype


@operator("RandomUniform")
@operator("RandomUniformLike")
def _random_uniform(call: Call) -> Proxy:
    shape, dtype = _form(call)
    low, high = call.real("low", 0.0), call.real("high", 1.0)
    share = draws.uniform(_key(call), shape, dtype.wide)
    half = share * (high / 2 - low / 2)  # the whole width may overflow
    drawn = low + half + half
    if low < high:  # rounding must not reach `high`
        with np.errstate(over="ignore"):
            least, most = np.array([low, high]).astype(dtype.numpy)
        drawn = b.minimum(drawn, float(np.nextafter(most, least)))
    return drawn.cast(dtype)


@operator("RandomNormal")
@operator("RandomNormalLike")
def _random_normal(call: Call) -> Proxy:
    shape, dtype = _form(call)
    standard = draws.normal(_key(call), shape, dtype.wide)
    return (standard * call.real("scale", 1.0) + call.real("mean", 0.0)).cast(dtype)


@operator("Bernoulli")
def _bernoulli(call: Call) -> Proxy:
    chances = call.floats()
    drawn = draws.uniform(_key(call), chances.shape, chances.dtype.wide)
    return (drawn < chances.widened()).cast(call.dtype("dtype", chances.dtype))


@operator("Multinomial")
def _multinomial(call: Call) -> Proxy:
    logits, count = call.floats(), call.integer("sample_size", 1)
    dtype = call.dtype("dtype", DType.I32)
    if logits.rank != 2 or not logits.shape[1] or count < 0:
        raise ModelError(f"cannot draw {count} classes from each row of {logits}")
    if dtype not in (DType.I32, DType.I64):
        raise ModelError(f"the result must be int32 or int64, not {dtype}")
    return draws.categorical(_key(call), logits, count).cast(dtype)
