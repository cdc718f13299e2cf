"""Whole models of transformers, in strict mode and beside eager."""

import pytest
import torch
import transformers as hub

from tests.torch_backend.support import assert_same, compiled, watch_regions

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, length * 2 // 3 :] = 0
    return {"input_ids": torch.randint(100, (batch, length)), "attention_mask": mask}


def image(batch, side=64):
    return {"pixel_values": torch.randn(batch, 3, side, side)}


def bert():
    return hub.BertModel(hub.BertConfig(**SMALL, intermediate_size=96, vocab_size=100))


def gpt2():
    config = hub.GPT2Config(**SMALL, vocab_size=100, bos_token_id=0, eos_token_id=0)
    return hub.GPT2LMHeadModel(config)


def llama():
    sizes = {"num_key_value_heads": 2, "intermediate_size": 96, "vocab_size": 100}
    return hub.LlamaForCausalLM(hub.LlamaConfig(**SMALL, **sizes))


def resnet():
    config = hub.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[2, 1])
    return hub.ResNetForImageClassification(config)


def vit():
    config = hub.ViTConfig(**SMALL, intermediate_size=96, image_size=64)
    return hub.ViTForImageClassification(config)


MODELS = {bert: (text, 2, 19), gpt2: (text, 2, 19), llama: (text, 2, 19)}
MODELS |= {resnet: (image, 1), vit: (image, 2)}


def tensors(result):
    return [each for each in result.values() if torch.is_tensor(each)]


def moved(given, device, dtype=torch.float32):
    return {k: v.to(device, dtype if v.is_floating_point() else None) for k, v in given.items()}


@pytest.mark.each_once
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["f32", "f16"])
@pytest.mark.parametrize("build", MODELS, ids=lambda build: build.__name__)
def test_a_model_is_one_region_that_matches_eager(build, dtype, device, monkeypatch):
    (inputs, *sizes), regions = MODELS[build], watch_regions(monkeypatch)
    model, given = build().to(device, dtype).eval(), moved(inputs(*sizes), device, dtype)
    assert_same(tensors(compiled(model)(**given)), tensors(model(**given)))
    assert len(regions) == 1


@pytest.mark.slow
def test_lengths_and_batches_may_vary(device):
    model = bert().to(device).eval()
    run = compiled(model, dynamic=True)
    for sizes in [(2, 19), (3, 7), (4, 33)]:
        given = moved(text(*sizes), device)
        assert_same(tensors(run(**given)), tensors(model(**given)))
