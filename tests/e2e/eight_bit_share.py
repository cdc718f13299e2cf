"""The share of a file's quantised multiply-adds that are in 8-bit instructions.

python -m tests.e2e.eight_bit_share [--models NAME...] [--forms FORM...] [--chips CHIP...]
"""

import argparse
import itertools

import onnx

from fusewright import passes
from fusewright.graph import nodes as g
from fusewright.kernel import ir
from fusewright.runtime.targets import find_target
from tests.models import quantized_models
from tests.support.onnx_runner import import_graph

CHIPS = "sm_89", "sm_90", "gfx942", "cpu"
FLOAT_PRODUCTS = {"Conv", "ConvTranspose", "MatMul", "Gemm"}
INTEGER_PRODUCTS = {"ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul", "QGemm"}


def quantized_products(model):
    """The names of the nodes whose two operands the file quantises."""
    nodes = model.graph.node
    for place, node in enumerate(nodes):
        node.name = f"node {place}"
    dequantized = {x.output[0] for x in nodes if x.op_type == "DequantizeLinear"}
    return {
        x.name
        for x in nodes
        if x.op_type in INTEGER_PRODUCTS
        or (x.op_type in FLOAT_PRODUCTS and dequantized.issuperset(x.input[:2]))
    }


def multiplies_bytes(kernel):
    found = set()
    for each in ir.walk(kernel.body):
        if isinstance(each, ir.Mma | ir.WgmmaBatch):
            found.add(each.atom.warp.operand.bits == 8)
        elif isinstance(each, ir.IntegerDot):
            found.add(True)
    return found == {True}


def share(model, feeds, chip):
    names = quantized_products(model)
    graph = import_graph(model, feeds)
    dots = (x for x in g.in_order(graph.roots) if isinstance(x, g.Reduce) and g.is_dot(x))
    work = [(x.origin, x.source.size) for x in dots if x.origin in names]
    assert {name for name, _ in work} == names
    plan = passes.plan(graph, find_target(chip).chip)
    taken = {name for x in plan.launches if multiplies_bytes(x.kernel) for name in x.origins}
    return sum(size for name, size in work if name in taken) / sum(size for _, size in work)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", default=[*quantized_models.MODELS])
    parser.add_argument("--forms", nargs="+", default=["qdq"], choices=quantized_models.FORMS)
    parser.add_argument("--chips", nargs="+", default=CHIPS)
    given = parser.parse_args()
    for name, form, chip in itertools.product(given.models, given.forms, given.chips):
        path, feeds = quantized_models.quantized(name, form)
        print(f"{name} {form} {chip}: {share(onnx.load(path), feeds, chip):.2%}", flush=True)
