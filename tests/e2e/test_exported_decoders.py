"""A tiny gpt-oss with random weights, as three exporters' settings write it."""

from pathlib import Path

import numpy as np
import pytest

import fusewright as fw
from fusewright.core.dtypes import DType
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.fusion.buffer import Role
from fusewright.runtime.targets import find_target
from fusewright.session.executable import Executable
from fusewright.session.program import Program, executable_of
from tests.support import oracle
from tests.support.graph_runner import configs, groups
from tests.support.sweeps import simulator_is_slow

EXPORTS = Path(__file__).parents[1] / "exports"
INT4, TORCH, PREPACKED = (
    EXPORTS / f"gpt_oss_{name}" / "model.onnx" for name in ("int4", "torch", "int4_prepacked")
)
WINDOW, VOCABULARY, EXPERT_ELEMENTS = 8, 512, 128 * 96
CACHES = {
    f"past_key_values.{layer}.{kind}": f"present.{layer}.{kind}"
    for layer in (0, 1)
    for kind in ("key", "value")
}


def tokens(count):
    return np.random.default_rng(count).integers(0, VOCABULARY, (1, count))


def empty_caches(rows, dtype=np.float32):
    """The first layer has a window, and a cache of that size."""
    return {name: np.zeros((1, 2, WINDOW if ".0." in name else rows, 64), dtype) for name in CACHES}


def continued(outputs):
    return {past: outputs[present] for past, present in CACHES.items()}


@simulator_is_slow
def test_int4_with_a_growing_cache(target):
    program, ids = fw.compile(INT4, **target), tokens(WINDOW)
    ours = theirs = empty_caches(0)
    for total in (WINDOW, WINDOW + 1):
        feeds = {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64)}
        got, want = program.run(feeds | ours), oracle.expected(INT4, feeds | theirs)
        ours, theirs, ids = continued(got), continued(want), want["logits"][:, -1:].argmax(-1)
        assert oracle.mismatch(got, want) is None


def in_place_graph(count, capacity):
    shapes = {name: cache.shape for name, cache in empty_caches(capacity).items()}
    shapes |= {"input_ids": (1, count), "attention_mask": (1, capacity)}
    return OnnxModel(INT4).graph(shapes, in_place=CACHES)


def test_decoding_in_place_copies_no_cache():
    found = groups(in_place_graph(1, 64))
    written = [group.nest.size for group in found if group.buffer.role is Role.STATE]
    assert written == [2 * 64] * len(CACHES)
    assert (
        max(group.buffer.size for group in found if group.buffer.role is not Role.STATE)
        == VOCABULARY
    )


def test_attention_is_one_kernel_although_its_position_is_a_sum_of_the_mask():
    names = [type(config).__name__ for config in configs(in_place_graph(20, 64))]
    assert sum("Attention" in name for name in names) == 2


@simulator_is_slow
def test_torch_export_copies_no_expert(target):
    program, feeds = fw.compile(TORCH, **target), {"input_ids": tokens(12)}
    assert oracle.mismatch(program.run(feeds), oracle.expected(TORCH, feeds)) is None
    launches = executable_of(program).latest.compiled.plan.launches
    made = [each for launch in launches for each in launch.arguments if each.role is Role.TEMPORARY]
    assert max(each.size for each in made) < EXPERT_ELEMENTS


def test_prepacked_export_is_refused():
    feeds = {"input_ids": tokens(3), "attention_mask": np.ones((1, 3), np.int64)}
    with pytest.raises(fw.FusewrightError, match=r"prepacked for CUTLASS.*export the model"):
        fw.compile(PREPACKED, "cpu").run(feeds | empty_caches(0, np.float16))


def test_int4_in_place_with_a_prompt_longer_than_the_window(target):
    found, capacity = find_target(target["target"], simulate=target.get("simulate", False)), 32
    device, theirs = found.open(), empty_caches(0)
    state = {name: device.zeros(DType.F32, x.shape) for name, x in empty_caches(capacity).items()}
    prompt, step = (
        Program(Executable.from_graph(in_place_graph(count, capacity), found, device))
        for count in (14, 1)
    )
    ids = tokens(14)
    for total, program in enumerate([prompt, step, step, step], 14):
        mask = (np.arange(capacity) < total).astype(np.int64)[None]
        got = program.run({"input_ids": ids, "attention_mask": mask} | state)["logits"]
        got = got if isinstance(got, np.ndarray) else device.fetch(got)()
        want = oracle.expected(INT4, {"input_ids": ids, "attention_mask": mask[:, :total]} | theirs)
        assert oracle.mismatch({"logits": got}, {"logits": want["logits"]}) is None
        theirs, ids = continued(want), want["logits"][:, -1:].argmax(-1)
