"""The example that splits experts over ranks, under torchrun."""

import re
import runpy
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import torch

from tests.torch_backend.support import check, watch_regions

EXAMPLE = Path(__file__).parents[2] / "examples/distributed/expert_parallel.py"

needs_install = pytest.mark.skipif(
    not entry_points(group="torch_dynamo_backends", name="fusewright"),
    reason="the back end is found by name only once the package is installed",
)


def errors_by_rank(ranks, environment):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]
    done = subprocess.run(
        [*launcher, *options, EXAMPLE], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    found = re.findall(r"rank (\d) of \d on (\w+)\S*: off by (\S+)", done.stdout)
    return {(int(rank), device): float(error) for rank, device, error in found}


@pytest.mark.slow
@needs_install
def test_two_gloo_ranks_give_the_single_process_result(child_environment):
    errors = errors_by_rank(2, child_environment | {"CUDA_VISIBLE_DEVICES": ""})
    assert errors.keys() == {(0, "cpu"), (1, "cpu")} and max(errors.values()) < 1e-5


@needs_install
@pytest.mark.gpu
def test_a_rank_for_each_gpu(child_environment):
    ranks = min(torch.cuda.device_count(), 2)
    if not ranks:
        pytest.skip("this PyTorch has no CUDA")
    assert errors_by_rank(ranks, child_environment).keys() == {(n, "cuda") for n in range(ranks)}


def test_the_layer_copies_no_expert(device, monkeypatch):
    example, regions = runpy.run_path(str(EXAMPLE)), watch_regions(monkeypatch)
    layer = example["ExpertLayer"]().to(device)
    check(layer, torch.randn(example["TOKENS"], example["HIDDEN"], device=device))
    (plan,) = (region.plans.plan for region in regions)
    stored = {each for launch in plan.launches for each in launch.arguments} - {*plan.inputs}
    assert max(each.size for each in stored) < layer.down[0].numel()
