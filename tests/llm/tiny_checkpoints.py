"""Tiny random decoders, as transformers computes them and as a checkpoint stores them."""

import dataclasses
import json

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from fusewright.llm.blocks.linear import Linear
from fusewright.llm.checkpoint.matrices import Dense

WINDOW, END = 8, 256
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
_SIZES = {
    "vocab_size": END + 1,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": END,
    "eos_token_id": END,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def byte_tokenizer():
    """A token for each byte, so that other scripts take several for a character."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: place for place, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer


def write_tokenizer(folder, template=TEMPLATE):
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"chat_template": template, "eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def edit(path, **changes):
    """Sets keys of a JSON file, and deletes those that are set to `...`."""
    contents = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in contents.items() if value is not ...}))


def _random(config):
    """Every weight matters, and is a bfloat16 number."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, weight in model.eval().requires_grad_(False).named_parameters():
        size = 1 if "sinks" in name else 0.3 if "embed" in name else 0.06
        weight.copy_((size * torch.randn_like(weight) + ("norm" in name)).bfloat16())
    return model


def _saved(model, folder):
    model.bfloat16().save_pretrained(folder, max_shard_size="100KB")
    write_tokenizer(folder)
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def _gpt_oss():
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    rope |= {"rope_theta": 150.0, "truncate": False}
    options = {"head_dim": 64, "sliding_window": WINDOW, "swiglu_limit": 1.0}
    return _random(transformers.GptOssConfig(**_SIZES, **_EXPERTS, **options, rope_parameters=rope))


def _with_its_limit(model):
    """Some versions of transformers clamp at 7, whatever the config says."""
    for layer in model.model.layers:
        layer.mlp.experts.limit = model.config.swiglu_limit
    return model


def gpt_oss(folder):
    model = _with_its_limit(_gpt_oss())
    tensors = {name: weight.bfloat16() for name, weight in model.state_dict().items()}
    for name, weight in model.named_parameters():
        if name.endswith("_proj"):
            experts, columns, rows = tensors.pop(name).shape
            groups = experts, rows, columns // 32
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16)).byte()
            scales = tensors[f"{name}_scales"] = torch.randint(119, 123, groups).byte()
            weight.copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(tensors, folder / "model.safetensors")
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return model


def gpt_oss_dense(folder):
    return _with_its_limit(_saved(_gpt_oss(), folder))


def llama(folder):
    options = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    return _saved(_random(transformers.LlamaConfig(**_SIZES, **options)), folder)


def granite_moe(folder):
    multipliers = {"embedding_multiplier": 3.0, "residual_multiplier": 0.7, "logits_scaling": 6.0}
    config = transformers.GraniteMoeConfig(
        **_SIZES, **_EXPERTS, **multipliers, attention_multiplier=0.4
    )
    return _saved(_random(config), folder)


def spoil(engine, rows):
    """Sets whole rows of the embedding, and not of a head that is tied to it."""
    decoder = engine.plans.decoder
    table = decoder.model.embedding.matrix.arrays[0].copy()
    for token, value in rows.items():
        table[token] = value
    decoder.model = dataclasses.replace(decoder.model, embedding=Linear(Dense(table)))


def logits_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def router_margins(model, tokens):
    """For each token, the least that any layer's chosen experts lead the others by."""
    with torch.no_grad():
        layers = model(torch.tensor([tokens]), output_router_logits=True).router_logits
    best = torch.stack(layers).topk(model.config.num_experts_per_tok + 1).values
    return (best[..., -2] - best[..., -1]).amin(0).numpy()


def greedy(model, prompt, count):
    with torch.no_grad():
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return tokens[0, len(prompt) :].tolist()
