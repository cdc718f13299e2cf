"""A checkpoint's plans are found on disk by its description, with no graph built."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from fusewright.core.dtypes import DType
from fusewright.graph.nodes import Constant, in_order
from fusewright.llm import plans
from fusewright.llm.graphs import StepJob, graph_of
from fusewright.session import stored_plans
from tests.llm.family_checkpoints import CONFIGS, saved
from tests.llm.stepping import check, engine_of
from tests.llm.tiny_checkpoints import edit

PROMPT = [3, 1, 4, 1, 5]


@pytest.fixture
def built(monkeypatch, tmp_path, recalled):
    """The jobs whose graphs are built."""
    jobs, graph_of, folder = [], plans.graph_of, stored_plans.cache.folder
    monkeypatch.setattr(stored_plans, "recalled", recalled)
    monkeypatch.setattr(
        stored_plans.cache,
        "folder",
        lambda kind: tmp_path / kind if kind == "plans" else folder(kind),
    )
    monkeypatch.setattr(plans, "graph_of", lambda *given: jobs.append(given[2]) or graph_of(*given))
    return jobs


def opened(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def rewrite(folder, change):
    model = opened(folder).requires_grad_(False)
    change(model)
    for path in folder.glob("model*"):
        path.unlink()
    model.bfloat16().save_pretrained(folder)


def shuffle(model):
    for weight in model.parameters():
        weight.copy_(weight.flatten()[torch.randperm(weight.numel())].view_as(weight))


@pytest.mark.parametrize("name", ["llama", "granite_moe"])
def test_a_checkpoint_with_other_values_has_the_same_plans(checkpoint, name, tmp_path, built):
    folder = shutil.copytree(checkpoint(name)[0], tmp_path / "copy")
    check(engine_of(folder), opened(folder), [PROMPT], 2)
    built.clear()
    rewrite(folder, shuffle)
    check(engine_of(folder), opened(folder), [PROMPT], 2)
    assert not built


def holds_no_weight(plans):
    """A described plan keeps every constant that is not on loan, so none may come from a file."""
    lent = {*map(id, plans._identity.lent)}
    graph = graph_of(plans.decoder, plans.sizes, StepJob("decode", 1))
    kept = (x for x in in_order(graph.roots) if isinstance(x, Constant) and id(x.value) not in lent)
    return all(not each.shape or each.dtype is DType.F64 for each in kept)  # or rotary frequencies


@pytest.mark.parametrize("name", CONFIGS)
def test_each_family_has_a_description_that_lends_all_its_weights(name, tmp_path):
    saved(name, tmp_path)
    assert holds_no_weight(engine_of(tmp_path).plans)


def test_so_has_each_format():
    folders = [path.parent for path in Path(__file__).parent.glob("quantized/*/config.json")]
    assert folders and all(holds_no_weight(engine_of(each).plans) for each in folders)


def test_all_that_a_plan_depends_on_tells_it_apart(copied):
    def text(**options):
        return engine_of(copied, **options).plans._identity.text

    texts = [text(), text(tokens=256), text(weights="int8"), text(target="sm_90", simulate=True)]
    assert text() == texts[0]
    for change in (
        {"rms_norm_eps": 0.1},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 7.0}},
        {"mlp_bias": False},
    ):
        edit(copied / "config.json", **change)
        texts.append(text())
    for value in (0, 1):  # which fusion would put in the code
        rewrite(copied, lambda model, value=value: model.model.norm.weight.fill_(value))
        texts.append(text())
    assert len(np.unique(texts)) == len(texts)
