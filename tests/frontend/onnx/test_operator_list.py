"""docs/operators.md says what the frontend does."""

import pytest

from fusewright.frontend.onnx.support import NEWEST_OPSETS, OLDEST_OPSET
from tests.e2e import operator_table

PAGE = operator_table.PAGE.read_text(encoding="utf-8")


@pytest.mark.skipif(not operator_table.is_newest_onnx(), reason="this onnx has other operators")
def test_the_tables_are_fresh():
    assert operator_table.updated(PAGE) == PAGE, "run: python -m tests.e2e.operator_table"


def test_the_opsets_are_the_accepted_ones():
    assert f"opsets {OLDEST_OPSET} to {NEWEST_OPSETS['']}," in PAGE
