"""Writes the tables in docs/operators.md from the code: python -m tests.e2e.operator_table"""

import re
from pathlib import Path

from onnx import defs

from fusewright.frontend.onnx import operators
from fusewright.frontend.onnx.call import MICROSOFT, OPERATORS
from fusewright.frontend.onnx.functions import defined_by_function
from fusewright.frontend.onnx.support import NEWEST_OPSETS

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"

# A family is the module that holds the handlers. These have a plainer name, or share a row.
_FAMILIES = {
    "draws": "random numbers",
    "fused": "fused by ONNX Runtime",
    "group_query": "attention",
    "linear": "linear algebra",
    "multi_head": "attention",
    "qlinear": "quantisation",
    "quantization": "quantisation",
    "resize": "images",
    "reversal": "views",
    "rotary": "attention",
    "sampling": "images",
    "scatters": "scatters and scans",
    "selections": "sizes that depend on data",
}


def handled(domain):
    """Names by family. A user's own kernels are left out."""
    families = {}
    for (own, name), each in OPERATORS.items():
        package, _, module = getattr(each.handler, "func", each.handler).__module__.rpartition(".")
        if own == domain and package == operators.__name__:
            families.setdefault(_FAMILIES.get(module, module.replace("_", " ")), []).append(name)
    return families


def others():
    """The standard's other operators: those with function bodies, and the rest by domain."""
    bodies, refused = [], {}
    for each in defs.get_all_schemas():
        if (each.domain, each.name) in OPERATORS:
            continue
        if defined_by_function(each.domain, each.name, each.since_version):
            bodies.append(f"{each.domain}.{each.name}".lstrip("."))
        else:
            refused.setdefault(each.domain or "ai.onnx", []).append(each.name)
    return bodies, refused


def _table(heading, rows):
    lines = [f"| {label} | {', '.join(sorted(names))} |" for label, names in rows]
    return "\n".join([f"| {heading} | Operators |", "|---|---|", *lines])


def generated():
    bodies, refused = others()
    standard = [*sorted(handled("").items()), ("through the standard's function bodies", bodies)]
    return {
        "onnx": _table("Family", standard),
        MICROSOFT: _table("Family", sorted(handled(MICROSOFT).items())),
        "refused": _table("Domain", sorted(refused.items())),
    }


def is_newest_onnx():
    """Whether this onnx defines just the operators that the page is about."""
    return defs.onnx_opset_version() == NEWEST_OPSETS[""]


def updated(page):
    for name, table in generated().items():
        marker = f"<!-- {name}: written by tests/e2e/operator_table.py -->\n"
        page, count = re.subn(rf"{re.escape(marker)}(\|.*\n)*", f"{marker}{table}\n", page)
        assert count == 1, f"the page lacks {marker}"
    return page


if __name__ == "__main__":
    if not is_newest_onnx():
        raise SystemExit(f"this needs an onnx whose newest opset is {NEWEST_OPSETS['']}")
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
