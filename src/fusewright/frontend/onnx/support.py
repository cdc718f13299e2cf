"""Which operators of a model cannot be compiled, at any depth of subgraphs and functions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx import ModelProto, NodeProto, defs

from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontend.onnx.call import MICROSOFT
from fusewright.frontend.onnx.functions import Functions, defined_by_function
from fusewright.frontend.onnx.nodes import Opsets, domain_name, opsets_of, origin_of
from fusewright.frontend.onnx.operators import OPERATORS
from fusewright.frontend.onnx.operators.draws import RANDOM_OPERATORS

OLDEST_OPSET = 7
NEWEST_OPSETS = {"": 29, MICROSOFT: 1}

_NAMES_SHOWN = 8  # for each unsupported operator


def operator_nodes(
    model: ModelProto, within: NodeProto | None = None
) -> Iterator[tuple[NodeProto, Opsets]]:
    """Every node but calls of the model's functions, whose own nodes come once in their place."""
    functions, entered = Functions(model.functions), set()
    pending = [(model.graph.node if within is None else [within], opsets_of(model.opset_import))]
    for nodes, opsets in pending:
        for node in nodes:
            pending += ((each.g.node, opsets) for each in node.attribute if each.HasField("g"))
            if not (function := functions.local(node)):
                yield node, opsets
            elif id(function) not in entered:
                entered.add(id(function))
                pending.append((function.node, opsets | opsets_of(function.opset_import)))


def unsupported_operators(model: ModelProto) -> dict[str, list[str]]:
    """Their nodes, by their names."""
    missing: dict[str, list[str]] = {}
    for node, opsets in operator_nodes(model):
        domain, origin = domain_name(node.domain), origin_of(node)
        name, opset = f"{domain}.{node.op_type}" if domain else node.op_type, opsets.get(domain)
        has_handler = (domain, node.op_type) in OPERATORS
        if not has_handler and not defined_by_function(domain, node.op_type, opset or 0):
            missing.setdefault(name, []).append(origin)
        elif opset is None:
            raise ModelError(f"node {origin!r} is a {name}, but the model imports no opset for it")
        elif opset > NEWEST_OPSETS.get(domain, opset):
            raise UnsupportedError(
                f"opset {opset} of {domain or 'ONNX'} is too new; "
                f"export the model with opset {NEWEST_OPSETS[domain]} or lower"
            )
        elif not domain and opset < OLDEST_OPSET and not _unchanged_in_oldest_opset(name, opset):
            missing.setdefault(f"{name} before opset {OLDEST_OPSET}", []).append(origin)
        elif name in ("Loop", "Scan"):  # every step would draw the same numbers
            for inner, _ in operator_nodes(model, node):
                if inner.op_type in RANDOM_OPERATORS and not domain_name(inner.domain):
                    missing.setdefault(f"{inner.op_type} in a {name}", []).append(origin_of(inner))
    return missing


def check_operators(model: ModelProto) -> None:
    if missing := unsupported_operators(model):
        lines = [f"  {name}: {_some(origins)}" for name, origins in sorted(missing.items())]
        raise UnsupportedError("\n".join(["these operators are not supported:", *lines]))


def _unchanged_in_oldest_opset(op_type: str, opset: int) -> bool:
    try:
        return bool(defs.get_schema(op_type, OLDEST_OPSET).since_version <= opset)
    except defs.SchemaError:
        return False


def _some(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + (f" and {more} more" if more > 0 else "")
