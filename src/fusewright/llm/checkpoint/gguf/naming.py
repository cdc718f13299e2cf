"""Which of a folder's or a repository's GGUF files is meant, as llama.cpp tells by their names."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from fusewright.errors import InputError

SUFFIX, MAGIC = ".gguf", b"GGUF"

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_SIDECAR = re.compile(r"mmproj|imatrix|^mtp-|^\.", re.IGNORECASE)
_USUAL = "Q4_K_M", "Q8_0"


def splits(name: str) -> list[str]:
    """All the files of a model, given any of them."""
    if not (split := _SPLIT.fullmatch(name)):
        return [name]
    stem, count = split.groups()
    return [f"{stem}-{part:05}-of-{count}{SUFFIX}" for part in range(1, max(int(count), 1) + 1)]


def models_among(names: Iterable[str]) -> list[str]:
    """The first file of each."""
    files = (name for name in names if name.endswith(SUFFIX))
    return sorted({splits(n)[0] for n in files if not _SIDECAR.search(PurePosixPath(n).name)})


def choose(names: Iterable[str], tag: str | None, place: object) -> str:
    """A `tag` is a file's name, or a part of one such as Q4_K_M."""
    if not (models := models_among(names)):
        raise InputError(f"{place} has no GGUF file of a model")
    if tag is None and len(models) == 1:
        return models[0]
    for each in _USUAL if tag is None else [tag]:
        word = re.compile(rf"(^|[-./]){re.escape(splits(each)[0])}([-.]|$)", re.IGNORECASE)
        found = [name for name in models if name == each] or list(filter(word.search, models))
        if len(found) == 1:
            return found[0]
        if found:
            models = found
            break
    problem = "several GGUF files" if found or tag is None else f"no GGUF file for {tag!r}"
    raise InputError(f"{place} has {problem}; put one of these after a colon: {', '.join(models)}")
