"""Which of a folder's or a repository's GGUF files is meant, as llama.cpp tells by their names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from fusewright.errors import InputError

SUFFIX, MAGIC = ".gguf", b"GGUF"

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_SIDECAR = re.compile(r"mmproj|imatrix|^mtp-|^\.", re.IGNORECASE)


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


def choose(names: Sequence[str], tag: str | None, place: object, usual: Sequence[str] = ()) -> str:
    """A `tag` is a file's name, or a part of one such as Q4_K_M. The `usual` ones stand in."""
    if tag and tag in names and tag.endswith(SUFFIX):
        return splits(tag)[0]
    if not (models := models_among(names)):
        raise InputError(f"{place} has no GGUF file of a model")
    if tag is None:
        found = next(filter(None, (_tagged(models, each) for each in usual)), models)
    else:
        found = _tagged(models, splits(tag)[0])
    if len(found) == 1:
        return found[0]
    problem = "several GGUF files" if found else f"no GGUF file for {tag!r}"
    raise InputError(
        f"{place} has {problem}; put one of these after a colon: {', '.join(found or models)}"
    )


def _tagged(names: Iterable[str], tag: str) -> list[str]:
    """F16 is not BF16, nor is Q2_K Q2_K_L."""
    word = re.compile(rf"(^|[-_./]){re.escape(tag)}([-.]|$)", re.IGNORECASE)
    return [*filter(word.search, names)]
