"""docs/operators.md says what the frontend does."""

import re
from pathlib import Path

import pytest

from fusewright.frontend.call import MICROSOFT
from fusewright.frontend.onnx_model import NEWEST_OPSETS, OLDEST_OPSET
from fusewright.frontend.operators import OPERATORS

PAGE = (Path(__file__).parents[2] / "docs" / "operators.md").read_text(encoding="utf-8")


def listed(heading):
    """The names in the last column of the first table under a heading."""
    table = re.search(rf"^## {heading}\n.*?^\|---\|---\|\n(.*?)\n\n", PAGE, re.M | re.S)[1]
    return [name for row in table.splitlines() for name in row.split("|")[2].strip().split(", ")]


@pytest.mark.parametrize(("heading", "domain"), [("ONNX", ""), (MICROSOFT, MICROSOFT)])
def test_the_supported_operators_are_the_registered_ones(heading, domain):
    assert sorted(listed(heading)) == sorted(name for each, name in OPERATORS if each == domain)


def test_the_refused_operators_have_no_handler():
    assert [name for name in listed("What is refused") if ("", name) in OPERATORS] == []


def test_the_opsets_are_the_accepted_ones():
    assert f"opsets {OLDEST_OPSET} to {NEWEST_OPSETS['']}," in PAGE
