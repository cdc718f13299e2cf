"""Arrays in .npy and .npz files, without pickle."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from fusewright.dtypes import Array, DType
from fusewright.errors import InputError
from fusewright.saved.replacing import replacing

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
                return {
                    name.removesuffix(".npy"): _typed(
                        npy.read_array(archive.open(name), allow_pickle=False)
                    )
                    for name in archive.namelist()
                }
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{path} is not an .npy or .npz file of numbers: {error}") from None


def _typed(array: Array) -> Array:
    """`np.save` writes bfloat16 as two bytes of no type."""
    return array.view(DType.BF16.numpy) if array.dtype == np.dtype("V2") else array


def write_archive(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes all of an .npz file or none of it. `np.savez` loses some names, and bfloat16."""
    if cut := [name for name in arrays if "\0" in name]:
        raise InputError(f"an .npz file cannot hold the name {cut[0]!r}; rename that output")
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            type_ = array.dtype.str if array.dtype.isbuiltin != _ADDED else array.dtype.name
            header = {"descr": type_, "fortran_order": False, "shape": array.shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header)
                member.write(array.reshape(-1).view(np.uint8).data)


def check_destination(path: Path, model: Path) -> None:
    """Before the work is done, and so that a slip cannot cost the model."""
    if not path.absolute().parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and model.exists() and path.samefile(model):
        raise InputError(f"cannot write {path}: it is the model; name another file")
