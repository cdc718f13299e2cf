"""ONNX's standard back-end interface. The module itself serves as a back end, as its class does."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, defs, helper
from onnx.backend import base

from fusewright.errors import DeviceError, InputError, UnsupportedError
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.frontend.onnx.nodes import domain_name
from fusewright.frontend.onnx.support import NEWEST_OPSETS
from fusewright.runtime.targets import find_target
from fusewright.session.program import Program, compile

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_DEVICES = "cpu(:0)?|cuda(:[0-9]{1,9})?"
_OPTIONS = ("shapes", "precision", "tune", "simulate")
_TOLERANCES = ("rtol", "atol")  # ONNX's test runner passes its own on to `prepare`


class _Prepared(base.BackendRep):
    def __init__(self, program: Program, model: ModelProto) -> None:
        weights = {each.name for each in model.graph.initializer}
        self._program = program
        self._inputs = [each.name for each in model.graph.input if each.name not in weights]
        self._outputs = [each.name for each in model.graph.output]
        self._results: Any = base.namedtupledict("Outputs", self._outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list in the model's order, a dict or one array. Outputs go by place or name."""
        _check_options(kwargs, ())
        outputs = self._program.run(_by_name(inputs, self._inputs))
        results: tuple[Any, ...] = self._results(*(outputs[name] for name in self._outputs))
        return results


class Backend(base.Backend):
    """A device is "CPU" or "CUDA". Other keywords are those of `fusewright.compile`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            find_target(_target_of(device))
        except DeviceError:
            return False
        return True

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether its operators and types are known. `prepare` may still refuse an attribute."""
        try:
            OnnxModel(model)
        except UnsupportedError:
            return False
        return True

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
        if not isinstance(model, ModelProto):
            raise InputError(f"the model must be a ModelProto, not a {type(model).__name__}")
        options = {name: each for name, each in kwargs.items() if name not in _TOLERANCES}
        _check_options(options, _OPTIONS)
        return _Prepared(compile(model, _target_of(device), **options), model)

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`opset_version` is the newest by default. `outputs_info` is not needed."""
        if not isinstance(node, NodeProto):
            raise InputError(f"the node must be a NodeProto, not a {type(node).__name__}")
        given = _by_name(inputs, [name for name in node.input if name])
        feeds = {name: np.asarray(value) for name, value in given.items()}
        graph = helper.make_graph(
            [node],
            node.op_type,
            [helper.make_tensor_value_info(n, _code_of(n, x), x.shape) for n, x in feeds.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        version = kwargs.pop("opset_version", None) or _newest_opset(node)
        opsets = {**NEWEST_OPSETS, domain_name(node.domain): version}
        imports = [helper.make_opsetid(*each) for each in opsets.items()]
        model = helper.make_model(graph, opset_imports=imports)
        return cls.run_model(model, feeds, device, **kwargs)


def _target_of(device: str) -> str:
    if not isinstance(device, str) or not re.fullmatch(_DEVICES, device.lower()):
        raise DeviceError(
            f'the device must be "CPU" or "CUDA", or such as "CUDA:1", not {device!r}'
        )
    return device.lower().removesuffix(":0")


def _check_options(options: Mapping[str, Any], known: Sequence[str]) -> None:
    if unknown := [name for name in options if name not in known]:
        raise InputError(f"{unknown[0]!r} is not an option; there are {list(known) or 'none'}")


def _by_name(inputs: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InputError(f"the inputs are {list(names)}, but the list has {len(values)}")
    return dict(zip(names, values, strict=True))


def _code_of(name: str, value: np.ndarray[Any, Any]) -> int:
    try:
        return int(helper.np_dtype_to_tensor_dtype(value.dtype.newbyteorder("=")))
    except (KeyError, ValueError):
        raise InputError(f"input {name!r} is {value.dtype}, which is no type of ONNX") from None


def _newest_opset(node: NodeProto) -> int:
    """The newest that still has the node's operator."""
    domain = domain_name(node.domain)
    newest = NEWEST_OPSETS.get(domain, 1)
    if not defs.has(node.op_type, newest, domain):
        return newest
    schema = defs.get_schema(node.op_type, newest, domain)
    return int(schema.since_version) - 1 if schema.deprecated else newest


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
