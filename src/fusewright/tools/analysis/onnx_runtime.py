"""ONNX Runtime, if it is installed: as an oracle, or as a peer to be timed."""

from __future__ import annotations

import importlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from fusewright.core.dtypes import Array
from fusewright.errors import DeviceError, UnsupportedError
from fusewright.frontend.onnx.file import load_proto
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.frontend.onnx.support import operator_nodes
from fusewright.target.chip import Chip, Family

_ON_CPU = "CPUExecutionProvider"
_ON_GPU = {Family.NVIDIA: ["CUDAExecutionProvider"], Family.AMD: ["MIGraphXExecutionProvider"]}
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_FATAL = 4  # its log would repeat the error that it raises


def library() -> Any:
    try:
        module: Any = importlib.import_module("onnxruntime")
    except ImportError:
        raise DeviceError(
            "ONNX Runtime is not installed; run `pip install onnxruntime`, or leave out --against"
        ) from None
    module.set_default_logger_severity(_FATAL)
    return module


class Session:
    """`model` is a file, or else what a saved program holds."""

    def __init__(self, model: Path | OnnxModel, peer_of: Chip | None = None) -> None:
        """An oracle runs on the CPU, unoptimised. A peer runs as its own users would run it."""
        ort = library()
        options, providers = ort.SessionOptions(), [_ON_CPU]
        options.log_severity_level = _FATAL
        if peer_of is None:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        elif peer_of.family is Family.CPU:
            options.intra_op_num_threads = peer_of.processors
        else:
            providers[:0] = set(_ON_GPU[peer_of.family]) & set(ort.get_available_providers())
        with _as_file(model) as path:
            source: str | bytes = str(path)
            if peer_of is None and _reset_accuracy(proto := load_proto(path)):
                source = proto.SerializeToString()
                options.add_session_config_entry(_WEIGHTS_FOLDER, str(path.absolute().parent))
            with _blaming_it("load"):
                self._session = ort.InferenceSession(source, options, providers, enable_fallback=0)
        self.version: str = ort.__version__
        self.provider: str = self._session.get_providers()[0]
        self._names = [output.name for output in self._session.get_outputs()]

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        with _blaming_it("run"):
            return dict(zip(self._names, self._session.run(None, feeds), strict=True))


def native(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Dense, and in this machine's byte order."""
    return {n: np.asarray(a, a.dtype.newbyteorder("="), order="C") for n, a in arrays.items()}


@contextmanager
def _blaming_it(verb: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors have no base of their own
        reason = " ".join(str(error).split())
        raise UnsupportedError(f"ONNX Runtime cannot {verb} the model: {reason}") from None


@contextmanager
def _as_file(model: Path | OnnxModel) -> Iterator[Path]:
    if isinstance(model, Path):
        yield model
        return
    with tempfile.TemporaryDirectory() as folder:
        for location, data in model.stored.items():
            data.tofile(Path(folder, str(int(location))))
        (path := Path(folder, "model.onnx")).write_bytes(model.skeleton)
        yield path


def _reset_accuracy(proto: ModelProto) -> bool:
    """Any other `accuracy_level` lets it round activations. Says whether there was one."""
    attributes: Iterable[Any] = (a for node, _ in operator_nodes(proto) for a in node.attribute)
    levels = [each for each in attributes if each.name == "accuracy_level" and each.i]
    for level in levels:
        level.i = 0
    return bool(levels)
