"""Writes a program in the newest format."""

from __future__ import annotations

import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from fusewright.errors import InputError
from fusewright.executable import Executable
from fusewright.saved import compiled, container
from fusewright.saved.blocks import Blocks
from fusewright.saved.recipe import Recipe
from fusewright.target.chip import Family


def save(path: Path, recipe: Recipe, executable: Executable) -> None:
    _spare_the_model(path, recipe)
    recipe.files.check_unchanged()
    blocks, target = Blocks(recipe.precision), executable.target
    manifest: dict[str, Any] = {
        "model": blocks.add(zlib.compress(recipe.source.skeleton)),
        "weights": {name: blocks.add(data) for name, data in recipe.source.stored.items()},
        "target": "cpu" if target.chip.family is Family.CPU else target.chip.name,
        "shapes": recipe.shapes,
        "precision": recipe.precision,
        "tune": recipe.tune,
        "simulate": bool(target.simulate),
        "compiled": None,
    }
    if part := compiled.compiled_part(executable, recipe.inputs):
        place = blocks.add(compiled.encode(part, blocks))
        manifest["compiled"] = {"build": recipe.build, "block": place}
    container.write(path, manifest, blocks.arrays)


def _spare_the_model(path: Path, recipe: Recipe) -> None:
    for name in filter(None, (recipe.origin, *recipe.files.states)):
        with suppress(OSError, ValueError):
            if os.path.samefile(path, name) and not container.is_saved(path):
                raise InputError(f"{path} is a file of the model itself; save under another name")
