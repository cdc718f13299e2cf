"""The kernels for memory-bound work become machine code on each family of GPUs."""

import pytest

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.ops.norms import group_norm
from fusewright.ops.scans import cumulative
from fusewright.runtime.device import CompiledPlan
from fusewright.target.chips import named_chip
from tests.support import ptxas
from tests.support.graph_runner import Sketch


@pytest.mark.parametrize("name", ["sm_75", "sm_90", "gfx942", "gfx1100"])
def test_it_compiles(name):
    s, chip = Sketch(DType.F16), named_chip(name)
    graph = s.graph(
        b.transpose(s.unfed(1001, 2048), (1, 0)),
        cumulative(Op.ADD, s.unfed(2, 1 << 20), 1),
        b.top_k(s.unfed(300, 8000), 50)[1],
        b.top_k(s.unfed(4, 4096, dtype=DType.F64), 4096)[1],
        group_norm(s.unfed(2, 4096, 320), 32, 1e-5, None, None, 2).value,
    )
    codes = CompiledPlan(passes.plan(graph, chip), chip).code
    kinds = {kernel.name.partition("_")[0] for kernel in codes}
    assert kinds == {"transpose", "scan", "selection", "reduction", "pointwise"}
    for code in codes.values() if name == "sm_90" else ():
        assert not ptxas.assemble(code.assembly, name).spills, code.name
