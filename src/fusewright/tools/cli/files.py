"""Arrays in .npy and .npz files, without pickle."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from fusewright.core.dtypes import Array, DType
from fusewright.core.system.writing import replacing
from fusewright.errors import InputError

_ADDED = 2  # NumPy's mark on a type from another package, which has a name but no code


def read_named(sources: Iterable[str], names: Sequence[str], kind: str) -> dict[str, Array]:
    """Each source is `NAME=FILE.npy`, an .npz file, or a bare .npy for the only name."""
    found: dict[str, Array] = {}
    for source in sources:
        name, path = _name_and_path(source, names)
        arrays = read_arrays(path)
        if isinstance(arrays, dict):
            if name is not None:
                raise InputError(f"{path} names its own arrays, so give it without {name}=")
        elif name is not None:
            arrays = {name: arrays}
        elif len(names) == 1:
            arrays = {names[0]: arrays}
        else:
            raise InputError(f"say which {kind} {path} is, as NAME={path}: one of {list(names)}")
        if repeated := found.keys() & arrays.keys():
            raise InputError(f"{kind} {min(repeated)!r} is given twice")
        found |= arrays
    return found


def possible_paths(source: str) -> list[str]:
    """Whatever the model's names are, the file of a source is one of these."""
    return [source, *(source[at + 1 :] for at, sign in enumerate(source) if sign == "=")]


def _name_and_path(source: str, names: Sequence[str]) -> tuple[str | None, Path]:
    """Both a name and a path may have "=" in them."""
    if known := [name for name in names if source.startswith(f"{name}=")]:
        name = max(known, key=len)
    elif "=" in source and not Path(source).exists():
        name = source.partition("=")[0]
    else:
        return None, Path(source)
    return name, Path(source[len(name) + 1 :])


def read_arrays(path: Path) -> Array | dict[str, Array]:
    """The array of an .npy file, or those of an .npz file by name."""
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
        file.seek(0)
        try:
            if not is_archive:
                return _typed(npy.read_array(file, allow_pickle=False))
            with zipfile.ZipFile(file) as archive:
                arrays = {}
                for member in archive.namelist():
                    if (name := member.removesuffix(".npy")) in arrays:
                        raise InputError(f"{path} has two arrays named {name!r}")
                    arrays[name] = _typed(npy.read_array(archive.open(member), allow_pickle=False))
                return arrays
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{path} is not an .npy or .npz file of numbers: {error}") from None


def _typed(array: Array) -> Array:
    """`np.save` writes bfloat16 as two bytes of no type."""
    return array.view(DType.BF16.numpy) if array.dtype == np.dtype("V2") else array


def check_holds(path: Path, names: Collection[str]) -> None:
    """Refuses outputs that `np.load` would not get back from such a file."""
    if _is_npy(path):
        if len(names) != 1:
            raise InputError(
                f"{path} can hold one array, and the model has {len(names)} outputs; "
                "name an .npz file"
            )
        return
    for name in names:
        if "\0" in name:
            raise InputError(f"an .npz file cannot hold the name {name!r}; rename that output")
        if (longer := f"{name}.npy") in names:
            raise InputError(f"an .npz file cannot tell {name!r} from {longer!r}; rename one")


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """An .npy file if it is named so, and else an .npz. NumPy loses some names, and bfloat16."""
    with replacing(path) as file:
        if _is_npy(path):
            _write_array(file, *arrays.values())
            return
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    _write_array(member, array)


def _is_npy(path: Path) -> bool:
    return path.name.lower().endswith(".npy")


def _write_array(file: IO[bytes], array: Array) -> None:
    type_ = array.dtype.str if array.dtype.isbuiltin != _ADDED else array.dtype.name
    npy.write_array_header_1_0(file, {"descr": type_, "fortran_order": False, "shape": array.shape})
    file.write(array.reshape(-1).view(np.uint8).data)
