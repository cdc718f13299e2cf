"""Finds a model or an adapter, here or on the Hugging Face Hub."""

from __future__ import annotations

import glob
import os
import re
from contextlib import suppress
from pathlib import Path

from fusewright.errors import InputError
from fusewright.llm import arguments
from fusewright.llm.checkpoint import adapters
from fusewright.llm.checkpoint.files import read_json, weight_files
from fusewright.llm.checkpoint.formats import with_side_files
from fusewright.llm.checkpoint.gguf import naming
from fusewright.llm.checkpoint.libraries import extra
from fusewright.llm.families import outline
from fusewright.llm.generation_config import EXPORTED

Location = str | os.PathLike[str]

_USUAL_FILES = "Q4_K_M", "Q8_0"  # as in llama.cpp
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_MODEL = re.compile(rf"({_HUB_NAME.pattern})(?::(.+)|/(.+\.gguf))?")


def find_model(model: Location) -> Path:
    """A folder, or a GGUF file. A colon may pick one of a folder's or a repository's such files."""
    name = _spelled(model, "the model")
    if os.path.isdir(name):
        return _within(Path(name))
    if os.path.isfile(name) and _is_gguf(name):
        return Path(name)
    folder, _, tag = name.rpartition(":")
    if tag and os.path.isdir(folder):
        return Path(folder, naming.choose(_gguf_files(Path(folder)), tag, folder))
    is_local = os.path.exists(name) or not isinstance(model, str)
    if name.endswith(naming.SUFFIX) and ":" not in name:
        is_local = is_local or name.count("/") < 2 or os.path.isdir(os.path.dirname(name))
    if is_local or not (found := _HUB_MODEL.fullmatch(name)):
        raise InputError(
            f"{name} is neither a folder nor a hub name such as owner/model, nor a GGUF file"
        )
    return _from_hub(found[1], found[2] or found[3])


def find_adapter(adapter: Location) -> Path:
    if os.path.isdir(name := _spelled(adapter, "the adapter")):
        return Path(name)
    if not isinstance(adapter, str) or os.path.exists(name) or not _HUB_NAME.fullmatch(name):
        raise InputError(
            f"{name} is neither a folder nor a hub name such as owner/adapter; an adapter is the "
            "whole folder that PEFT saves"
        )
    return _download(name, *adapters.FILES)


def _spelled(location: Location, what: str) -> str:
    if not isinstance(location, str | os.PathLike) or not isinstance(os.fspath(location), str):
        arguments.refuse(what, "a folder or a hub name", location)
    return os.fspath(location)


def _is_gguf(name: str) -> bool:
    """Ollama's files have no suffix."""
    with suppress(OSError), open(name, "rb") as file:
        if file.read(len(naming.MAGIC)) == naming.MAGIC:
            return True
    return name.endswith(naming.SUFFIX)


def _is_whole(folder: Path) -> bool:
    """GGUF files often have the config.json of their checkpoint beside them."""
    if not (folder / "config.json").exists():
        return (folder / EXPORTED).exists()
    return (folder / EXPORTED).exists() or any((folder / n).exists() for n in weight_files(folder))


def _within(folder: Path) -> Path:
    if _is_whole(folder) or not naming.models_among(files := _gguf_files(folder)):
        return folder
    return folder / naming.choose(files, None, folder)


def _gguf_files(folder: Path) -> list[str]:
    """A split model may have a folder of its own."""
    patterns = f"*{naming.SUFFIX}", f"*/*{naming.SUFFIX}"
    return [name for each in patterns for name in glob.glob(each, root_dir=folder)]


def _from_hub(name: str, tag: str | None) -> Path:
    folder = _download(name, "*.json", "*.jinja", "merges.txt", ".gitattributes")
    if tag is None and (folder / EXPORTED).exists():
        return _download(name, "*.onnx", "*.onnx.data")
    if tag is None and (options := read_json(folder / "config.json")):
        outline(with_side_files(folder, options))  # refuses it before its weights are fetched
        # An index may be stale.
        if _is_whole(folder := _download(name, "model.safetensors", *weight_files(folder))):
            return folder
    try:
        files = extra("huggingface_hub").list_repo_files(name)
    except Exception:  # offline, there is still what was fetched before
        files = _gguf_files(folder)
    if tag is None and not naming.models_among(files):
        return folder
    chosen = naming.choose(files, tag, name, _USUAL_FILES)
    return _download(name, *map(glob.escape, naming.splits(chosen)), nested=True) / chosen


def _download(name: str, *patterns: str, nested: bool = False) -> Path:
    """Subfolders hold the same weights in other formats."""
    hub, ignored = extra("huggingface_hub"), None if nested else "*/*"
    try:
        return Path(hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=ignored))
    except Exception as error:  # its own, its HTTP library's, and the file system's
        reason = (str(error).strip() or repr(error)).splitlines()[0]
        raise InputError(f"{name} is no folder, and the hub did not give it: {reason}") from None
