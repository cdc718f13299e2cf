"""Text in and text out, from Python and from the command line."""

import sys

import pytest
import torch
import transformers
from generation.tiny_checkpoints import END, greedy, write_tokenizer

import fusewright as fw
from fusewright import pipeline
from fusewright.cli import main
from fusewright.cli.generate import _without_terminal_codes
from fusewright.errors import DeviceError, InputError, ModelError, UnsupportedError
from fusewright.generation.loop import Loop
from fusewright.generation.text import Text
from fusewright.runtime.cpu.device import CpuDevice

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def folder(checkpoint):
    return checkpoint("llama")[0]


def test_the_command_prints_transformers_greedy_text(checkpoint, monkeypatch, capsys):
    folder, model = checkpoint("llama")
    text = Text(folder)
    line = ["fusewright", "generate", str(folder), "-p", "Hi", "--max-tokens", "9"]
    monkeypatch.setattr(sys, "argv", [*line, "--target", "cpu"])
    want = "".join(text.pieces(greedy(model, text.encode("Hi"), 9)))
    with pytest.raises(SystemExit, match="0"):
        main()
    printed = capsys.readouterr()
    assert printed.out == _without_terminal_codes(want) + "\n"
    for words in ("Loading the weights", "Read 20 tokens", "wrote 9 at", "tokens/s"):
        assert words in printed.err
    assert _without_terminal_codes("\x1b[2J\n\tü\u200d") == "\\x1b[2J\n\tü\u200d"


def test_a_reply_ends_at_a_stop_token_or_with_the_context(folder, monkeypatch):
    generator, script = fw.Generator(folder, "cpu", context=8), Text(folder).encode("yes", False)
    monkeypatch.setattr(Loop, "prepare", lambda *_: None)
    monkeypatch.setattr(Loop, "tokens", lambda _, p, count, s: [*script, END, *script][:count])
    assert "".join(generator.stream("a", chat=False)) == "yes"
    assert (generator.statistics.tokens, generator.statistics.stopped) == (4, True)
    assert "".join(generator.stream("abcdef", chat=False)) == "ye"
    assert (generator.statistics.tokens, generator.statistics.stopped) == (2, False)


def test_what_cannot_work_is_refused_before_anything_is_compiled(folder, tmp_path, monkeypatch):
    monkeypatch.delattr(pipeline, "plan")
    generator = fw.Generator(folder, "cpu", weights="int4")
    for prompt, options, words in [
        ("x" * 64, {"chat": False}, r"has 64 tokens, .* context limit of 64"),
        ("", {"chat": False}, "is empty"),
        ("\udcff", {}, "not valid Unicode"),
        ("x", {"max_tokens": 0}, "max_tokens"),
        ([{"role": "tool", "content": ""}], {}, "refuses these messages: no tools"),
    ]:
        with pytest.raises(InputError, match=words):
            generator.stream(prompt, **options)
    for model, options, words in [
        (folder, {"weights": "int3"}, "int4 or int8"),
        (folder, {"context": 65}, "2 to 64"),
        (tmp_path / "absent", {}, "neither a folder nor a hub name"),
    ]:
        with pytest.raises(InputError, match=words):
            fw.Generator(model, "cpu", **options)
    with pytest.raises(ModelError, match=r"neither a config\.json"):
        fw.Generator(tmp_path, "cpu")
    monkeypatch.setattr(CpuDevice, "free_bytes", lambda _: 1000)
    with pytest.raises(
        DeviceError, match=r"for weights and .* cache of 64 tokens, but the CPU has"
    ):
        fw.Generator(folder, "cpu")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(UnsupportedError, match='extra "generate": pip install tokenizers'):
        fw.Generator(folder, "cpu")


def test_a_character_of_several_tokens_is_streamed_whole(folder):
    text, words = Text(folder), "né 世界 🎉!"
    tokens = text.encode(words, chat=False)
    assert len(tokens) == len(words.encode())
    assert list(text.pieces(tokens, before=[END])) == list(words)
    assert list(text.pieces(tokens[:2])) == ["n", "\N{REPLACEMENT CHARACTER}"]


def test_the_chat_template_is_applied_in_a_sandbox(folder, tmp_path):
    text = Text(folder)
    assert "".join(text.pieces(text.encode("Hi"))) == "[user]Hi<end>[assistant]"
    write_tokenizer(tmp_path, "{{ messages.clear() }}")
    with pytest.raises(ModelError, match="unsafe"):
        Text(tmp_path).encode("Hi")
    write_tokenizer(tmp_path, None)
    assert Text(tmp_path).encode("Hi") == text.encode("Hi", chat=False)


@pytest.mark.hub
def test_smollm2_gives_transformers_greedy_tokens():
    messages = [{"role": "user", "content": "Explain why the sky is blue."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    got = "".join(fw.Generator(SMOLLM2, "cpu").stream(messages, max_tokens=24))
    assert got == tokenizer.decode(greedy(model, prompt, 24))


@pytest.mark.hub
def test_smollm2_answers_sensibly_in_int4():
    generator = fw.Generator(SMOLLM2, "cpu", weights="int4")
    assert "Paris" in "".join(generator.stream("What is the capital of France?", max_tokens=40))
    assert generator.statistics.stopped
