"""Arrays in .npy and .npz files, without pickle."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from fusewright.dtypes import Array, DType
from fusewright.errors import InputError

_ADDED = 2  # NumPy's mark on a type from another package, which has a name but no code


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
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with zipfile.ZipFile(partial, "w") as archive:
            for name, array in arrays.items():
                type_ = array.dtype.str if array.dtype.isbuiltin != _ADDED else array.dtype.name
                header = {"descr": type_, "fortran_order": False, "shape": array.shape}
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array_header_1_0(member, header)
                    member.write(array.reshape(-1).view(np.uint8).data)
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if partial.exists():
            partial.unlink()
