"""Each part of the package imports only the parts below it, and no files import in a circle."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

import fusewright
from fusewright import lang

ROOT = Path(fusewright.__file__).parent

# Lowest first.
LAYERS = [
    *("errors", "core", "kernel", "target", "simulator", "language", "graph", "ops", "fusion"),
    *("schedule", "plan", "passes", "runtime", "frontend", "session", "lang", "onnx_backend"),
    *("calibration", "torch_backend", "llm", "tools", "__init__", "__main__"),
]

# Parts that are lower, but none of its business.
HIDDEN = {
    "fusion": "kernel target simulator language",
    "frontend": "fusion schedule plan runtime",
    "schedule": "ops simulator",
}

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.rglob("*.py"))
}
TREES = {module: ast.parse(path.read_text()) for module, path in SOURCES.items()}


def imported(tree):
    """The package's modules that a file imports, however late."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + each.name for each in node.names):
                if name.startswith("fusewright."):
                    name = name.removeprefix("fusewright.")
                    yield name if name in SOURCES else name.rpartition(".")[0] or "__init__"


IMPORTS = {module: set(imported(tree)) for module, tree in TREES.items()}
EDGES = [(module, other) for module, others in IMPORTS.items() for other in others]


def part(module):
    return module.partition(".")[0]


def test_every_part_has_a_layer():
    assert set(map(part, SOURCES)) == set(LAYERS)


def test_no_import_points_upwards():
    for module, other in EDGES:
        assert LAYERS.index(part(other)) <= LAYERS.index(part(module)), (module, other)
        assert part(other) not in HIDDEN.get(part(module), "").split(), (module, other)


def test_no_files_import_in_a_circle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(SOURCES)


def test_no_class_name_is_defined_twice():
    names = Counter(
        node.name
        for tree in TREES.values()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_schedules_see_only_the_chip():
    seen = {
        other for module, other in EDGES if (part(module), part(other)) == ("schedule", "target")
    }
    assert seen == {"target.chip"}


def test_schedules_use_only_the_public_language():
    """They reach the kernel IR through it alone. The atoms are a part of the chip's table."""
    for module in (each for each in SOURCES if part(each) == "schedule"):
        below = {other for other in IMPORTS[module] if part(other) in ("language", "kernel")}
        assert below <= {"language", "kernel.atom"}, module
        for node in ast.walk(TREES[module]):
            if isinstance(node, ast.ImportFrom):
                assert node.module != "fusewright.language", module
                assert all(a.asname == "lang" for a in node.names if a.name == "language"), module
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "lang":
                assert node.attr in lang.__all__, (module, node.attr)


def test_vendors_know_nothing_of_each_other():
    vendors = {"nvidia": "NVIDIA", "cuda": "NVIDIA", "amd": "AMD", "hip": "AMD"}
    for module, other in EDGES:
        own, others = (re.match(r"(?:target|runtime)\.(\w+)\.", each) for each in (module, other))
        if own and others and others[1] in vendors:
            assert vendors.get(own[1]) == vendors[others[1]], module
