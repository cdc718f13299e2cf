"""`program.inputs` and `program.outputs`."""

import numpy as np
import pytest

import fusewright as fw
from fusewright import passes
from tests.models.building import parsed
from tests.models.dynamic_models import decoder, encoder


def listed(tensors):
    return {each.name: (each.dtype, each.shape) for each in tensors}


def undeclared(text, **weights):
    model = parsed(text, **weights)
    for output in model.graph.output:
        output.ClearField("type")
    return model


def simulated(model, **options):
    return fw.compile(model, "sm_90", simulate=True, **options)


def test_names_types_and_shapes_are_the_model_s():
    program = simulated(decoder())
    assert listed(program.inputs) == {
        "ids": (np.int64, ("batch", "length")),
        "past_keys": (np.float32, ("batch", 2, "past", 32)),
        "past_values": (np.float32, ("batch", 2, "past", 32)),
    }
    assert listed(program.outputs) == {
        "y": (np.float32, ("batch", "length", 64)),
        "keys": (np.float32, ("batch", 2, "total", 32)),
        "values": (np.float32, ("batch", 2, "total", 32)),
    }


@pytest.mark.parametrize("shape", [(2, 5), (1, (3, 9)), (2, None)])
def test_pins_and_ranges_show_in_a_loaded_program_too(shape, tmp_path, monkeypatch):
    program = fw.compile(encoder(), "cpu", shapes={"ids": shape})
    program.save(tmp_path / "saved.fw")
    monkeypatch.delattr(passes, "plan")
    shape = (shape[0], shape[1] or "length")
    for each in (program, fw.load(tmp_path / "saved.fw")):
        assert [x.shape for x in each.inputs] == [shape, shape]
        assert [x.shape for x in each.outputs] == [(*shape, 64), (shape[0], 1, 64)]


def test_outputs_that_are_not_declared_are_inferred():
    body = """y = Conv <strides = [2]> (x, w)  z = ArgMax <axis = 1> (x)
        head = Slice (x, $[0], $[5], $[2])  found = NonZero (x)"""
    text = f"(float[n, 3, t] x) => (float y, float z, float head, float found) {{ {body} }}"
    model = undeclared(text, w=np.ones((4, 3, 2), np.float32))
    assert listed(simulated(model).outputs) == {
        "y": (np.float32, ("n", 4, None)),
        "z": (np.int64, ("n", 1, "t")),
        "head": (np.float32, ("n", 3, None)),
        "found": (np.int64, (3, None)),
    }
    pinned = simulated(model, shapes={"x": (2, 3, 9)})
    assert [x.shape for x in pinned.outputs] == [(2, 4, 4), (2, 1, 9), (2, 3, 5), (3, None)]


def test_what_is_unknown_is_none_and_a_weight_is_no_input():
    model = undeclared(
        "(float[?] x, float[2] w) => (float y) { y = Add (x, w) }", w=np.ones(2, "f")
    )
    assert listed(simulated(model).inputs) == {"x": (np.float32, (None,))}
    model.graph.input[0].type.tensor_type.ClearField("shape")
    program = simulated(model)
    assert program.inputs[0].shape is None
    assert listed(program.outputs) == {"y": (np.float32, None)}
