"""GGUF files: their architectures, their blocks, and what is refused."""

import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright.errors import ModelError, UnsupportedError
from fusewright.llm.checkpoint.packed import PackedMatrix
from fusewright.llm.folders import activation_type
from fusewright.runtime.targets import find_target
from tests.llm.packed_matrices import weights_of
from tests.llm.stepping import check, engine_of
from tests.llm.tiny_checkpoints import END, WINDOW, greedy

pytest.importorskip("gguf")

from fusewright.llm.checkpoint.gguf.blocks import REARRANGEMENTS
from tests.llm import tiny_gguf
from tests.llm.tiny_gguf import TYPES, converted, differences, model_of, random_blocks, write

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.7, "logits_scaling": 6.0}
WINDOWS = {"head_dim": 32, "sliding_window": WINDOW}
GEMMA = WINDOWS | {"query_pre_attn_scalar": 32}
GEMMA4 = WINDOWS | {"global_head_dim": 64, "num_hidden_layers": 4}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4_KEYS = {"attention__key_length": 64, "attention__key_length_swa": 32}
GEMMA4_KEYS |= {"attention__sliding_window_pattern": [True, False] * 2}
DELTA = {"head_dim": 32, "num_hidden_layers": 4, "linear_key_head_dim": 16}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 8, "linear_value_head_dim": 32}
DELTA_KEYS = {"ssm__inner_size": 256, "rope__dimension_count": 8}
TRAINED = {"factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 500.0}
YARN = TRAINED | {"rope_type": "yarn"}
LLAMA3 = TRAINED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [*range(1, 7)]}

# By the architecture: the model type, its options, and the keys that the converter works out.
CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, {}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3}, {}),
    "llama from mistral": ("mistral", {"head_dim": 32, "sliding_window": None}, {}),
    "llama from mixtral": ("mixtral", EXPERTS, {}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}, {}),
    "qwen3": ("qwen3", {"head_dim": 32}, {}),
    "qwen3moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}, {}),
    "qwen35": ("qwen3_5_text", DELTA, DELTA_KEYS),
    "qwen35moe": ("qwen3_5_moe_text", DELTA | QWEN_EXPERTS, DELTA_KEYS),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 3.0}, {}),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        {},
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": END + 1},
        GEMMA4_KEYS | {"feed_forward_length": [96, 96, 192, 192], "attention__head_count_kv": 2},
    ),
    "gemma4 with experts": (
        "gemma4_text",
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        GEMMA4_KEYS | {"attention__head_count_kv": [2, 1] * 2},
    ),
    "phi3": (
        "phi3",
        {"sliding_window": WINDOW, "original_max_position_embeddings": 16}
        | {"partial_rotary_factor": 0.75, "rope_scaling": LONG},
        {"rope__dimension_count": 12, "rope__scaling__attn_factor": 1.5**0.5},
    ),
    "granite": ("granite", GRANITE | {"attention_multiplier": 0.4}, {}),
    "granitemoe": ("granitemoe", GRANITE | EXPERTS, {}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}, {}),
    "olmo2": ("olmo2", {}, {}),
    "gpt-oss": (
        "gpt_oss",
        EXPERTS | WINDOWS | {"rope_parameters": YARN | {"truncate": False}},
        {"expert_feed_forward_length": 96},
    ),
}


def case(name, folder, **changes):
    """transformers' model, which is saved in the folder, and its metadata and tensors."""
    family, options, keys = CASES[name]
    model = tiny_gguf.checkpoint(folder, family, **options | changes)
    metadata, tensors = converted(model, name.split()[0], **keys)
    factors = {}
    if name == "llama 3":
        factors["rope_freqs"] = 500 ** -(np.arange(8) / 8) / model.model.rotary_emb.inv_freq.numpy()
    elif family == "gemma4_text":
        factors["rope_freqs"] = [1] * 8 + [1e30] * 24
    elif family == "phi3":
        factors = {f"rope_factors_{each}": LONG[f"{each}_factor"] for each in ("short", "long")}
    return model, metadata, tensors | {f"{n}.weight": np.float32(x) for n, x in factors.items()}


