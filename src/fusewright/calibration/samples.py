"""Checks samples against a model, and runs them. An error says which sample it is about."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from fusewright.calibration.editing import EditedModel
from fusewright.errors import InputError, ModelError
from fusewright.runtime.targets import Target
from fusewright.session.recipe import Recipe

Sample = Mapping[str, Any]


@contextmanager
def about(sample: str) -> Iterator[None]:
    try:
        yield
    except (InputError, ModelError) as error:
        raise type(error)(f"{sample}: {error}") from error.__cause__


class SampleRunner:
    """Compiles nothing before its first run."""

    def __init__(self, model: EditedModel, target: Target) -> None:
        model.tidy()
        self._executable = Recipe(model.read()).executable(target, lazy=True)
        self.input_names = [*self._executable.signature.inputs]

    def check(self, feeds: Sample) -> None:
        signature = self._executable.signature
        tensors = signature.accept(feeds, self._executable.compiler.device.accept)
        signature.check_shapes({name: each.shape for name, each in tensors.items()})
        for name, each in tensors.items():  # minus infinity may be a mask
            if isinstance(each, np.ndarray) and not (each < np.inf).all():
                raise InputError(f"input {name!r} has NaN or infinity; mend it, or leave it out")

    def run(self, feeds: Sample) -> dict[str, Any]:
        plan, tensors = self._executable.prepare(feeds)
        return plan.run(tensors)
