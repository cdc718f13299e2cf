"""What the formats share: finding a matrix's tensors, and checking options."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.core.dtypes import DType
from fusewright.errors import ModelError, UnsupportedError
from fusewright.llm.checkpoint.matrices import Source, WeightMatrix

FLOATS = DType.F32, DType.F16, DType.BF16


@dataclass(frozen=True)
class NamedTensors:
    """Those whose names start with `stem`, by the rest of their names."""

    tensors: Mapping[str, Source]
    unread: set[str]
    stem: str

    def dtype(self, ending: str) -> DType | None:
        """None if there is no such tensor."""
        tensor = self.tensors.get(self.stem + ending)
        return None if tensor is None else DType.of(tensor.dtype)

    def take(self, ending: str, dtypes: Collection[DType], *shapes: Sequence[int]) -> Source:
        """It must have one of the types, and one of the shapes."""
        if (tensor := self.tensors.get(name := self.stem + ending)) is None:
            raise ModelError(f"the checkpoint has no tensor {name!r}")
        if (dtype := DType.of(tensor.dtype)) not in dtypes:
            raise UnsupportedError(f"{name} is stored as {dtype}, which is not supported")
        if tensor.shape not in map(tuple, shapes):
            wanted = " or ".join(dict.fromkeys(str(list(each)) for each in shapes))
            raise ModelError(f"{name} is {list(tensor.shape)}, but its config makes it {wanted}")
        self.unread.discard(name)
        return tensor

    def which(
        self, ending: str, dtypes: Collection[DType], shapes: Mapping[Any, Sequence[int]]
    ) -> tuple[Any, Source]:
        """A tensor, and the first option under which it has its shape."""
        tensor = self.take(ending, dtypes, *shapes.values())
        return next(key for key, shape in shapes.items() if tuple(shape) == tensor.shape), tensor


class QuantFormat(ABC):
    """It refuses its options as it is made.

    Its tensors say which modules are quantised, and which of the config's schemes each has. The
    config's patterns could not, since they are over names that a model had in memory.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def matrix(self, own: NamedTensors, shape: Sequence[int]) -> WeightMatrix | None:
        """None if it was left in floats. The stem of `own` is the name that those would have."""

    def option(self, options: Mapping[str, Any], key: str, *allowed: Any) -> Any:
        """The first is the default."""
        value = options.get(key)
        if value is None or value == {}:
            return allowed[0]
        if (lowered := value.lower() if isinstance(value, str) else value) not in allowed:
            only = ", ".join(repr(each) for each in allowed if each is not None)
            ending = f", only {only}" if only else ""
            raise UnsupportedError(f"{self.name} with {key} = {value!r} is not supported{ending}")
        return lowered


def group_size(value: Any) -> int | None:
    """None for whole rows."""
    if value in (None, -1):
        return None
    if type(value) is not int or value < 1:
        raise ValueError(f"the size of a group is {value!r}")
    return value
