"""LoRA adapters as PEFT saves them, against PEFT."""

import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import fusewright as fw
from fusewright.errors import InputError, ModelError, UnsupportedError
from fusewright.llm.folders import open_decoder
from fusewright.target.chips import named_chip
from tests.llm.family_checkpoints import saved
from tests.llm.stepping import check, engine_of
from tests.llm.tiny_checkpoints import END, edit, greedy
from tests.support.sweeps import sweep

PROMPT = np.random.default_rng(0).integers(END, size=7).tolist()
PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\.mlp\.up_proj": 40}}
ADAPTERS = {
    "qwen2": {"target_modules": ["embed_tokens", "v_proj", "up_proj"], "bias": "all", **PATTERNS},
    "phi3": {"target_modules": "all-linear", "use_rslora": True},
    "gemma3, multimodal": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "k_norm"]},
    "mixtral": {
        "target_modules": ["o_proj"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj", "gate.weight"],
    },
}


def adapted(name, folder):
    config = peft.LoraConfig(r=4, lora_alpha=6, **ADAPTERS[name])
    model = peft.get_peft_model(saved(name, folder / "model"), config)
    with torch.no_grad():
        for weight in filter(lambda each: each.requires_grad, model.parameters()):
            weight += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder / "adapter")
    return model.eval()


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("qwen")), adapted("qwen2", folder)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", sweep([*ADAPTERS][1:], quick=["mixtral"]))
def test_an_adapter_gives_peft_s_logits(tmp_path, name, monkeypatch):
    model = adapted(name, tmp_path)

    def with_it(*given):
        return open_decoder(*given, adapter=tmp_path / "adapter")

    monkeypatch.setattr("tests.llm.stepping.open_decoder", with_it)
    check(engine_of(tmp_path / "model"), model, [PROMPT], 3)


def test_a_generator_takes_an_adapter(qwen):
    folder, model = qwen
    generator = fw.Generator(folder / "model", "cpu", adapter=folder / "adapter", max_sequences=1)
    (reply,) = generator.generate([PROMPT], max_tokens=12)
    assert reply.tokens == greedy(model, PROMPT, 12)
    with model.disable_adapter():
        assert reply.tokens != greedy(model, PROMPT, 12)


def test_factors_for_keys_that_a_layer_borrows_are_left_alone(tmp_path):
    saved("gemma4, with shared keys and layers' inputs", tmp_path)
    factors = {"A": torch.ones(2, 128), "B": torch.ones(64, 2)}
    name = "base_model.model.model.layers.{}.self_attn.k_proj.lora_{}.weight"
    tensors = {name.format(n, x): factors[x].clone() for n in (0, 2) for x in "AB"}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    edit(tmp_path / "adapter_config.json", peft_type="LORA")
    layers = open_decoder(tmp_path, named_chip("sm_90"), adapter=tmp_path).model.layers
    assert layers[0].attention.block.key.adapter and layers[2].attention.block.key is None


def test_an_adapter_that_is_not_read_is_refused_by_name(qwen, tmp_path):
    def refused(error, words, options=(), change=None):
        folder = shutil.copytree(qwen[0] / "adapter", tmp_path / "copy", dirs_exist_ok=True)
        edit(folder / "adapter_config.json", **dict(options))
        tensors = load_file(path := folder / "adapter_model.safetensors")
        save_file(change({n: t.clone() for n, t in tensors.items()}) if change else tensors, path)
        with pytest.raises(error, match=words):
            open_decoder(qwen[0] / "model", named_chip("sm_90"), adapter=folder)

    def renamed(old, new):
        return lambda tensors: {n.replace(old, new): each for n, each in tensors.items()}

    refused(UnsupportedError, "use_dora = True", {"use_dora": True})
    refused(UnsupportedError, "peft_type = 'IA3'", {"peft_type": "IA3"})
    refused(UnsupportedError, "'pissa'", {"init_lora_weights": "pissa"})
    refused(ModelError, "malformed option", {"lora_alpha": "much"})
    refused(ModelError, r"adapter_config\.json has a malformed", {"alpha_pattern": {"v_proj": "x"}})
    refused(ModelError, "layers.7.*fits no matrix", change=renamed("layers.1.", "layers.7."))
    refused(ModelError, "do not fit the model's", change=renamed("up_proj", "down_proj"))
    refused(ModelError, "no tensor .*lora_B", change=renamed("lora_B", "other"))
    longer = {"base_model.model.lm_head.weight": torch.zeros(END + 9, 128)}
    refused(ModelError, r"adapter does not fit.*\[265, 128\].*adds tokens", change=longer.__or__)
    with pytest.raises(ModelError, match="holds an adapter and no model"):
        open_decoder(qwen[0] / "adapter", named_chip("sm_90"))
    with pytest.raises(ModelError, match=r"no adapter_config\.json"):
        open_decoder(qwen[0] / "model", named_chip("sm_90"), adapter=qwen[0] / "model")
    with pytest.raises(InputError, match="neither a folder"):
        open_decoder(qwen[0] / "model", named_chip("sm_90"), adapter=tmp_path / "none")
