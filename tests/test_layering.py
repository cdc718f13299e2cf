"""Each part of the package imports only the parts below it."""

import ast
from pathlib import Path

import fusewright

ROOT = Path(fusewright.__file__).parent

# Lowest first. The parts in one row know nothing of each other.
LAYERS = [
    "errors interning control_groups forking",
    "dtypes index host_memory",
    "disk",
    "scalar extents tolerance workloads cache",
    "kernel",
    "target",
    "graph lang",
    "fusion routines",
    "frontend schedule",
    "runtime pipeline",
    "capacities signature stages tuning",
    "executable",
    "saved generation torch_backend",
    "program analysis",
    "onnx_backend cli",
    "__init__ __main__",
]
LEVELS = {part: level for level, row in enumerate(LAYERS) for part in row.split()}

# Parts that are lower, but none of its business.
HIDDEN = {
    "graph": "kernel target",
    "fusion": "kernel target lang",
    "frontend": "fusion",
    "runtime": "frontend",
    "schedule": "routines",
}

# The language's users launch kernels, and make operators of them, through its own names. A graph
# holds such a kernel without looking into it, and names its type.
EXCEPTIONS = {
    ("lang/launcher.py", "runtime"),
    ("lang/torch_operator.py", "runtime"),
    ("lang/operators.py", "frontend"),
    ("graph/nodes.py", "kernel"),
    ("graph/nodes.py", "target"),
}


def imports():
    """Each file with its part, and each module that it imports from the package, however late."""
    for path in sorted(ROOT.rglob("*.py")):
        file = path.relative_to(ROOT)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (prefix + each.name for each in node.names):
                    if name.startswith("fusewright."):
                        yield (
                            file.as_posix(),
                            file.parts[0].removesuffix(".py"),
                            name.split(".")[1:],
                        )


IMPORTS = list(imports())


def test_every_part_has_a_layer():
    assert {path.relative_to(ROOT).parts[0].removesuffix(".py") for path in ROOT.rglob("*.py")} == {
        *LEVELS
    }


def test_no_import_points_upwards():
    wrong = {
        (file, other)
        for file, part, (other, *_) in IMPORTS
        if other != part and other in LEVELS
        if LEVELS[other] >= LEVELS[part] or other in HIDDEN.get(part, "").split()
    }
    assert wrong == EXCEPTIONS


def test_schedules_see_only_the_chip():
    seen = {name[1] for _, part, name in IMPORTS if (part, name[0]) == ("schedule", "target")}
    assert seen == {"chip"}


def test_vendors_know_nothing_of_each_other():
    vendors = {"nvidia": "NVIDIA", "cuda": "NVIDIA", "amd": "AMD", "hip": "AMD"}
    for file, part, name in IMPORTS:
        folder = file.split("/")[1] if file.count("/") > 1 else None
        if part in ("target", "runtime") and folder and len(name) > 1 and name[1] in vendors:
            assert vendors.get(folder) == vendors[name[1]], file
