"""Real models, as ONNX Runtime quantises them, multiply in 8-bit instructions."""

import onnx
import pytest

from tests.e2e.eight_bit_share import CHIPS, share
from tests.models import qdq, quantized_models


@pytest.mark.parametrize("chip", CHIPS)
def test_a_small_network(chip):
    assert share(*qdq.network(qdq.QdqBuilder(), batch=8, side=16), chip) > 0.95


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", ["resnet50", "bert"])
def test_a_real_model(name, chip):
    path, feeds = quantized_models.quantized(name)
    assert share(onnx.load(path), feeds, chip) > 0.95
