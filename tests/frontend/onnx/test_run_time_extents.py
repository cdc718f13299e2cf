"""Operators whose shapes are awkward take run-time extents: one plan is right for every size."""

import numpy as np
import pytest

from fusewright.graph.nodes import TopK, Update, in_order
from tests.models.building import parsed
from tests.support import oracle
from tests.support.one_plan import OnePlan

SIZES = [(2, 14, 18), (1, 5, 7), (3, 10, 30), (1, 21, 8), (2, 6, 33)]
WIDTH = "s = Shape (x)  n = Gather (s, $3)  f = Cast <to = 1> (n)"
CASES = {
    "inexact_scales": 'y = Resize (x, "", $[1.0,1.0,0.6,1.7])',
    "antialiasing": """s = Shape <end = 2> (x)  z = Concat <axis = 0> (s, $[7,9])
        y = Resize <mode = "linear", antialias = 1> (x, "", "", z)""",
    "sizes_in_floats": """s = Shape (x)  f = Cast <to = 1> (s)  m = Mul (f, $[1.0,1.0,0.7,1.5])
        r = Floor (m)  z = Cast <to = 7> (r)  y = Resize <mode = "cubic"> (x, "", "", z)""",
    "scales_from_sizes": """s = Shape (x)  f = Cast <to = 1> (s)  m = Add (f, $[0.0,0.0,3.0,5.0])
        z = Div (m, f)  y = Resize <mode = "linear"> (x, "", z)""",
    "float_range": f"{WIDTH}  l = Mul (f, $0.25)  r = Range ($0.0, l, $0.25)  y = Add (x, r)",
    "last_of_a_range": f"""{WIDTH}  r = Range ($0, n, $1)  l = Gather (r, $[-1])
        y = Slice (x, $[0], l, $[3])""",
    "same_padding": 'y = Conv <auto_pad = "SAME_LOWER", strides = [2, 3]> (x, w)',
    "ceil_mode": """y = AveragePool <kernel_shape = [2, 3], strides = [2, 3], pads = [1, 1, 1, 1],
        ceil_mode = 1, count_include_pad = 1> (x)""",
    "transposed": 'y = ConvTranspose <auto_pad = "SAME_UPPER", strides = [2, 3]> (x, w)',
    "padding_to_a_multiple": """s = Shape <start = 3> (x)  m = Neg (s)  r = Mod (m, $[3])
        p = Concat <axis = 0> ($[0], r)  y = Pad (x, p, $0.5, $[3])""",
    "sampling": """t = Transpose <perm = [0, 2, 3, 1]> (x)  g = Slice (t, $[0], $[2], $[3])
        y = GridSample <padding_mode = "reflection", align_corners = 1> (x, g)""",
    "one_hot": f"{WIDTH}  y = OneHot ($[0,4,-1], n, $[0.0,1.0])",
    "running_total": "y = CumSum (x, $3)",
}
# `y[:, 1::2, LAST] = 1 + x[:, 1::2, LAST]`, as PyTorch's TorchScript exporter spells it.
ASSIGNMENT = """s = Shape (x)  n = Gather (s, $0)  h = Gather (s, $2)
    t = Transpose <perm = [0, 2, 1, 3]> (x)
    images = Range ($0, n, $1)  all = Range ($0, h, $1)
    rows = Slice (all, $[1], $[999], $[0], $[2])
    a = Reshape (images, $[-1,1,1])  b = Reshape (rows, $[-1,1])  ab = Add (a, b)
    abc = Add (ab, LAST)  box = Shape (abc)  i = Expand (a, box)  j = Expand (b, box)
    k = Expand (LAST, box)
    p = Unsqueeze (i, $[-1])  q = Unsqueeze (j, $[-1])  r = Unsqueeze (k, $[-1])
    tuples = Concat <axis = -1> (p, q, r)  old = GatherND (t, tuples)  new = Add (old, $1.0)
    y = ScatterND <reduction = "REDUCTION"> (t, tuples, new)"""


SORTS = {
    "sort": "s = Shape <start = 3> (x)  y, i = TopK (x, s)",
    "long_top_k": """r = Reshape (x, $[0,-1])  s = Shape <start = 1> (r)  k = Div (s, $[2])
        y, i = TopK <largest = 0> (r, k)""",
}


def check(body, **target):
    random = np.random.default_rng(0)
    weights = {"w": random.standard_normal((4, 4, 3, 4), np.float32)}
    model = parsed(f"(float[b, 4, h, v] x) => (float y) {{ {body} }}", **weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    plan = OnePlan(model, dict(zip("bhv", SIZES[0], strict=True)), **target)
    expected = oracle.loaded(model)
    for sizes in (dict(zip("bhv", each, strict=True)) for each in SIZES):
        feeds = {"x": random.standard_normal(plan.shapes(sizes)["x"], np.float32)}
        assert oracle.mismatch(plan.run(feeds, sizes), expected(feeds)) is None, sizes
    return plan


@pytest.mark.parametrize("name", CASES)
def test_one_plan_is_right_for_every_size(name):
    check(CASES[name])


@pytest.mark.parametrize("name", SORTS)
def test_a_sort_runs_at_its_live_size(name, target):
    launches = check(SORTS[name], **target).compiled.plan.launches
    assert {x.kernel.name for x in launches if x.blocks} >= {"sort_runs", "merge_runs"}


@pytest.mark.parametrize(
    ("last", "reduction"), [("$[-1]", "none"), ("$[3,1]", "add"), ("$[0,3,1]", "none")]
)
def test_a_slice_assignment_is_one_pass_that_sorts_nothing(last, reduction, target):
    plan = check(ASSIGNMENT.replace("LAST", last).replace("REDUCTION", reduction), **target)
    assert not any(isinstance(node, TopK | Update) for node in in_order(plan.graph.roots))
    assert len(plan.compiled.plan.launches) <= (2 if last.count(",") > 1 else 1)
