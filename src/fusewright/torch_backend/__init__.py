"""The back end of `torch.compile(model, backend="fusewright")`. All its names are internal."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from torch import fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from fusewright.errors import FusewrightError, InputError
from fusewright.frontend.aten.registry import lowering_of, operators_named
from fusewright.torch_backend import refusals
from fusewright.torch_backend.partition import partitioned
from fusewright.torch_backend.refusals import Refusals
from fusewright.torch_backend.strides import keep_eager_strides, keep_gaps

# Operators that Core ATen keeps or lacks, and that PyTorch can spell in those that are lowered.
_ALSO_DECOMPOSED = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_bicubic2d upsample_trilinear3d grid_sampler_2d native_batch_norm cudnn_batch_norm
    miopen_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional addmv
    adaptive_max_pool2d repeat_interleave.Tensor bucketize unbind _unsafe_view
    view_copy permute_copy narrow_copy unbind_copy dist
"""

# Whether each of torch.compile's modes tunes. A region on a GPU is a CUDA graph in all of them.
_TUNES = {
    "default": False,
    "lite": False,
    "reduce-overhead": False,
    "max-autotune": True,
    "max-autotune-no-cudagraphs": True,
}


class _NeedsGradients(Exception):
    pass


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    table = dict(core_aten_decompositions().items())
    table |= get_decompositions(operators_named(_ALSO_DECOMPOSED))
    return {op: spelling for op, spelling in table.items() if not lowering_of(op)}


def _settings(mode: str | None, options: Mapping[str, Any]) -> dict[str, bool]:
    if mode is not None and mode not in _TUNES:
        known = ", ".join(map(repr, _TUNES))
        raise InputError(f"the fusewright back end has no mode {mode!r}, only {known}")
    settings = {"strict": False, "tune": _TUNES[mode or "default"]}
    for name, value in options.items():
        if name not in settings:
            raise InputError(
                f"the fusewright back end has no option {name!r}, only 'strict' and 'tune'"
            )
        if not isinstance(value, bool):
            raise InputError(f"the option {name!r} must be True or False, not {value!r}")
    return settings | dict(options)


def _compile(module: fx.GraphModule, examples: Sequence[Any], *, strict: bool, tune: bool) -> Any:
    refused = Refusals(strict)

    def for_inference(aten: fx.GraphModule, _: object) -> Any:
        returned = keep_eager_strides(aten.graph, module.graph)
        return make_boxed_func(partitioned(aten, returned, refused, tune=tune).forward)

    def for_training(*_: object) -> NoReturn:
        raise _NeedsGradients

    keep_gaps(module)
    compiler = aot_autograd(
        fw_compiler=for_training, inference_compiler=for_inference, decompositions=_decompositions()
    )
    try:
        return compiler(module, examples)
    except _NeedsGradients:
        refused.report(["a call that needs gradients (call it under torch.no_grad())"])
        return module.forward


class _Backend:
    __name__ = "fusewright"

    def __call__(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        try:
            return _compile(module, examples, **_settings(mode, options or {}))
        except FusewrightError as error:
            kind, message = type(error), str(error)

        def refuse(*_: object) -> NoReturn:
            raise kind(message)  # from here, Dynamo neither wraps it nor suppresses it

        return refuse

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        refusals.forget()


backend = _Backend()
