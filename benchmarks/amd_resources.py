"""Registers, LDS and occupancy of AMD kernels, ours beside IREE's. It only compiles them."""

import argparse
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import checkout  # noqa: F401

from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from tests.models import workloads
from tests.support.amd_code import metadata, resources
from tests.support.graph_runner import Sketch, generic_launch, only_launch
from tests.support.planning_only import weightless

MATVEC = 1, 14336, 4096
PRODUCTS = MATVEC, (4096, 4096, 4096)
CHIPS = "gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250"
COLUMNS = "Threads", "Vector registers", "Scalar registers", "Spills", "LDS bytes", "Occupancy"

_MLIR = """
!a = tensor<{m}x{k}xf16>
!w = tensor<{w}xf16>
!sums = tensor<{m}x{n}xf32>
!y = tensor<{m}x{n}xf16>
func.func @main(%a: !a, %w: !w) -> !y {{
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : !sums
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !sums) -> !sums
  %sums = linalg.matmul indexing_maps = [
      affine_map<(m, n, k) -> (m, k)>,
      affine_map<(m, n, k) -> ({w_axes})>,
      affine_map<(m, n, k) -> (m, n)>]
    ins(%a, %w : !a, !w) outs(%zeros : !sums) -> !sums
  %y = arith.truncf %sums : !sums to !y
  return %y : !y
}}
"""


def product(m, n, k):
    """A matvec's weights are stored with the reduction axis last, and a GEMM's with it first."""
    s = Sketch(DType.F16)
    a = s.unfed(m, k)
    return s.graph(b.matmul(a, b.transpose(s.unfed(n, k), [1, 0]) if m == 1 else s.unfed(k, n)))


def product_as_mlir(m, n, k):
    w, w_axes = (f"{n}x{k}", "n, k") if m == 1 else (f"{k}x{n}", "k, n")
    return _MLIR.format(m=m, n=n, k=k, w=w, w_axes=w_axes)


def our_code(graph, chip, launch=only_launch):
    (code,) = generate([launch(graph, chip).kernel], chip)
    return code.binary


def iree_code(compiler, source, chip):
    with tempfile.TemporaryDirectory() as folder:
        options = [
            "--iree-hal-target-device=hip",
            f"--iree-rocm-target={chip.name}",
            f"--iree-hal-dump-executable-binaries-to={folder}",
            f"-o={folder}/module.vmfb",
        ]
        subprocess.run([compiler, "-", *options], input=source, text=True, check=True)
        (path,) = Path(folder).glob("*.hsaco")
        return path.read_bytes()


def figures(binary, chip):
    """One for each of `COLUMNS`."""
    used, (kernel,) = resources(binary), metadata(binary)["amdhsa.kernels"]
    if kernel[".wavefront_size"] != chip.lanes:
        raise SystemExit(f"{kernel['.name']} has another wave size, so occupancy would not compare")
    threads = kernel[".max_flat_workgroup_size"]
    return threads, used.vgprs + used.agprs, used.sgprs, used.spills, used.lds, used.occupancy


def print_table(title, columns, rows):
    print(f"\n{title}\n\n| Chip | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for chip, variants in rows:
        cells = (" / ".join(map(str, cell)) for cell in zip(*variants, strict=True))
        print(f"| `{chip.name}` | {' | '.join(cells)} |", flush=True)


def compare(compiler, chips):
    for sizes in PRODUCTS:
        graph, source, rows = product(*sizes), product_as_mlir(*sizes), []
        for chip in chips:
            both = our_code(graph, chip), iree_code(compiler, source, chip)
            rows.append((chip, [figures(each, chip) for each in both]))
        print_table(f"{'x'.join(map(str, sizes))}, Fusewright / IREE", COLUMNS, rows)


def show_constant_weights(chips):
    graph = weightless(workloads.matvec, *MATVEC[1:])
    rows = [(chip, [figures(our_code(graph, chip), chip)]) for chip in chips]
    print_table("The matvec with constant weights", COLUMNS, rows)


def show_expansion(chips):
    rows = []
    for chip in chips:
        chained = replace(chip, packed_dots=())
        # With registers as wide as a load's f32 products, each element gets its own accumulator.
        unchained = replace(chained, arithmetic_bytes=2 * chip.vector_bytes)
        forms = chip, chained, unchained
        used = [resources(our_code(product(*MATVEC), each, generic_launch)) for each in forms]
        rows.append((chip, [(each.vgprs + each.agprs, each.occupancy) for each in used]))
    title = "The generic reduction as compiled / chained without packed dots / not chained"
    print_table(title, ("Vector registers", "Occupancy"), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("iree_compile", nargs="?", help="its path; without it, IREE is left out")
    compiler, chips = parser.parse_args().iree_compile, [*map(named_chip, CHIPS)]
    if compiler:
        compare(compiler, chips)
    show_constant_weights(chips)
    show_expansion(chips)


if __name__ == "__main__":
    main()
