"""What is stored for a large product or convolution to read, since tiles travel best as loads."""

from __future__ import annotations

from fusewright.core.extents import likely
from fusewright.core.index import ZERO
from fusewright.core.strides import terms_of
from fusewright.fusion import cuts
from fusewright.fusion import expr as e
from fusewright.fusion.buffer import Buffer, Role
from fusewright.fusion.contraction import is_constant
from fusewright.fusion.convolutions import is_dense, patches_of, unpadded
from fusewright.fusion.cost import FEW_ROWS, operations
from fusewright.fusion.inlining import Inliner
from fusewright.graph import nodes as g
from fusewright.graph.gathers import reorders_columns
from fusewright.ops.codes import codes_under

LARGE = 16  # times a launch's cost: the terms of a product that pay for one more kernel
_ON_A_GPU = 4  # the same, where each block of a product would quantise its operand
_MANY_PIXELS = 64
_FEW_OPERATIONS = 4


class ProductInputs:
    def __init__(self, inliner: Inliner, launch_cost: int, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._inliner, self._launch_cost, self._least = inliner, launch_cost, LARGE * launch_cost

    def objection(self, node: g.Node) -> tuple[g.Node, str] | None:
        """An operand that should be stored before a product uses it, and why."""
        if image := self._computed_image(node):
            return image, "a convolution would compute it for each tap"
        if weights := self._rearranged_weights(node):
            return weights, "a convolution would gather these weights"
        if self._reorders_codes(node):
            return node.operands[0], "a gather would take a matrix product apart"
        if vector := self._gathered_vector(node):
            return vector, "each row of a product would gather it"
        if codes := self._computed_codes(node):
            return codes, "a product would quantise it, tile by tile"
        return self._awkward_operand(node)

    def _reorders_codes(self, node: g.Node) -> bool:
        """Whether a gather takes all of a product's results, whose packed rows lie in tiles."""
        if not reorders_columns(node) or node.operands[0] in self._inliner.stored:
            return False
        loops = map(self._inliner.order.__getitem__, self._inliner.loop_origins(node.operands[0]))
        dots = (x for x in loops if isinstance(x, g.Reduce) and g.is_dot(x) and not _is_square(x))
        return node.size * FEW_ROWS >= node.operands[0].size and any(dots)

    def _gathered_vector(self, node: g.Node) -> g.Node | None:
        """A factor whose columns are looked up one by one, as an activation order has them."""
        if not (isinstance(node, g.Reduce) and g.is_dot(node)):
            return None
        for read in cuts.broadcasts(self._inliner, node):
            vector = read.source
            while isinstance(vector, g.Read) and vector not in self._inliner.stored:
                if reorders_columns(vector) and read.size > FEW_ROWS * vector.size:
                    return vector
                vector = vector.source
        return None

    def large_patches(self, node: g.Node) -> g.Read | None:
        patches = patches_of(node)
        is_large = patches and patches.size > self._least
        return patches if patches and is_large and is_dense(patches) else None

    def _rearranged_weights(self, node: g.Node) -> g.Node | None:
        """Those that arrive at run time, and that a transposed convolution takes apart."""
        if not (isinstance(node, g.Reduce) and (patches := self.large_patches(node))):
            return None
        sources = (x.source for x in cuts.broadcasts(self._inliner, node) if x is not patches)
        for view in (each for each in sources if isinstance(each, g.Read)):
            is_permuted = {*view.coordinates} <= {ZERO, *(axis.index for axis in view.axes)}
            if not (
                is_permuted or view in self._inliner.stored or is_constant(self._inliner.use(view))
            ):
                return view
        return None

    def _computed_image(self, node: g.Node) -> g.Node | None:
        """A large convolution's input, unless that is a load, or one of a narrower type."""
        if not ((patches := patches_of(node)) and patches.size > self._least):
            return None
        image = unpadded(patches.source)
        value = self._inliner.use(image)
        if not is_dense(patches):  # a GPU stages each element once, and a CPU can afford a little
            return image if not self._on_gpu and operations(value) > _FEW_OPERATIONS else None
        loads = [n for n in e.walk(value) if isinstance(n, e.Element) and n.free == value.free]
        is_widened = len(loads) == 1 and loads[0].dtype.bits < image.dtype.bits
        return None if isinstance(value, e.Element | e.Const) or is_widened else image

    def repeats_a_product(self, node: g.Node) -> bool:
        """A gate for each channel, say, which each of an image's pixels would work out again."""
        loops = [self._inliner.order[origin] for origin in self._inliner.loop_origins(node)]
        depths = [x.source.shape[-1] for x in loops if isinstance(x, g.Reduce) and g.is_dot(x)]
        if not depths or len(depths) < len(loops):
            return False
        if any(each.operands[0].size >= node.size or _is_square(each) for each in loops):
            return False  # a norm's, whose kernel has the whole row at hand
        is_large = node.size * sum(depths) > self._launch_cost
        return is_large and node.size > _MANY_PIXELS * max(x.size for x in loops) > max(depths)

    def _computed_codes(self, node: g.Node) -> g.Node | None:
        """A large product's codes, if they take more to make than a load and a change of sign."""
        if not (isinstance(node, g.Reduce) and g.is_dot(node)) or node in self._inliner.attentions:
            return None
        least = _ON_A_GPU * self._launch_cost if self._on_gpu else self._least
        if not node.source.size > least or patches_of(node):
            return None
        inliner, reads = self._inliner, [*cuts.broadcasts(self._inliner, node)]
        for read in reads:
            is_reused = self._on_gpu or _is_tiled(read, [x for x in reads if x is not read], node)
            codes = codes_under(read) if is_reused else None
            value = codes and codes in inliner.cone(read) and inliner.use(codes)
            if value and _is_requantized(value):
                return codes
        return None

    def _awkward_operand(self, node: g.Node) -> tuple[g.Node, str] | None:
        """A large product's factor that no copy could bring in whole vectors."""
        if not (isinstance(node, g.Reduce) and g.is_dot(node)) or node in self._inliner.attentions:
            return None
        if not node.source.size > self._least or patches_of(node):
            return None
        values = {x: self._inliner.use(x.source) for x in cuts.broadcasts(self._inliner, node)}
        if sum(bool(e.lookups(each)) for each in values.values()) > 1:
            return None  # the rows of a grouped product are gathered where they are used
        for read, value in values.items():
            if not _is_tiled(read, [each for each in values if each is not read], node):
                continue
            if _is_scattered(value):
                return read.source, "a product would gather it, tile by tile"
            if _is_combined(value) and not self._inliner.loop_origins(read):
                return read.source, "a product would compute it from several tensors, tile by tile"
        return None


def _is_tiled(factor: g.Read, others: list[g.Read], dot: g.Reduce) -> bool:
    """Not so a matvec's vector, nor a decoding step's queries, which are read about once."""
    if not factor.source.size > FEW_ROWS * dot.source.shape[-1]:
        return False
    is_shared = all(each.size > FEW_ROWS * each.source.size for each in others)
    return is_shared and not factor.size < FEW_ROWS * factor.source.size


def _is_scattered(value: e.Expr) -> bool:
    """Whether it is a view of an input with no two neighbours. Other tensors get a layout."""
    if not (isinstance(value, e.Element) and isinstance(value.tensor, Buffer)) or value.children:
        return False
    strides = (abs(likely(stride.extent)) for core, stride in terms_of(value.offset) if core.free)
    return value.tensor.role is Role.INPUT and min(strides, default=1) > 1


def _is_combined(value: e.Expr) -> bool:
    """Whether it is made of several tensors that vary from run to run, none of which is codes."""
    nodes = e.walk(value, enter=lambda node: isinstance(node, e.Apply))
    loads = [each for each in nodes if isinstance(each, e.Element)]
    is_wide = all(x.dtype.is_float and x.dtype.bits >= value.dtype.bits for x in loads)
    return is_wide and sum(not each.tensor.is_constant for each in loads) > 1


def _is_requantized(codes: e.Expr) -> bool:
    """Not so those that are only unpacked, which travel best as they lie."""
    is_made = len(e.tensors(codes)) > 1 or any(each.dtype.is_float for each in e.walk(codes))
    return is_made and not is_constant(codes) and operations(codes) > _FEW_OPERATIONS


def _is_square(total: g.Node) -> bool:
    return len({*map(g.underlying, g.underlying(total.operands[0]).operands)}) == 1
