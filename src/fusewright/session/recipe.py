"""A model and its options: all that any release needs to compile a program again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from fusewright import passes
from fusewright.core.dtypes import Array
from fusewright.core.extents import is_dynamic
from fusewright.core.system.build import this_build
from fusewright.errors import InputError, ModelError
from fusewright.frontend.inputs import InputSpec
from fusewright.graph.nodes import Graph, Shape
from fusewright.runtime.targets import Target
from fusewright.session.compiler import Compiler
from fusewright.session.executable import Executable
from fusewright.session.signature import Shapes, Signature

if TYPE_CHECKING:
    from fusewright.frontend.onnx.model import OnnxModel


@dataclass(frozen=True)
class StoredModel:
    """A model as a file holds it. It is read only when something has to be compiled."""

    skeleton: bytes  # a ModelProto, whose external data has the keys of `stored` for locations
    stored: Mapping[str, Array]

    def read(self) -> OnnxModel:
        from onnx import ModelProto

        from fusewright.frontend.onnx.model import OnnxModel

        return OnnxModel(ModelProto.FromString(self.skeleton), self.stored)


class Recipe:
    def __init__(
        self,
        source: OnnxModel | StoredModel,
        shapes: Shapes | None = None,
        precision: str | None = None,
        *,
        tune: bool = False,
        inputs: tuple[InputSpec, ...] | None = None,
    ) -> None:
        """`inputs` are the model's, if they are known without reading it."""
        self.source, self.precision, self.tune = source, precision, bool(tune)
        self.inputs = self.model.inputs if inputs is None else inputs
        self.signature = Signature(self.inputs, shapes)
        self.shapes = self.signature.given
        self.allows_tf32 = isinstance(precision, str) and precision == "tf32"
        self.narrowed_to = None if self.allows_tf32 else precision
        self.narrow = passes.narrower(self.narrowed_to)
        self.build = this_build()  # now, since the source may change while the program lives

    @cached_property
    def model(self) -> OnnxModel:
        return self.source.read() if isinstance(self.source, StoredModel) else self.source

    def graphs(self, shapes: Mapping[str, Shape], values: Mapping[str, Array]) -> Graph:
        model = self.model
        try:
            return model.graph(shapes, values)
        except ModelError as error:
            is_exact = not any(is_dynamic(*shape) for shape in shapes.values())
            if is_exact and (cause := self.signature.disagreement(shapes)):
                raise InputError(f"{cause}, and the model cannot take that: {error}") from error
            raise

    def executable(
        self, target: Target, *, lazy: bool = False, can_tune: bool = True
    ) -> Executable:
        """One that is not `lazy` compiles at once, if its shapes are all known or have ranges."""
        tune = self.tune and can_tune
        compiler = Compiler(target, narrow=self.narrow, allows_tf32=self.allows_tf32, tune=tune)
        made = Executable(self.signature, self.graphs, compiler)
        try:
            return made if lazy else made.ready()
        except ModelError as error:
            if not self.signature.hinted:
                raise
            raise ModelError(
                f"{error}; the inputs that are not pinned took {self.signature.hinted} from those "
                "that are, so pin them too if their sizes differ"
            ) from error
