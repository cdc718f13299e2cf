"""What cutting a model does to its matrices and its kernels."""

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.fusion.groups import Group
from fusewright.graph import builder as b
from fusewright.graph.reference import evaluate
from fusewright.llm.blocks.linear import Linear
from fusewright.llm.checkpoint.packed import PackedMatrix
from fusewright.ops.collectives import all_reduce
from fusewright.ops.packed import Encoding, Table
from tests.support.graph_runner import Sketch, groups


def test_a_cut_may_fall_within_a_quantised_group():
    sketch, spans = Sketch(), [range(96), range(96, 288), range(288, 384)]
    arrays = sketch.rng.integers(256, size=(8, 192), dtype=np.uint8), sketch.normal(8, 3)
    matrix = PackedMatrix((8, 384), Encoding(4, 8, (Table(DType.F32, 128),)), lambda: arrays)
    whole, x = Linear(matrix, sketch.normal(8)), sketch.input(2, 384)
    parts = [whole.columns(each) for each in spans]
    assert [each.matrix.shape[-1] for each in parts] == [128, 384, 128]
    results = (
        part(b.slice_axis(x, 1, s.start, s.stop)) for part, s in zip(parts, spans, strict=True)
    )
    want, *got = evaluate(sketch.graph(whole(x), *results), sketch.feeds).values()
    np.testing.assert_allclose(sum(got), want, rtol=1e-5, atol=1e-4)


def test_layers_that_add_collectives_to_a_residual_share_their_kernels():
    def kernels(layers):
        sketch = Sketch()
        x = sketch.input(1, 256)
        for _ in range(layers):
            x += all_reduce(b.matmul(x, sketch.weights(256, 256)))
        return {each.algorithm.nest for each in groups(sketch.graph(x)) if isinstance(each, Group)}

    assert len(kernels(12)) == len(kernels(6))
