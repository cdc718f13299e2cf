"""One plan with run-time extents, with no session that could make another."""

from fusewright import passes
from fusewright.core.extents import Assumptions, assuming
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.runtime.device import CompiledPlan
from fusewright.runtime.targets import find_target


class OnePlan:
    """For the model's named dimensions, which are likely to have these `sizes`."""

    def __init__(self, model, sizes, target="cpu", simulate=False):
        imported, found = OnnxModel(model), find_target(target, simulate=simulate)
        self.assumed = Assumptions(sizes)
        self.inputs = [each for each in imported.inputs if not each.optional]
        with assuming(self.assumed):
            extents = {name: self.assumed.dimension(name, 1, 1 << 16) for name in sizes}
            self.graph = imported.graph(self.shapes(extents))
            self.compiled = CompiledPlan(passes.plan(self.graph, found.chip), found.chip)
        self.loaded = found.open().load(self.compiled)

    def shapes(self, sizes):
        return {x.name: tuple(sizes.get(n, n) for n in x.shape) for x in self.inputs}

    def objections(self, sizes):
        return [str(each) for each in self.assumed.made if not each.holds_for(sizes)]

    def run(self, feeds, sizes):
        assert not self.objections(sizes), sizes
        return self.loaded.run(feeds, self.compiled.at(sizes))
