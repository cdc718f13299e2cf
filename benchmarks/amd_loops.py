"""The inner loops of AMD kernels, ours beside Triton's. It only compiles them."""

import argparse
import re
from collections import Counter
from dataclasses import replace

import checkout  # noqa: F401

from fusewright import passes
from fusewright.lang import CopyAtom
from fusewright.target.amd.chips import ARCHITECTURES
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from tests.models.amd_kernels import GROUP, HEAD, KERNELS, SIZE, main_code
from tests.support.amd_code import resources
from tests.support.amd_loops import access_bytes, inner_loop

UNIT = 16 * 16 * 16  # multiply-adds
COLUMNS = (
    *("Work", "For an LDS read", "For a wait", "For a barrier", "LDS reads", "Global loads"),
    *("LDS writes", "Other vector", "Registers", "LDS KiB", "Waves"),
)


def peer_code(name, chip):
    import amd_peers

    match name:
        case "gemm" | "gemm_turned":
            return amd_peers.gemm_code(chip, SIZE, "fp16", name == "gemm_turned")
        case "gemm_int8":
            return amd_peers.gemm_code(chip, SIZE, "i8", False)
        case "attention":
            return amd_peers.attention_code(chip, SIZE, HEAD)
    return amd_peers.experts_code(chip, SIZE, GROUP if name == "experts_int4" else 0)


def direct_code(chip):
    """The GEMM by copies straight to LDS, in the largest square tile of which two stages fit."""

    def pick(options):
        square = next(
            x for x in options if x.shape.rows == x.shape.columns == 128 and x.splits == 1
        )
        return replace(square, copies=(CopyAtom.ASYNC,) * 2, stages=2, resident_blocks=1)

    plan = passes.plan(KERNELS["gemm"](), chip, lambda x: {n: pick(each) for n, each in x.items()})
    (code,) = generate([plan.launches[0].kernel], chip)
    return code.assembly


def accesses(lines):
    """How many of each width in bits. A `t` marks those that transpose, and a `d` direct ones."""
    kinds = Counter(
        f"{8 * access_bytes(x)}{'t' * ('_tr' in x)}{'d' * bool(re.search(r'[ _]lds', x))}"
        for x in lines
    )
    return " + ".join(f"{count}x{kind}" for kind, count in kinds.most_common()) or "0"


def figures(assembly, lds=None):
    """One for each of `COLUMNS`."""
    if lds is not None:
        assembly = re.sub(r"(\.group_segment_fixed_size:) +0", rf"\1 {lds}", assembly)
    loop, used = inner_loop(assembly), resources(assembly)
    work = loop.products // UNIT
    shares = (work / max(len(each), 1) for each in (loop.lds_reads, loop.waits, loop.barriers))
    return (
        work,
        *(f"{each:.{int(each < 20)}f}" for each in shares),
        *map(accesses, (loop.lds_reads, loop.global_loads, loop.lds_writes)),
        len(loop.other_vector),
        f"{used.vgprs + used.agprs}" + f", {used.spills} spilled" * bool(used.spills),
        round(used.lds / 1024),
        used.occupancy,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chips", nargs="+", choices=ARCHITECTURES, default=["gfx942", "gfx950"])
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=KERNELS)
    parser.add_argument("--triton", action="store_true", help="only for gfx942 and gfx950")
    arguments = parser.parse_args()
    for chip in arguments.chips:
        print(f"\n| `{chip}` | | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 2)}|")
        for name in arguments.kernels:
            rows = {"ours": figures(main_code(KERNELS[name](), named_chip(chip)).assembly)}
            if arguments.triton:
                rows["Triton"] = figures(*peer_code(name, chip))
            if (chip, name) == ("gfx942", "gemm"):
                rows["ours, direct"] = figures(direct_code(named_chip(chip)))
            for number, (who, cells) in enumerate(rows.items()):
                label = "" if number else f"`{name}`"
                print(f"| {label} | {who} | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
