"""The tokenizer, the chat template and the stop tokens that a GGUF file's metadata describes."""

import json

import pytest
import transformers

from fusewright.errors import ModelError, UnsupportedError
from fusewright.llm.folders import open_text
from fusewright.llm.locations import find_model

pytest.importorskip("gguf")

from tests.llm.tiny_gguf import TOKENIZER, write

TEXTS = ["Hello,  world!\n\n", " it's 12345 \t x", "naïve 日本語 🦙", "a<|im_end|> b", ""]


def text_of(tmp_path, architecture="llama", others=None, **options):
    own = {f"tokenizer.ggml.{key}": value for key, value in options.items()}
    metadata = {"general.architecture": architecture} | TOKENIZER | own | (others or {})
    return open_text(write(tmp_path / "text.gguf", metadata, {}))


def pieces(text, string):
    return text.tokenizer.convert_ids_to_tokens(text.encode(string, chat=False))


def sentencepiece(**scores):
    tokens = ["<unk>", "<s>", "</s>", "<|end|>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds, scores = [2, 3, 3, 3] + [6] * 256, dict.fromkeys("▁abc", -9.0) | scores
    return {
        "model": "llama",
        "tokens": [*tokens, *scores, "[PAD]"],
        "token_type": [*kinds, *[1] * len(scores), 5],
        "scores": [*[0.0] * len(tokens), *scores.values(), 0.0],
        "eos_token_id": 2,
    }


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(tmp_path):
    text = text_of(tmp_path, **sentencepiece(ab=-2.0, bc=-1.0, **{"▁a": -3.0}))
    assert pieces(text, "abc é") == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert text.tokenizer.decode(text.encode("abc é", chat=False)[1:]) == "abc é"
    assert text.stop_tokens == {2, 3} and "[PAD]" not in text.tokenizer.get_vocab()


def test_sentencepiece_follows_its_flags(tmp_path):
    options = sentencepiece() | {"add_space_prefix": False, "add_bos_token": False}
    assert pieces(text_of(tmp_path, **options), "a<|end|> b") == ["a", "<|end|>", "▁", "b"]
    assert pieces(text_of(tmp_path, "phi3", **options), "a<|end|> b") == ["a", "<|end|>", "b"]


def test_an_ordinary_token_that_pads_is_still_merged(tmp_path):
    text = text_of(tmp_path, **sentencepiece(ab=-1.0), padding_token_id=261)
    assert pieces(text, "ab") == ["<s>", "▁", "ab"]


def test_gemma_4_has_merges_in_place_of_scores(tmp_path):
    options = sentencepiece(ab=-2.0, bc=-1.0) | {"model": "gemma4", "merges": ["a b", "b c"]}
    assert pieces(text_of(tmp_path, **options, bos_token_id=1), "abc") == ["<s>", "ab", "c"]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        (..., ["aB", "'", "s", "Ġ", "123", "4", "Ċ"]),
        ("gpt-2", ["aB", "'s", "Ġ1234", "Ċ"]),
        ("smollm", ["aB", "'s", "Ġ", *"1234", "Ċ"]),
        ("llama-bpe", ["aB", "'s", "Ġ", "123", "4", "Ċ"]),
        ("qwen2", ["aB", "'s", "Ġ", *"1234", "Ċ"]),
        ("tekken", ["a", "B", "'s", "Ġ", *"1234", "Ċ"]),
        ("gpt-4o", ["a", "B's", "Ġ", "123", "4", "Ċ"]),
    ],
)
def test_words_are_split_as_the_named_pre_tokenizer_does(tmp_path, pre, words):
    splitter = text_of(tmp_path, pre=pre).tokenizer.backend_tokenizer.pre_tokenizer
    assert [word for word, _ in splitter.pre_tokenize_str("aB's 1234\n")] == words


@pytest.mark.parametrize("template", ["a", "{{ bos_token }}a", "<s>a"])
def test_a_chat_starts_with_one_bos(tmp_path, template):
    text = text_of(tmp_path, others={"tokenizer.chat_template": template}, **sentencepiece())
    assert text.tokenizer.convert_ids_to_tokens(text.encode("hi")) == ["<s>", "▁", "a"]


def test_the_end_of_a_message_does_not_end_gpt_oss_s_reply(tmp_path):
    tokens = [*TOKENIZER["tokenizer.ggml.tokens"], "<|end|>", "<|return|>", "<|call|>"]
    text = text_of(tmp_path, tokens=tokens, token_type=[1] * 256 + [3] * 4)
    assert text.stop_tokens == {256, 258, 259}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"pre": "chameleon"}, UnsupportedError, "pre-tokenizer 'chameleon'"),
        ({"model": "t5"}, UnsupportedError, "tokenizer 't5'"),
        ({"tokens": ...}, ModelError, "has no tokenizer"),
        ({"merges": ["no such"]}, ModelError, "the tokenizer of"),
    ],
)
def test_other_tokenizers_are_refused(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        text_of(tmp_path, **options)


@pytest.mark.hub
def test_smollm2_s_tokenizer_gives_transformers_tokens(tmp_path):
    folder = find_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    merges = json.loads((folder / "tokenizer.json").read_text())["model"]["merges"]
    tokens = theirs.convert_ids_to_tokens(list(range(len(theirs))))
    kinds = [3 if place in theirs.added_tokens_decoder else 1 for place in range(len(tokens))]
    text = text_of(tmp_path, pre="smollm", tokens=tokens, token_type=kinds, merges=merges)
    assert [text.encode(each, chat=False) for each in TEXTS] == [*map(theirs.encode, TEXTS)]
