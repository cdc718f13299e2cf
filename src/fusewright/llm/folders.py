"""Finds a model's folder, here or on the Hugging Face Hub, and the decoder in it."""

from __future__ import annotations

import os
import re
from pathlib import Path

from fusewright.core.dtypes import DType
from fusewright.core.system import reading
from fusewright.errors import InputError, ModelError
from fusewright.llm import arguments
from fusewright.llm.checkpoint import adapters
from fusewright.llm.checkpoint.decoder import Checkpoint
from fusewright.llm.checkpoint.files import list_tensors, read_json, weight_files
from fusewright.llm.checkpoint.libraries import extra
from fusewright.llm.checkpoint.store import TensorStore
from fusewright.llm.families import outline, read_family
from fusewright.llm.quantizing import quantized_model, weight_bits
from fusewright.llm.share import Share
from fusewright.llm.step import Decoder
from fusewright.llm.text import EXPORTED
from fusewright.target.chip import Chip, Family

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def find_folder(model: str | os.PathLike[str]) -> Path:
    if not isinstance(model, str | os.PathLike) or not isinstance(os.fspath(model), str):
        arguments.refuse("the model", "a folder or a hub name", model)
    if os.path.isdir(model):
        return Path(model)
    if not isinstance(model, str) or os.path.exists(model) or not _HUB_NAME.fullmatch(model):
        raise InputError(f"{model} is neither a folder nor a hub name such as owner/model")
    folder = _download(model, "*.json", "*.jinja", "merges.txt")
    if (folder / EXPORTED).exists():
        return _download(model, "*.onnx", "*.onnx.data")
    outline(_config(folder))  # refuses a model before its weights are fetched
    return _download(model, "model.safetensors", *weight_files(folder))  # an index may be stale


def open_decoder(
    folder: Path,
    chip: Chip,
    weights: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    share: Share | None = None,
) -> Decoder:
    """A checkpoint's matrices are not read until its `loads` are called."""
    bits = weight_bits(weights)
    if (folder / EXPORTED).exists():
        if bits:
            raise InputError(
                "`weights` quantises a checkpoint; an ONNX model runs as it was exported"
            )
        if adapter is not None or share:
            raise InputError("an ONNX model takes no adapter, and runs on one rank")
        from fusewright.llm.exported import ExportedDecoder  # importing ONNX is slow

        return ExportedDecoder(folder, read_json(folder / EXPORTED))
    options = _config(folder)
    adapted = None if adapter is None else adapters.Adapter(_adapter_folder(adapter))
    model = read_family(options, TensorStore(list_tensors(folder), options), share, adapted)
    decoder = Checkpoint(quantized_model(model, bits), activation_type(chip), share)
    reading.require_room(decoder.weight_bytes, folder)
    return decoder


def activation_type(chip: Chip) -> DType:
    return DType.F32 if chip.family is Family.CPU else DType.BF16


def _adapter_folder(adapter: str | os.PathLike[str]) -> Path:
    if not isinstance(adapter, str | os.PathLike) or not isinstance(os.fspath(adapter), str):
        arguments.refuse("the adapter", "a folder or a hub name", adapter)
    if os.path.isdir(adapter):
        return Path(adapter)
    if not isinstance(adapter, str) or os.path.exists(adapter) or not _HUB_NAME.fullmatch(adapter):
        raise InputError(f"{adapter} is neither a folder nor a hub name such as owner/adapter")
    return _download(adapter, *adapters.FILES)


def _config(folder: Path) -> dict[str, object]:
    if not (config := read_json(folder / "config.json")):
        raise ModelError(f"{folder} has neither a config.json nor a {EXPORTED}")
    return config


def _download(name: str, *patterns: str) -> Path:
    """Subfolders hold the same weights in other formats."""
    hub = extra("huggingface_hub")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # its own, its HTTP library's, and the file system's
        reason = (str(error).strip() or repr(error)).splitlines()[0]
        raise InputError(f"{name} is no folder, and the hub did not give it: {reason}") from None