def packed(tensors, kinds):
    """With random blocks of these types in turn for its matrices, and with their values."""
    blocks, floats = dict(tensors), dict(tensors)
    names = [n for n, x in tensors.items() if n.endswith("weight") and x.ndim > 1]
    for place, name in enumerate(n for n in names if "gate_inp" not in n and "conv" not in n):
        kind = kinds[place % len(kinds)]
        blocks[name], floats[name] = random_blocks(kind, tensors[name].shape, place)
    return blocks, floats


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return case("llama", tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("name", CASES)
def test_a_file_gives_the_model_that_it_was_converted_from(name, tmp_path):
    path = write(tmp_path / "model.gguf", *case(name, tmp_path)[1:])
    assert list(differences(model_of(path), model_of(tmp_path))) == []


@pytest.mark.parametrize(
    ("name", "fused", "parts"),
    [
        ("llama", "attn_qkv", "attn_q attn_k attn_v"),
        ("gemma4", "attn_qkv", "attn_q attn_k attn_v"),
        ("qwen35", "attn_qkv_gate", "attn_qkv attn_gate"),
        ("qwen35", "ssm_beta_alpha", "ssm_beta ssm_alpha"),
    ],
)
def test_projections_may_be_fused(name, fused, parts, tmp_path):
    _, metadata, tensors = case(name, tmp_path)
    for start, kind in ((f"blk.{place}", kind) for place in (0, 1) for kind in ("weight", "bias")):
        if kind == "weight" or name == "llama":
            each = [tensors.pop(f"{start}.{part}.{kind}") for part in parts.split()]
            tensors[f"{start}.{fused}.{kind}"] = np.concatenate(each)
    path = write(tmp_path / "model.gguf", metadata, tensors)
    assert list(differences(model_of(path), model_of(tmp_path))) == []


def test_experts_may_be_stored_one_by_one(tmp_path):
    _, metadata, tensors = case("llama from mixtral", tmp_path)
    for name in [each for each in tensors if "_exps" in each]:
        tensors |= {name.replace("_exps", f".{n}"): x for n, x in enumerate(tensors.pop(name))}
    path = write(tmp_path / "model.gguf", metadata, tensors)
    assert list(differences(model_of(path), model_of(tmp_path))) == []


@pytest.mark.parametrize("kind", REARRANGEMENTS)
def test_blocks_keep_their_values_when_rows_and_columns_are_put_back(kind, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
    _, metadata, tensors = case("qwen35", tmp_path, **sizes)
    ours, theirs = (
        model_of(write(tmp_path / f"{n}.gguf", metadata, each))
        for n, each in enumerate(packed(tensors, [kind]))
    )
    pairs = zip(*(tiny_gguf.matrices_of(model) for model in (ours, theirs)), strict=True)
    for got, want in pairs:
        assert isinstance(got, PackedMatrix) and got.bytes == sum(x.nbytes for x in got.arrays)
        np.testing.assert_allclose(weights_of(got), want.arrays[0], 1e-6, 1e-9)


@pytest.mark.parametrize(
    ("name", "kinds"), [("llama", ["Q6_K", "Q4_K", "Q5_K", "Q8_0", "Q4_0"]), ("gpt-oss", ["MXFP4"])]
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_packed_matrices_give_the_logits_of_their_values(name, kinds, device, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
    model, metadata, tensors = case(name, tmp_path, **sizes)
    metadata[f"{name}.expert_feed_forward_length"] = 256
    blocks, floats = packed(tensors, kinds)
    for key, weight in model.state_dict().items():  # its entries' numbers show where each went
        if "lm_head" not in key or name != "llama":
            original = weight.clone()
            weight.copy_(torch.arange(weight.numel()).reshape(weight.shape) + 100)
            moved = {n: x.astype(int) - 100 for n, x in converted(model, name)[1].items()}
            weight.copy_(original)
            for each, places in moved.items():
                if places.min() >= 0:
                    weight.view(-1)[places.ravel()] = torch.tensor(floats[each].ravel())
    engine = engine_of(write(tmp_path / "model.gguf", metadata, blocks), device)
    check(engine, model, [[3]], 3, activation_type(find_target(device).chip).numpy)


def test_a_generator_needs_nothing_but_the_file(llama, tmp_path):
    model, metadata, tensors = llama
    halves = {n: x.astype(np.float16) if x.ndim > 1 else x for n, x in tensors.items()}
    write(
        tmp_path / "a.gguf", metadata | {"general.sampling.temp": 0.6}, halves, split_max_tensors=9
    )
    generator = fw.Generator(tmp_path, "cpu", max_sequences=1)
    (reply,) = generator.generate([[7]], max_tokens=8)
    assert reply.tokens == greedy(model, [7], 8) and generator.defaults == {"temperature": 0.6}


def test_weights_quantises_what_is_still_floats(llama, tmp_path):
    _, metadata, tensors = llama
    blocks = packed(tensors, ["Q5_0"])[0]
    with pytest.warns(UserWarning, match="quantised already"):
        model_of(write(tmp_path / "a.gguf", metadata, blocks), weights="int4")
    blocks["blk.0.attn_q.weight"] = tensors["blk.0.attn_q.weight"]
    model = model_of(write(tmp_path / "b.gguf", metadata, blocks), weights="int4")
    bits = [matrix.encoding.bits for matrix in tiny_gguf.matrices_of(model)]
    assert sorted(bits) == [4] + [5] * 14


@pytest.mark.parametrize(
    ("keys", "tensors", "error", "message"),
    [
        ({"general.architecture": "falcon"}, {}, UnsupportedError, "'falcon' is not .* qwen3"),
        ({"general.type": "adapter"}, {}, UnsupportedError, "general.type is 'adapter'"),
        ({"llama.attention.causal": False}, {}, UnsupportedError, "causal = False"),
        ({"llama.rope.dimension_count": 8}, {}, UnsupportedError, "dimension_count = 8"),
        ({"llama.rope.scaling.type": "cubic"}, {}, UnsupportedError, "'cubic'"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, UnsupportedError, r"kv = \[2, 1\]"),
        ({"llama.context_length": ...}, {}, ModelError, "does not give llama.context_length"),
        ({"llama.block_count": "two"}, {}, ModelError, "malformed metadata"),
        ({"llama.attention.head_count_kv": 3}, {}, ModelError, r"metadata of .*model\.gguf has a"),
        ({"llama.block_count": 1 << 30}, {}, ModelError, "cannot make"),
        ({"llama.block_count": 3}, {}, ModelError, r"no tensor for 'model\.layers\.2"),
        ({"llama.block_count": 1}, {}, UnsupportedError, r"the tensor 'blk\.1"),
        ({"llama.feed_forward_length": 32}, {}, ModelError, r"ffn_gate.bias is \[96\]"),
        ({}, {"blk.0.ffn_act.scales": np.ones(4, "f")}, UnsupportedError, "ffn_act"),
        ({}, {"blk.0.attn_norm.bias": np.ones(64, "f")}, UnsupportedError, "layernorm.bias"),
        ({}, {"output.bias": np.ones(4, "f")}, UnsupportedError, "output.bias"),
        (
            {},
            {"blk.0.attn_v.weight": (np.zeros((32, 36), "u1"), TYPES.NVFP4)},
            UnsupportedError,
            "attn_v.weight is stored as NVFP4",
        ),
    ],
)
def test_what_is_not_read_is_refused_by_name(llama, tmp_path, keys, tensors, error, message):
    with pytest.raises(error, match=message):
        model_of(write(tmp_path / "model.gguf", llama[1] | keys, llama[2] | tensors))


def test_a_file_that_is_cut_short_or_foreign_says_so(llama, tmp_path):
    whole = (path := write(tmp_path / "model.gguf", *llama[1:])).read_bytes()
    damaged = {whole[:size]: "cut short" for size in (4, 20, 100, 2000, 5000, len(whole) - 64)}
    damaged[whole[:8] + b"\xff" * 16 + whole[24:]] = "damaged"
    damaged[whole[:4] + bytes([9]) + whole[5:]] = "version 9"
    damaged |= {b"": "empty", b"<html>": "not GGUF", b"version https://git-lfs.github": "LFS"}
    for data, message in damaged.items():
        path.write_bytes(data)
        with pytest.raises(ModelError, match=message):
            model_of(path)


def test_a_split_model_needs_all_its_files_under_their_names(llama, tmp_path):
    write(tmp_path / "a.gguf", *llama[1:], split_max_tensors=20)
    first, second = sorted(tmp_path.iterdir())
    assert len(model_of(second).layers) == 2
    first.rename(tmp_path / "a.gguf")
    with pytest.raises(ModelError, match=r"a-00001-of-00002\.gguf is not beside it"):
        model_of(second)
    with pytest.raises(ModelError, match="is part 1 of 2"):
        model_of(tmp_path / "a.gguf")
