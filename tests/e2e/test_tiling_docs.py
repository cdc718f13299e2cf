"""The code in the tutorial and in the references runs, and prints what they show."""

import re
import runpy
from pathlib import Path

import pytest

from fusewright import lang

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["kernel-tutorial.md", "layouts.md", "kernel-language.md"])
def test_the_code_of_a_page(page, tmp_path, capsys):
    def blocks(language):
        return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)

    script = tmp_path / "page.py"  # a kernel's source is read from its file
    script.write_text("\n".join(blocks("python")))
    assert "fl" in runpy.run_path(str(script))
    assert capsys.readouterr().out == "".join(blocks("text"))


def shown_names():
    """Those after `fl.` or `lang.`, and those that begin a piece of code on its own pages."""
    pages = {path.name: path.read_text() for path in DOCS.glob("*.md")}
    del pages["architecture.md"]
    prefixed = set(re.findall(r"\b(?:fl|lang)\.(\w+)", "\n".join(pages.values())))
    own = pages["kernel-language.md"] + pages["layouts.md"]
    bare = set(re.findall(r"`(\w+)[(`]", own))
    for family in re.findall(r"`(u?int)8` to `\1(?:64)`", own):
        prefixed |= {f"{family}{bits}" for bits in (8, 16, 32, 64)}
    if "their `fnuz` forms" in own:
        prefixed |= {f"{name.removesuffix('fn')}fnuz" for name in bare if name.startswith("float8")}
    return prefixed, bare


def test_the_language_exports_the_names_that_the_manual_shows():
    (prefixed, bare), exported = shown_names(), set(lang.__all__)
    assert prefixed - exported == set()
    assert exported - prefixed - bare == set()
    assert {name for name in dir(lang) if not name.startswith("_")} == exported
