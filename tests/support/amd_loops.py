"""Finds the inner loop of any compiler's AMD assembly, and counts what one wave does in a trip."""

import functools
import re
from dataclasses import dataclass

from tests.support.amd_code import instructions

_MATRIX = re.compile(r"v_(?:mfma|wmma)_(?:scale_)?\w+?_(\d+)x(\d+)x(\d+)")
_DWORDS = re.compile(r"dword(?:x(\d))?")


@dataclass(frozen=True)
class InnerLoop:
    lines: list[str]

    def matching(self, pattern: str) -> list[str]:
        return [each for each in self.lines if re.match(pattern, each)]

    @property
    def products(self) -> int:
        """Multiply-adds of its matrix instructions."""
        found = filter(None, map(_MATRIX.match, self.lines))
        return sum(int(each[1]) * int(each[2]) * int(each[3]) for each in found)

    @property
    def lds_reads(self) -> list[str]:
        return self.matching(r"ds_(read|load)")

    @property
    def lds_writes(self) -> list[str]:
        return self.matching(r"ds_(write|store)")

    @property
    def global_loads(self) -> list[str]:
        return self.matching(r"(global|buffer|flat)_load")

    @property
    def barriers(self) -> list[str]:
        return self.matching(r"s_barrier(_wait|$)")

    @property
    def waits(self) -> list[str]:
        return self.matching(r"s_waitcnt|s_wait_\w+cnt")

    @property
    def full_waits(self) -> list[str]:
        """Those that leave no access to LDS, or none to global memory, in flight."""
        return [each for each in self.waits if re.search(r"cnt\(0\)|cnt 0x0$", each)]

    @property
    def accumulator_moves(self) -> list[str]:
        return self.matching(r"v_accvgpr")

    @property
    def other_vector(self) -> list[str]:
        return self.matching(r"v_(?!mfma|wmma)")


def access_bytes(instruction: str) -> int:
    """What a load or a store moves for each lane."""
    name = instruction.split()[0]
    if words := _DWORDS.search(name):
        return 4 * int(words[1] or 1)
    if bits := re.search(r"_[bui](\d+)", name):
        return int(bits[1]) // 8 * (2 if re.search(r"(read|write|load_|store_)2", name) else 1)
    return 1 if "byte" in name else 2


def inner_loop(assembly: str) -> InnerLoop:
    """A trip round the innermost loop that has the most matrix work.

    Where it branches, as at an edge, the trip takes the shortest way that still has all the loop's
    matrix instructions and copies.
    """
    blocks = _blocks(assembly)
    headers = _headers(blocks)
    return max(filter(None, (_trip(blocks, headers, each) for each in headers)), key=_worth)


def _worth(loop):
    copies = len(loop.global_loads) + len(loop.lds_writes) + len(loop.barriers)
    return loop.products, copies, -len(loop.lines)


def _blocks(assembly):
    """Each basic block's instructions, and the numbers of those that it may lead to."""
    texts = [*filter(None, re.split(r"^(?=\.LBB\w+:)|^(\ts_c?branch.*\n)", assembly, flags=re.M))]
    numbers = {text.split(":")[0]: n for n, text in enumerate(texts) if text.startswith(".LBB")}
    blocks = []
    for number, text in enumerate(texts):
        targets = [numbers[each] for each in re.findall(r"\ts_c?branch\w* (\.LBB\w+)", text)]
        falls = not re.search(r"\ts_branch|\ts_endpgm", text)
        blocks.append((instructions(text), targets + [number + 1] * falls))
    return blocks


def _headers(blocks):
    seen, found = set(), set()

    def visit(number, way):
        seen.add(number)
        for target in blocks[number][1]:
            if target in way:
                found.add(target)
            elif target not in seen:
                visit(target, way | {target})

    visit(0, {0})
    return found


def _trip(blocks, headers, header):
    @functools.cache
    def onwards(number):
        lines, targets = blocks[number]
        rests = [onwards(each) for each in targets if each not in headers]
        rests += [InnerLoop([])] * (header in targets)
        rest = max(filter(None, rests), key=_worth, default=None)
        return rest and InnerLoop(lines + rest.lines)

    return onwards(header)
