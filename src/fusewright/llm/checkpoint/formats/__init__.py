"""The quantised formats of safetensors checkpoints. A variant that is not read is refused."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fusewright.errors import ModelError, UnsupportedError
from fusewright.llm.checkpoint.files import read_json
from fusewright.llm.checkpoint.formats.compressed import CompressedTensors
from fusewright.llm.checkpoint.formats.floats import Fp8, ModelOpt, Mxfp4
from fusewright.llm.checkpoint.formats.gptq import Awq, Gptq
from fusewright.llm.checkpoint.formats.tensors import QuantFormat

# By `quant_method`.
_FORMATS: dict[str, Callable[[Mapping[str, Any]], QuantFormat]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": lambda _: Mxfp4("mxfp4"),
}
_KEY = "quantization_config"
# Where writers keep their options beside config.json, or in place of its own.
_SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


def format_of(config: Mapping[str, Any]) -> QuantFormat:
    try:
        options = _options(config) or {"quant_method": "mxfp4"}
        method = options.get("quant_method")
        if (make := _FORMATS.get(str(method).lower())) is None:
            raise UnsupportedError(
                f"the quant_method {method!r} is not supported, only {', '.join(_FORMATS)}"
            )
        return make(options)
    except KeyError as error:
        raise ModelError(f"config.json's {_KEY} does not give {error}") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise ModelError(f"config.json's {_KEY} has a malformed option: {error}") from None


def with_side_files(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """A config with the options of its format's own file. Its own come first."""
    own = config.get(_KEY) or {}
    for name, method in _SIDE_FILES.items():
        if isinstance(own, dict) and (side := read_json(folder / name)):
            side = {"quant_method": method} | side
            # A file that a model left behind when it was saved in another way does not count.
            if own.get("quant_method", side["quant_method"]) == side["quant_method"]:
                return {**config, _KEY: side | own}
    return dict(config)


def _options(config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    if older := config.get("compression_config"):
        return {**older.get(_KEY, {}), **older, "quant_method": "compressed-tensors"}
    options: Mapping[str, Any] | None = config.get(_KEY) or (config.get("text_config") or {}).get(
        _KEY
    )
    return options
