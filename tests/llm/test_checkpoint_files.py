"""Weight files: which are read, what their tensors mean, and what is refused."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fusewright.errors import ModelError, UnsupportedError
from fusewright.llm.checkpoint.files import list_tensors, read_json
from fusewright.llm.checkpoint.store import TensorStore
from fusewright.llm.families import read_family
from fusewright.llm.folders import open_decoder
from fusewright.target.chips import named_chip
from tests.llm.tiny_checkpoints import edit

EMBEDDING, HEAD, ATTENTION = (
    "model.embed_tokens.weight",
    "lm_head.weight",
    "model.layers.0.self_attn",
)
CHIP = named_chip("sm_90")


def tensors_in(folder):
    return {n: t for path in folder.glob("*.safetensors") for n, t in load_file(path).items()}


def changed(name, change):
    return lambda tensors: tensors.update({name: change(tensors)})


def without_the_prefix(tensors):
    for name in list(tensors):
        tensors[name.removeprefix("model.")] = tensors.pop(name)


VARIANTS = {
    "tied, with another head": ({}, changed(HEAD, lambda t: -t[EMBEDDING])),
    "tied, with the same head": ({}, changed(HEAD, lambda t: t[EMBEDDING].clone())),
    "tied, with only the head": ({}, changed(HEAD, lambda t: t.pop(EMBEDDING))),
    "not tied": ({"tie_word_embeddings": ...}, changed(HEAD, lambda t: -t[EMBEDDING])),
    "no prefix": ({}, without_the_prefix),
    "biases that are off": ({"attention_bias": False, "mlp_bias": ...}, dict),
    "a bias left out": ({}, lambda t: t.pop(f"{ATTENTION}.k_proj.bias")),
    "mixed types": ({}, changed(k := f"{ATTENTION}.k_proj.weight", lambda t: t[k].half())),
    "fewer layers": ({"num_hidden_layers": 1}, dict),
    "a saved table": ({}, changed(f"{ATTENTION}.rotary_emb.inv_freq", lambda _: torch.ones(16))),
    "another head": ({}, changed("v_head.ids", lambda _: torch.arange(3))),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_tensors_take_the_places_that_transformers_gives_them(copied, variant):
    options, change = VARIANTS[variant]
    change(tensors := tensors_in(copied))
    save_file(tensors, copied / "model.safetensors")  # it wins over the index and its shards
    edit(copied / "config.json", **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(copied, dtype=torch.float32)
    ours, theirs = open_decoder(copied, CHIP).model, model.requires_grad_(False).model
    assert (ours.head is ours.embedding) == (model.lm_head.weight is theirs.embed_tokens.weight)
    pairs = [(ours.embedding, theirs.embed_tokens), (ours.head, model.lm_head)]
    for layer, other in zip(ours.layers, theirs.layers, strict=True):
        attention, projections = layer.attention.block, other.self_attn
        pairs += [(attention.key, projections.k_proj), (attention.value, projections.v_proj)]
        pairs += [(layer.feed_forward.block.down, other.mlp.down_proj)]
    for linear, module in pairs:
        (matrix,) = linear.matrix.arrays
        assert np.array_equal(matrix.astype(np.float32), module.weight)
        if getattr(module, "bias", None) is None:
            assert linear.bias is None
        elif linear.bias is None:  # transformers makes zeros of one that is left out
            assert not module.bias.any()
        else:
            assert np.array_equal(linear.bias.astype(np.float32), module.bias)


def test_the_config_may_name_the_file_and_tensors_may_be_named_as_in_memory(checkpoint, tmp_path):
    folder, model = checkpoint("granite_moe")
    save_file(model.state_dict(), tmp_path / "state.safetensors")
    edit(tmp_path / "config.json", **read_json(folder / "config.json"))
    edit(tmp_path / "config.json", transformers_weights="state.safetensors")
    both = (open_decoder(each, CHIP).matrices for each in (folder, tmp_path))
    for saved, renamed in zip(*both, strict=True):
        assert np.array_equal(saved.arrays[0].astype(np.float32), renamed.arrays[0])


def test_tensors_must_be_those_that_the_config_implies(checkpoint):
    folder, _ = checkpoint("llama")
    config, tensors = read_json(folder / "config.json"), list_tensors(folder)
    norm = np.asarray(tensors.pop("model.norm.weight"))
    for more, error, words in [
        ({}, ModelError, "no tensor 'model.norm.weight'"),
        ({"model.norm.weight": norm[1:]}, ModelError, r"\[127\], but its config makes it \[128\]"),
        ({"model.norm.weight": norm.astype(np.uint8)}, UnsupportedError, "stored as u8"),
        ({"norm.weight": norm, f"{ATTENTION}.q_norm.weight": norm}, UnsupportedError, "q_norm"),
    ]:
        with pytest.raises(error, match=words):
            read_family(config, TensorStore(tensors | more, config))


def test_damaged_files_are_refused(checkpoint, tmp_path):
    with pytest.raises(ModelError, match=r"has no model\.safetensors"):
        list_tensors(tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"x": "../model.safetensors"}}))
    with pytest.raises(ModelError, match="outside its folder"):
        list_tensors(tmp_path)
    index.write_text("{")
    with pytest.raises(ModelError, match="is not JSON"):
        list_tensors(tmp_path)
    path = shutil.copy(checkpoint("gpt_oss")[0] / "model.safetensors", tmp_path)
    listed = list_tensors(tmp_path)
    with open(path, "r+b") as file:
        for size in (file.seek(-1, 2), 100, 3, 0):
            file.truncate(size)
            with pytest.raises(ModelError, match="not a whole safetensors file"):
                list_tensors(tmp_path)
            with pytest.raises(ModelError, match="changed while it was read"):
                np.asarray(listed[EMBEDDING])
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match="git lfs pull"):
        list_tensors(tmp_path)


@pytest.mark.parametrize("weights", [None, "int4"])
@pytest.mark.parametrize("name", ["gpt_oss", "gpt_oss_dense"])
def test_weights_are_read_when_loaded_and_held_once(checkpoint, name, weights):
    folder, _ = checkpoint(name)
    open_decoder(folder, CHIP, weights).description()  # compiles the quantiser

    def held():
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        return sum(each.size for each in tracemalloc.take_snapshot().filter_traces([arrays]).traces)

    tracemalloc.start()
    try:
        decoder = open_decoder(folder, CHIP, weights)
        vectors = held()
        for load in decoder.loads():
            load()
        matrices = held() - vectors
    finally:
        tracemalloc.stop()
    assert vectors < 0.1 * decoder.weight_bytes
    assert matrices == pytest.approx(decoder.weight_bytes, rel=0.02)
