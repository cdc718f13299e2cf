"""ONNX's own cases: a sample as generated code, and all of them by the reference.

`python tests/conformance.py` runs all of them as generated code.
"""

import random
import re

import pytest

from fusewright.frontend.onnx.model import OnnxModel
from fusewright.frontend.onnx.operators import OPERATORS
from fusewright.session import stages
from tests.support.node_cases import CRASHED, PASSED, REFUSED, WRONG, all_cases, compiled, judge

SAMPLE = 60
OUT_OF_SCOPE = r"(?i)sequence|optional|string|regex|tfidf|imagedecoder|training|ai\.onnx\.ml"


def failures(verdicts):
    return {name: why for name, (verdict, why) in verdicts.items() if verdict in (WRONG, CRASHED)}


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_sample_is_right_as_generated_code(target):
    sample = random.Random(0).sample(all_cases(), SAMPLE)
    verdicts = {case.name: judge(case, compiled(target=target)) for case in sample}
    assert failures(verdicts) == {}
    assert [verdict for verdict, _ in verdicts.values()].count(PASSED) > 0.8 * SAMPLE


def by_reference(model):
    imported = OnnxModel(model)
    if "dynamicquantizelinear" in model.graph.name:  # its ties in float32 are none in float64
        return lambda feeds: stages.evaluate(lambda *_: imported.graph({}, feeds), {})
    return lambda feeds: stages.evaluate(imported.graph, feeds)


def test_every_expansion_is_right():
    # The standard's bodies are long, and spell operators that have cases of their own.
    cases = [case for case in all_cases() if "_expanded" not in case.name]
    verdicts = {case.name: judge(case, by_reference) for case in cases}
    assert failures(verdicts) == {}
    refusals = [why for verdict, why in verdicts.values() if verdict == REFUSED]
    assert [why for why in refusals if not re.search(OUT_OF_SCOPE, why)] == []
    passed = (case for case in cases if verdicts[case.name][0] == PASSED)
    exercised = {node.op_type for case in passed for node in case.model.graph.node}
    untested = {name for domain, name in OPERATORS if not domain} - exercised
    assert {name for name in untested if "Random" not in name} <= {
        "Bernoulli", "GlobalLpPool", "MaxRoiPool", "Multinomial", "SimplifiedLayerNormalization",
    }  # fmt: skip
