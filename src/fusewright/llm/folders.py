"""Opens the decoder and the text of a model's folder, or of its GGUF file."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusewright.core.dtypes import DType
from fusewright.core.system import reading
from fusewright.errors import InputError, ModelError
from fusewright.llm.checkpoint import adapters
from fusewright.llm.checkpoint.decoder import Checkpoint
from fusewright.llm.checkpoint.files import list_tensors, read_json, weight_files
from fusewright.llm.checkpoint.formats import with_side_files
from fusewright.llm.checkpoint.gguf.naming import splits
from fusewright.llm.checkpoint.libraries import extra
from fusewright.llm.checkpoint.store import TensorStore
from fusewright.llm.families import read_family
from fusewright.llm.generation_config import EXPORTED
from fusewright.llm.locations import Location, find_adapter
from fusewright.llm.quantizing import WeightOrigin, quantized_model, read_recipe
from fusewright.llm.share import Share
from fusewright.llm.step import Decoder
from fusewright.llm.text import Text
from fusewright.target.chip import Chip, Family

if TYPE_CHECKING:
    from fusewright.llm.checkpoint.gguf.header import GgufHeader


def open_decoder(
    path: Path,
    chip: Chip,
    weights: str | None = None,
    adapter: Location | None = None,
    share: Share | None = None,
) -> Decoder:
    """A checkpoint's matrices are not read until its `loads` are called."""
    recipe = read_recipe(weights)
    if (path / EXPORTED).exists():
        if recipe:
            raise InputError(
                "`weights` quantises a checkpoint; an ONNX model runs as it was exported"
            )
        if adapter is not None:
            raise InputError("an ONNX model takes no adapter; merge it before the export")
        if share:
            raise InputError(
                "an ONNX model cannot be cut over ranks; with shard=False, or --no-shard, "
                "each has a whole one"
            )
        from fusewright.llm.exported import ExportedDecoder  # importing ONNX is slow

        return ExportedDecoder(path, read_json(path / EXPORTED))
    folder = None if adapter is None else find_adapter(adapter)
    files, added = _files(path), [folder / name for name in adapters.FILES] if folder else []
    # Before any is read, so that a later change shows.
    plain, adapted = WeightOrigin.of(files, share), WeightOrigin.of(files + added, share)
    options, store = _open_checkpoint(path) if path.is_dir() else _open_gguf(path)
    source = "config.json" if path.is_dir() else f"the metadata of {path}"
    lora = adapters.Adapter(folder) if folder else None
    model = read_family(options, store, share, lora, source)
    if recipe:
        model = quantized_model(model, recipe, adapted if lora and lora.has_whole else plain)
    decoder = Checkpoint(model, activation_type(chip))
    reading.require_room(decoder.weight_bytes, path)
    return decoder


def open_text(path: Path) -> Text:
    if path.is_dir():
        return Text(path)
    metadata = _header(path).metadata
    from fusewright.llm.checkpoint.gguf.vocabulary import read_text

    return Text(path, read_text(metadata, path))


def activation_type(chip: Chip) -> DType:
    return DType.F32 if chip.family is Family.CPU else DType.BF16


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        return [path / name for name in ("config.json", *weight_files(path))]
    return [path.with_name(name) for name in splits(path.name)]


def _open_checkpoint(folder: Path) -> tuple[dict[str, Any], TensorStore]:
    if not (config := read_json(folder / "config.json")):
        if (folder / adapters.FILES[0]).exists():
            raise ModelError(
                f"{folder} holds an adapter and no model; give it as `adapter`, or --adapter, "
                "with the model that it was trained on"
            )
        raise ModelError(f"{folder} has neither a config.json nor a {EXPORTED}, nor a GGUF file")
    options = with_side_files(folder, config)
    return options, TensorStore(list_tensors(folder), options)


def _open_gguf(path: Path) -> tuple[dict[str, Any], TensorStore]:
    header = _header(path)
    from fusewright.llm.checkpoint.gguf.config import read_config
    from fusewright.llm.checkpoint.gguf.store import GgufStore

    options = read_config(header)
    return options, GgufStore(header, options)


def _header(path: Path) -> GgufHeader:
    """What reads GGUF is imported late, since it imports that package."""
    extra("gguf")
    from fusewright.llm.checkpoint.gguf.header import read_header

    return read_header(path)
