"""DistilGPT2 and ResNet-50, compiled."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.target.chips import host_cpu
from tests.models import real_models
from tests.models.seeded_weights import with_seeded_weights, without_weights
from tests.support import oracle
from tests.support.graph_runner import SM_90, groups
from tests.support.onnx_runner import import_graph

TRAINED = {
    "distilgpt2": (real_models.distilgpt2, real_models.token_feeds),
    "resnet50": (real_models.resnet50, real_models.image_feeds),
}
SEEDED = {
    "distilgpt2": (real_models.distilgpt2_random, real_models.token_feeds),
    "resnet50": (real_models.resnet50_random, real_models.image_feeds),
}


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", TRAINED)
def test_real_weights_on_the_cpu(name):
    path, feeds = (make() for make in TRAINED[name])
    assert oracle.mismatch(fw.compile(path, "cpu").run(feeds), oracle.expected(path, feeds)) is None


@pytest.mark.gpu
@pytest.mark.parametrize("name", SEEDED)
def test_seeded_weights_on_the_gpu(name):
    path, feeds = (make() for make in SEEDED[name])
    assert (
        oracle.mismatch(fw.compile(path, "cuda").run(feeds), oracle.expected(path, feeds)) is None
    )
    # Norms fitted to an untrained stack magnify any rounding, so these weights are drawn anew.
    model = with_seeded_weights(without_weights(path))
    results = fw.compile(model, "cuda", precision="f16").run(feeds), oracle.expected(model, feeds)
    got, want = ({"y": each["y"].astype(np.float16)} for each in results)
    assert oracle.mismatch(got, want) is None


@pytest.mark.parametrize("chip", [SM_90, host_cpu()], ids=["sm_90", "cpu"])
def test_distilgpt2_is_at_most_45_kernels(chip):
    graph = import_graph(real_models.distilgpt2_f16_random(), real_models.token_feeds())
    assert len(groups(graph, chip)) <= 45
