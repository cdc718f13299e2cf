"""Ways to damage a small model. Each changes the ModelProto and its feeds where they lie."""

import numpy as np
from onnx import AttributeProto, TensorProto, defs, helper, numpy_helper

_INTEGERS = (0, -1, 1, 2, 3, -2, 7, -100, 1000, 2**31, 2**40, 2**63 - 1, -(2**63))
_FLOATS = (0.0, -1.0, 0.5, 1e30, 1e-30, np.inf, -np.inf, np.nan)
_TYPES = ("float32", "float16", "float64", "int64", "int32", "int8", "uint8", "uint64", "bool")


def damaged_bytes(rng, data):
    """The file cut short, or with a few bytes changed."""
    if rng.random() < 0.2:
        return data[: rng.randrange(len(data))]
    changed = bytearray(data)
    for _ in range(rng.choice((1, 1, 2))):
        changed[rng.randrange(len(data))] ^= rng.choice((1, 2, 4, 8, 16, 32, 64, 128, 255))
    return bytes(changed)


def _value_of_kind(rng, kind):
    count = rng.choice((1, 1, 2, 2, 3, 4))
    return {
        AttributeProto.FLOAT: rng.choice(_FLOATS),
        AttributeProto.STRING: rng.choice((b"", b"SAME_UPPER", b"none", b"\xff", b"ij,jk")),
        AttributeProto.INTS: rng.choices(_INTEGERS[: rng.choice((5, 99))], k=count),
        AttributeProto.FLOATS: rng.choices(_FLOATS, k=count),
        AttributeProto.TENSOR: numpy_helper.from_array(np.ones(count - 1, rng.choice(_TYPES))),
    }.get(kind, rng.choice(_INTEGERS))


def wrong_attribute(rng, model, feeds):
    node = rng.choice(model.graph.node)
    kinds = {each.name: each.type for each in node.attribute}
    if defs.has(node.op_type):
        kinds |= {n: int(a.type) for n, a in defs.get_schema(node.op_type).attributes.items()}
    name = rng.choice(sorted(kinds) or ["axis"])
    old = next((each for each in node.attribute if each.name == name), None)
    if old and old.ints and rng.random() < 0.6:
        old.ints[rng.randrange(len(old.ints))] = rng.choice(_INTEGERS)
        return
    if old:
        node.attribute.remove(old)
    if rng.random() < 0.9:
        kind = kinds.get(name) if rng.random() < 0.8 else rng.randrange(1, 8)
        node.attribute.append(helper.make_attribute(name, _value_of_kind(rng, kind)))


def _change_a_tensor(rng, model, feeds, change):
    graph = model.graph
    if not (tensors := [*(each for each in graph.input if each.name in feeds), *graph.initializer]):
        return
    chosen = rng.choice(tensors)
    with np.errstate(all="ignore"):
        if isinstance(chosen, TensorProto):
            value = np.asarray(change(numpy_helper.to_array(chosen)))
            chosen.CopyFrom(numpy_helper.from_array(value, chosen.name))
        else:
            value = feeds[chosen.name] = np.asarray(change(feeds[chosen.name]))
            code = helper.np_dtype_to_tensor_dtype(value.dtype)
            chosen.CopyFrom(helper.make_tensor_value_info(chosen.name, code, value.shape))
    for output in graph.output:
        output.ClearField("type")


def wrong_shape(rng, model, feeds):
    def change(value):
        shape = list(value.shape)
        at = rng.randrange(len(shape) + 1)
        shape[at : at + rng.choice((0, 1, 1, 9))] = rng.choice(([], [], [0], [1], [2], [5]))
        return np.resize(value, shape)

    _change_a_tensor(rng, model, feeds, change)


def wrong_type(rng, model, feeds):
    _change_a_tensor(rng, model, feeds, lambda value: value.astype(rng.choice(_TYPES)))


def wrong_value(rng, model, feeds):
    def change(value):
        value = value.copy()
        if 0 < value.size <= 16:
            numbers = _INTEGERS if value.dtype.kind in "iu" else _FLOATS
            value.flat[rng.randrange(value.size)] = np.array(rng.choice(numbers)).astype(
                value.dtype
            )
        return value

    _change_a_tensor(rng, model, feeds, change)


def wrong_wiring(rng, model, feeds):
    node = rng.choice(model.graph.node)
    names = rng.choice((node.input, node.input, node.output))
    at = rng.randrange(len(names) + 1)
    names[at : at + rng.choice((0, 1))] = rng.choice(([], [""], [rng.choice([*node.input, "z"])]))


def wrong_opset(rng, model, feeds):
    rng.choice(model.opset_import).version = rng.randrange(-1, 30)


CHANGES = (wrong_attribute, wrong_shape, wrong_type, wrong_value, wrong_wiring, wrong_opset)
