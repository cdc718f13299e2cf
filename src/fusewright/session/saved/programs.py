"""Saves a program, and opens one on this machine, compiling it again if its code will not do."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from fusewright.core.dtypes import Array
from fusewright.core.system.build import this_build
from fusewright.core.system.writing import destination
from fusewright.errors import DeviceError, ModelError, UnsupportedError
from fusewright.runtime.device import Device
from fusewright.runtime.targets import TARGETS_BY_FAMILY, Target, find_target
from fusewright.session.executable import Executable
from fusewright.session.recipe import Recipe, StoredModel
from fusewright.session.saved import compiled, container
from fusewright.session.saved.blocks import Blocks
from fusewright.session.saved.compiled import Compiled
from fusewright.target.chip import Family
from fusewright.target.chips import host_cpu, named_chip
from fusewright.target.cpu.chips import CPUS, shortfall

_AGAIN = "so it is compiled again; save it again to make loading fast"


class Opened(NamedTuple):
    recipe: Recipe
    executable: Executable
    notes: list[str]  # why it was compiled again, or what it cannot do here


class _Fit(NamedTuple):
    target: Target
    keeps_code: bool = True
    note: str = ""


@dataclass(frozen=True)
class _Absent(Target):
    """Its kernels can be read and saved, but not run."""

    reason: str = ""

    def open(self, *, is_lent: bool = False) -> Device:
        raise DeviceError(self.reason)


def read_recipe(path: Path) -> Recipe:
    return _recipe(path, *container.read(path), None)


def open_saved(path: Path, target: str | None = None) -> Opened:
    """Without a `target`, the program stays on the kind of device that it was saved for."""
    manifest, blocks = container.read(path)
    code, notes = None, []
    if part := manifest["compiled"]:
        if part["build"] == this_build():
            code = compiled.decode(blocks[part["block"]], blocks)
        else:
            notes.append(f"{path} was saved by another build of Fusewright, {_AGAIN}")
    if target is not None or manifest["simulate"]:
        name = manifest["target"] if target is None else target
        fit = _on_target(find_target(name, simulate=manifest["simulate"]), code)
    else:
        on_cpu = manifest["target"] in ("cpu", *CPUS)
        fit = (_on_this_cpu if on_cpu else _on_this_gpu)(path, manifest["target"], code)
    recipe = _recipe(path, manifest, blocks, code)
    code = code if fit.keeps_code else None
    can_tune = manifest["tune"] and (not fit.target.named or fit.target.is_present)
    executable = recipe.executable(fit.target, lazy=code is not None, can_tune=can_tune)
    if code:
        code.restore(executable)
        if not fit.target.named or (code.chip.family is Family.CPU and fit.target.is_present):
            executable.load()
    return Opened(recipe, executable, [*notes, fit.note] if fit.note else notes)


def _recipe(
    path: Path, manifest: Mapping[str, Any], blocks: Sequence[Array], code: Compiled | None
) -> Recipe:
    stored = {name: blocks[place] for name, place in manifest["weights"].items()}
    source = StoredModel(zlib.decompress(blocks[manifest["model"]].data), stored)
    options, inputs = (manifest["shapes"], manifest["precision"]), code.inputs if code else None
    try:
        return Recipe(source, *options, tune=manifest["tune"], inputs=inputs)
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"the model in {path} cannot be compiled here: {error}") from None


def _on_this_cpu(path: Path, name: str, code: Compiled | None) -> _Fit:
    """A named CPU stays the target, so that saving the program again keeps it portable."""
    here = host_cpu()
    saved = code.chip if code else CPUS.get(name, here)
    if cause := shortfall(here, saved):
        return _Fit(Target(here), False, f"{path} was saved for {cause}, {_AGAIN}")
    if name in CPUS:
        return _Fit(Target(saved, named=True))
    if here.processors > saved.processors or here.vector_bytes > saved.vector_bytes:
        sizes = (
            f"{c.processors} cores with {8 * c.vector_bytes}-bit vectors" for c in (saved, here)
        )
        note = f"{path} was compiled for {', and this CPU has '.join(sizes)}"
        return _Fit(Target(here), True, f'{note}; it may be faster if loaded with the target "cpu"')
    return _Fit(Target(here))


def _on_target(found: Target, code: Compiled | None) -> _Fit:
    """A GPU's number says only where to run, so code for its kind of chip is kept."""
    if code and found.ordinal is not None and code.chip.name == found.chip.name:
        with suppress(DeviceError):
            found.gpu.check_runs(code.chip, code.kernels, "program")
            return _Fit(replace(found, chip=code.chip))
    return _Fit(found, code is not None and code.chip == found.chip)


def _on_this_gpu(path: Path, name: str, code: Compiled | None) -> _Fit:
    chip = code.chip if code else named_chip(name)
    try:
        gpu = Target(chip).gpu
        gpu.check_runs(chip, code.kernels if code else (), "program")
    except DeviceError as error:
        cause = str(error).partition("; compile it with")[0]
        best = TARGETS_BY_FAMILY.get(find_target("auto").chip.family, "cpu")
        reason = (
            f"{path} was saved for {name}, and cannot run here: {cause}. "
            f'To compile it for this machine, load it with the target "{best}"'
        )
        return _Fit(_Absent(chip, named=True, reason=reason), True, reason)
    return _Fit(Target(chip if code else gpu.chip))


def save(path: Path, recipe: Recipe, executable: Executable) -> None:
    if not isinstance(recipe.source, StoredModel):
        destination(path, spared=recipe.source.files)
    blocks, target = Blocks(recipe.narrowed_to), executable.compiler.target
    is_host = target.chip.family is Family.CPU and target.chip not in CPUS.values()
    manifest: dict[str, Any] = {
        "model": blocks.add(zlib.compress(recipe.source.skeleton)),
        "weights": {name: blocks.add(data) for name, data in recipe.source.stored.items()},
        "target": "cpu" if is_host else target.chip.name,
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
