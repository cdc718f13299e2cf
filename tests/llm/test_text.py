"""Tokenizers, chat templates and stop tokens, against transformers."""

import codecs
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from fusewright.errors import InputError, ModelError
from fusewright.llm.arguments import ContextError
from fusewright.llm.options import ReplyOptions
from fusewright.llm.stop_strings import StoppedText
from fusewright.llm.text import Text
from tests.llm.tiny_checkpoints import END, TEMPLATE, edit, write_tokenizer

WORDS = ["<unk>", "<s>", "</s>", "▁", "▁a", *"a.,'nts", "▁n", "'t"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
TURNS = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
MESSAGES = [{"role": "user", "content": "a <open> 猫"}]
OPEN = {str(len(WORDS + BYTES)): {"content": "<open>", "special": True, "normalized": False}}


def write_sentencepiece(folder, unigram=False, **settings):
    """With byte fallback, and a space before the text that decoding takes away again."""
    if unigram:
        model = models.Unigram([(name, -1.0) for name in WORDS + BYTES], 0, byte_fallback=True)
    else:
        model = models.BPE(
            {name: n for n, name in enumerate(WORDS + BYTES)}, [], byte_fallback=True
        )
    tokenizer = Tokenizer(model)
    tokenizer.add_special_tokens(WORDS[:3])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(left=1),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.enable_truncation(2)
    tokenizer.save(str(folder / "tokenizer.json"))
    usual = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TURNS}
    edit(folder / "tokenizer_config.json", **(usual | settings))


def pieces(text, prompt, reply):
    tokens, cursor, found = list(prompt), text.cursor_after(prompt), []
    for token in reply:
        tokens.append(token)
        piece, cursor = text.piece(tokens, cursor, last=False)
        found.append(piece)
    return list(filter(None, [*found, text.piece(tokens, cursor, last=True)[0]]))


@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({"bos_token": ...}, {"special_tokens_map.json": '{"bos_token": "<s>"}'}),
        ({"added_tokens_decoder": OPEN}, {}),
        ({}, {"added_tokens.json": f'{{"<open>": {next(iter(OPEN))}}}'}),
        ({"add_bos_token": False, "model_max_length": 2}, {}),
        ({"tokenizer_class": "LlamaTokenizer", "legacy": False}, {}),
        ({"chat_template": "{% generation %}a{% endgeneration %}" + TURNS}, {}),
        ({"chat_template": [{"name": n, "template": n + TURNS} for n in ("rag", "default")]}, {}),
        ({}, {"chat_template.jinja": "a\r\n" + TURNS}),
    ],
)
def test_prompts_are_encoded_as_transformers_does(tmp_path, settings, files):
    write_sentencepiece(tmp_path, **settings)
    for name, contents in files.items():
        (tmp_path / name).write_text(contents)
    ours, theirs = Text(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    want = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    content = MESSAGES[0]["content"]
    assert ours.encode(MESSAGES) == ours.encode(content) == want
    assert ours.encode(content, chat=False) == theirs(content)["input_ids"]


@pytest.mark.parametrize("kind", ["byte level", "byte fallback", "tidied"])
def test_the_pieces_of_any_reply_add_up_to_what_transformers_decodes(tmp_path, kind):
    if kind == "byte level":
        write_tokenizer(tmp_path)
    else:
        write_sentencepiece(tmp_path, kind == "tidied", clean_up_tokenization_spaces=True)
    ours, theirs = Text(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (theirs.decode(theirs.encode("a .")).endswith("a.")) == (kind == "tidied")
    cat, rng = theirs.encode("猫")[-3:], random.Random(0)
    runs = [cat, cat[:1], cat[1:], [theirs.eos_token_id], [9999], *([n] for n in range(len(WORDS)))]
    for _ in range(400):
        prompt = theirs.encode(
            rng.choice(["a", "a 猫", "a\n", "a\N{REPLACEMENT CHARACTER}", "猫" * 9])
        )
        reply = [token for run in rng.choices(runs, k=rng.randrange(9)) for token in run]
        want = theirs.decode(prompt + reply)[len(theirs.decode(prompt)) :]
        assert "".join(pieces(ours, prompt, reply)) == want


def test_a_character_of_several_tokens_is_streamed_whole(tmp_path):
    write_tokenizer(tmp_path)
    text, words = Text(tmp_path), "né 世界 🎉!"
    tokens = text.encode(words, chat=False)
    assert len(tokens) == len(words.encode())
    assert pieces(text, [END], tokens) == list(words)
    assert pieces(text, [END], tokens[:2]) == ["n", "\N{REPLACEMENT CHARACTER}"]


def test_the_chat_template_is_applied_in_a_sandbox(tmp_path):
    write_tokenizer(tmp_path, "{{ messages.clear() }}")
    with pytest.raises(ModelError, match="unsafe"):
        Text(tmp_path).encode("Hi")
    write_tokenizer(tmp_path, None)
    text = Text(tmp_path)
    assert text.encode("Hi") == text.encode("Hi", chat=False)
    with pytest.raises(InputError, match="no chat template"):
        text.encode(MESSAGES)


def test_the_tokenizer_s_own_end_is_always_a_stop_token(tmp_path):
    write_tokenizer(tmp_path)
    assert Text(tmp_path).stop_tokens == {END}
    edit(tmp_path / "config.json", model_type="llama", eos_token_id=1)
    assert Text(tmp_path).stop_tokens == {END, 1}
    edit(tmp_path / "generation_config.json", eos_token_id=[2, 3])
    assert Text(tmp_path).stop_tokens == {END, 2, 3}
    edit(tmp_path / "genai_config.json", model={"eos_token_id": 4})
    assert Text(tmp_path).stop_tokens == {END, 4}


def test_a_byte_order_mark_changes_nothing_or_is_named(tmp_path):
    write_tokenizer(tmp_path)
    want = Text(tmp_path).encode("Hi")
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE, "utf-8-sig")
    assert Text(tmp_path).encode("Hi") == want
    for path in (tmp_path / "tokenizer_config.json", tmp_path / "tokenizer.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
        with pytest.raises(ModelError, match=f"{path.name} starts with a byte order mark"):
            Text(tmp_path)


@pytest.mark.parametrize("name", [..., "LlamaTokenizer", "GPT2Tokenizer"])
def test_a_tokenizer_with_no_vocabulary_is_refused(tmp_path, name):
    edit(tmp_path / "tokenizer_config.json", tokenizer_class=name)
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        Text(tmp_path)


def test_a_multimodal_checkpoint_s_stop_tokens_and_template_are_found(tmp_path):
    write_tokenizer(tmp_path, None)
    edit(tmp_path / "config.json", model_type="gemma3", text_config={"eos_token_id": [1, 2]})
    edit(tmp_path / "chat_template.json", chat_template=TEMPLATE)
    text = Text(tmp_path)
    assert text.stop_tokens == {END, 1, 2}
    assert text.decode(text.encode("Hi")) == "[user]Hi<end>[assistant]"


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({}, {"temperature": 0}),
        ({"do_sample": True, "top_p": None}, {"temperature": 1}),
        ({"temperature": 0.6, "top_k": -1}, {"temperature": 0.6, "top_k": 0}),
        (
            {"do_sample": False, "temperature": 0.6, "top_k": 1, "repetition_penalty": 1.1},
            {"temperature": 0, "repetition_penalty": 1.1},
        ),
    ],
)
def test_a_model_s_own_sampling_options_are_read(tmp_path, settings, want):
    write_tokenizer(tmp_path)
    edit(tmp_path / "generation_config.json", **settings)
    assert Text(tmp_path).config.sampling() == want
    edit(tmp_path / "generation_config.json", do_sample=True, top_p=7)
    text = Text(tmp_path)  # which `stream` can still use
    with pytest.raises(ModelError, match=r"generation_config\.json: top_p must be"):
        text.config.sampling()
    edit(tmp_path / "genai_config.json", model={}, search=settings)
    assert Text(tmp_path).config.sampling() == want


