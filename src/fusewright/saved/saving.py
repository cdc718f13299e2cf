"""Writes a program in the newest format."""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import Any

from fusewright.disk.writing import destination
from fusewright.executable import Executable
from fusewright.saved import compiled, container
from fusewright.saved.blocks import Blocks
from fusewright.saved.recipe import Recipe, StoredModel
from fusewright.target.chip import Family


def save(path: Path, recipe: Recipe, executable: Executable) -> None:
    if not isinstance(recipe.source, StoredModel):
        destination(path, spared=recipe.source.files)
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
