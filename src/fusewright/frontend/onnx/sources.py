"""What a model may be given as. PyTorch's programs become ONNX, which saved programs keep."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnx import ModelProto

from fusewright.errors import InputError
from fusewright.frontend.onnx import exported
from fusewright.frontend.onnx.exported import Ranges
from fusewright.frontend.onnx.file import load_proto, parse_proto
from fusewright.frontend.onnx.model import OnnxModel

_ZIP = b"PK\x03\x04"


@dataclass(frozen=True)
class ModelSource:
    onnx: Path | ModelProto
    ranges: Mapping[str, Ranges] = field(default_factory=dict)  # that PyTorch declares, by input
    converted: Path | None = None  # the .pt2 file that it came from

    def read(self) -> OnnxModel:
        model = OnnxModel(self.onnx)
        model.files += [self.converted.absolute()] if self.converted else []
        return model

    def proto(self) -> ModelProto:
        return load_proto(self.onnx) if isinstance(self.onnx, Path) else self.onnx


def is_exported(path: Path) -> bool:
    return path.suffix == ".pt2"


def source_of(model: Any) -> ModelSource:
    if isinstance(model, ModelProto):
        return ModelSource(model)
    if isinstance(model, str | os.PathLike):
        if not is_exported(path := Path(model)):
            return ModelSource(path)
        return replace(source_of(exported.load(path, str(path))), converted=path)
    if isinstance(model, bytes | bytearray | memoryview):
        if not (data := bytes(model)).startswith(_ZIP):
            return ModelSource(parse_proto(data, "the model"))
        model = exported.load(io.BytesIO(data), "the model")
    torch = sys.modules.get("torch")  # whoever has one of its objects has imported it
    if torch and isinstance(model, torch.export.ExportedProgram):
        model = exported.converted(model)
        exported.check_stateless(model.exported_program)
    if torch and isinstance(model, torch.onnx.ONNXProgram):
        return ModelSource(model.model_proto, exported.ranges_of(model))
    cure = ""
    if torch and isinstance(model, torch.nn.Module):
        cure = "; give it to torch.export.export first"
    elif model is None:
        cure = "; with dynamo=False, torch.onnx.export returns None, so give its file"
    raise InputError(
        "a model is a path, bytes, a ModelProto, or what torch.export.export or torch.onnx.export "
        f"returns, not {type(model).__name__}{cure}"
    )