@pytest.mark.parametrize("write", [write_tokenizer, write_sentencepiece])
def test_the_bytes_of_tokens_add_up_to_their_text(tmp_path, write):
    write(tmp_path)
    text, words = Text(tmp_path), "a né 猫\n🎉 \N{REPLACEMENT CHARACTER}\xad\x7f"
    tokens = text.tokenizer.encode(words, add_special_tokens=False)
    raw = b"".join(map(text.token_bytes, [*tokens, 9999, text.tokenizer.eos_token_id]))
    assert raw.decode().removeprefix(" ") == words + text.tokenizer.eos_token


@pytest.mark.parametrize("write", [write_tokenizer, write_sentencepiece])
def test_a_reply_ends_on_the_token_that_completes_a_stop_string(tmp_path, write):
    write(tmp_path)
    text, rng, letters = Text(tmp_path), random.Random(0), "aant \n猫"
    for _ in range(300):
        stops = ["".join(rng.choices(letters, k=rng.randint(1, 3))) for _ in range(2)]
        tokens = text.encode(".", chat=False)
        whole = text.encode("." + "".join(rng.choices(letters, k=12)), chat=False)
        reader, engine, got = StoppedText(text, tokens, stops), StoppedText(text, tokens, stops), ""
        for token in whole[len(tokens) :]:
            tokens.append(token)
            want = text.decode(tokens).partition(".")[2]
            found = [want.index(each) for each in stops if each in want]
            assert engine.is_complete() == bool(found)
            got += reader.read(len(tokens), last=bool(found) or tokens == whole)
            if found:
                break
        assert (got, reader.has_stopped) == (want[: min(found, default=None)], bool(found))


def test_a_text_far_past_the_context_is_refused_before_it_is_tokenised(tmp_path, monkeypatch):
    write_tokenizer(tmp_path)
    text = Text(tmp_path)
    monkeypatch.delattr(type(text.template), "tokens")
    with pytest.raises(ContextError, match=r"characters, .* context limit of 64"):
        text.prompt("x" * 1_000_000, ReplyOptions(), 64)


def test_threads_may_tokenise_and_decode_at_once(tmp_path):
    write_sentencepiece(tmp_path)  # whose file turns truncation on
    text, prompts = Text(tmp_path), ["a 猫" * size for size in range(1, 200)]

    def work(prompt):
        return text.decode(text.encode(prompt, chat=len(prompt) % 2))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, prompts)) == list(map(work, prompts))
