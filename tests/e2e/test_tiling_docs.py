"""The code in the tutorial and in the references runs, and prints what they show."""

import re
import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["kernel-tutorial.md", "layouts.md", "kernel-language.md"])
def test_the_code_of_a_page(page, tmp_path, capsys):
    def blocks(language):
        return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)

    script = tmp_path / "page.py"  # a kernel's source is read from its file
    script.write_text("\n".join(blocks("python")))
    assert "fl" in runpy.run_path(str(script))
    assert capsys.readouterr().out == "".join(blocks("text"))
