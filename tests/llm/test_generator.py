"""Text in and text out, from Python and from the command line."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import fusewright as fw
from fusewright import passes
from fusewright.core.system import host_memory
from fusewright.errors import DeviceError, InputError, ModelError, UnsupportedError
from fusewright.llm.checkpoint.files import Stored
from fusewright.llm.engine import Engine
from fusewright.llm.folders import open_decoder
from fusewright.llm.plans import Plans
from fusewright.llm.share import Share
from fusewright.llm.text import Text
from fusewright.runtime.cpu.device import CpuDevice
from fusewright.runtime.targets import find_target
from fusewright.tools.cli.generate import _without_terminal_codes
from tests.llm.tiny_checkpoints import END, edit, greedy, write_tokenizer

pytestmark = pytest.mark.usefixtures("reused_plans")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPORTED = Path(__file__).parent.parent / "exports" / "gpt_oss_int4"


@pytest.fixture
def folder(checkpoint):
    return checkpoint("llama")[0]


WITHOUT_TORCH = """
import atexit, sys
atexit.register(lambda: print(sys.modules["torch"], "onnx" in sys.modules, file=sys.stderr))
import fusewright
from fusewright.tools.cli import main
fusewright.Generator, fusewright.compile
assert "transformers" not in sys.modules
main()
"""


def test_the_command_prints_transformers_greedy_text_without_pytorch(checkpoint, monkeypatch):
    folder, model = checkpoint("llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    want = tokenizer.decode(greedy(model, tokenizer.encode("[user]Hi<end>[assistant]"), 9))
    line = ["generate", folder, "-p", "Hi", "--max-tokens", "9", "--target", "cpu"]
    monkeypatch.setenv("PYTHONPATH", str(Path(fw.__file__).parent.parent), prepend=os.pathsep)
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, *line], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, _without_terminal_codes(want) + "\n"), done.stderr
    for words in ("Loading the weights", "Read 20 tokens", "wrote 9 at", "tokens/s", "None False"):
        assert words in done.stderr
    assert "PyTorch" not in done.stderr
    assert _without_terminal_codes("\x1b[2J\n\tü\u200d") == "\\x1b[2J\n\tü\u200d"


def test_a_reply_ends_at_a_stop_token_or_with_the_context(folder, monkeypatch):
    generator, script = fw.Generator(folder, "cpu", context=8), Text(folder).encode("yes", False)

    def write(_, requests):
        for request in requests:
            for token in [*script, END, *script][len(request.times) :]:
                request.add(token, len(request.times))

    monkeypatch.setattr(Engine, "wait_for", write)
    assert "".join(generator.stream("a", chat=False)) == "yes"
    assert (generator.statistics.tokens, generator.statistics.stopped) == (4, True)
    assert "".join(generator.stream("abcdef", chat=False)) == "ye"
    assert (generator.statistics.tokens, generator.statistics.stopped) == (2, False)
    stopped, cut = generator.generate(["a", "abcdef"], chat=False)
    assert (stopped.text, stopped.tokens, stopped.finish_reason) == ("yes", [*script, END], "stop")
    assert (cut.text, cut.tokens, cut.finish_reason) == ("ye", script[:2], "length")
    assert generator.statistics is cut.statistics and generator.generate([]) == []


def test_a_wrong_argument_is_named_before_anything_is_compiled(folder, tmp_path, monkeypatch):
    monkeypatch.delattr(passes, "plan")
    generator = fw.Generator(folder, "cpu", context=np.int64(64))
    for prompt, words in [
        ("x" * 64, r"has 82 tokens, .* context limit of 64"),
        ("\udcff", "not valid Unicode"),
        ([], "is empty"),
        *((each, "prompt must be a string or") for each in (None, 5, b"x", {"role": "user"})),
        *((each, r"prompt\[0\] must be a message") for each in (["x"], [1.5], [[{}]])),
        ([{"content": "x"}], r'"role" of prompt\[0\]'),
        ([{"role": "user", "text": "x"}], r'"content" of prompt\[0\]'),
        ([{"role": "user", "content": ["x"]}], r'"content" of prompt\[0\]'),
        ([{"role": "tool", "content": ""}], "refuses these messages: no tools"),
    ]:
        with pytest.raises(InputError, match=words):
            generator.stream(prompt)
    with pytest.raises(InputError, match="is empty"):
        generator.stream("", chat=False)
    for prompts in ("x", None, [{"role": "user", "content": "x"}]):
        with pytest.raises(InputError, match="prompts must be a list of prompts"):
            generator.generate(prompts)
    with pytest.raises(InputError, match=r"prompts\[1\]: the prompt has 82 tokens"):
        generator.generate(["x", "x" * 64])
    for name, values in {
        "max_tokens": (None, 0, 2.5, "9", True),
        "temperature": (None, "1", -1, 10**400),
        "top_k": (None, 0.5),
        "top_p": (None, np.ones(2)),
        "seed": ("1", 1.5, -1),
        "chat": (None, "no"),
    }.items():
        for value in values:
            with pytest.raises(InputError, match=f"{name} must be"):
                generator.stream("x", **{name: value})
            with pytest.raises(InputError, match=f"^{name} must be"):
                generator.generate(["x"], **{name: value})
    for name, values in {
        "model": (None, b"x"),
        "target": (None, ["cpu"]),
        "weights": ("int3", 4, []),
        "context": (65, 1, 8.5, "8"),
        "progress": ("no",),
        "warm": ("no",),
        "cache_bytes": (0, 100, 1e9),
        "max_sequences": (0, 2.5, 10**6),
    }.items():
        for value in values:
            with pytest.raises(InputError, match=f"{name} must be"):
                fw.Generator(**{"model": folder, "target": "cpu", name: value})
    with pytest.raises(InputError, match="neither a folder nor a hub name"):
        fw.Generator(tmp_path / "absent", "cpu")
    with pytest.raises(ModelError, match=r"neither a config\.json"):
        fw.Generator(tmp_path, "cpu")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UnsupportedError, match=r'needs transformers.* install "\.\[generate]"'):
        fw.Generator(folder, "cpu")


def test_a_token_that_the_model_lacks_is_refused(copied):
    edit(copied / "tokenizer_config.json", extra_special_tokens=["<new>"])
    with pytest.raises(InputError, match="tokens past the 257 known"):
        fw.Generator(copied, "cpu").stream("<new>")


def test_cache_bytes_bounds_the_cache_and_so_the_context(folder):
    generator = fw.Generator(folder, "cpu", cache_bytes=50_000, max_sequences=1)
    (reply,) = generator.generate(["x" * 17], chat=False)
    caches = [x for name, x in generator._engine.runner.state.items() if name.startswith("cache")]
    assert 40_000 < sum(each.nbytes for each in caches) <= 50_000
    assert (len(reply.tokens), reply.finish_reason) == (32 - 17, "length")
    with pytest.raises(InputError, match=r"context limit of 32; see .*cache_bytes"):
        generator.stream("x" * 32, chat=False)
    with pytest.raises(InputError, match=r"cache_bytes must be at least .* to hold 64 tokens"):
        fw.Generator(folder, "cpu", cache_bytes=50_000, context=64)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_warm_generator_compiles_nothing_for_any_length_or_batch(folder, device, monkeypatch):
    generator = fw.Generator(folder, device, max_sequences=2, warm=True)
    monkeypatch.delattr(Plans, "compile")
    prompts = [letter * size for letter, size in zip("abcde", (1, 2, 17, 63, 40), strict=True)]
    for some, temperature in [(prompts, 0), (prompts, 1), (prompts[2:3], 0), (prompts[:1], 1)]:
        replies = generator.generate(some, chat=False, max_tokens=3, temperature=temperature)
        assert all(reply.tokens for reply in replies)


def test_an_exported_decoder_s_replies_take_turns_and_its_cache_grows(tmp_path, monkeypatch):
    write_tokenizer(exported := shutil.copytree(EXPORTED, tmp_path / "exported"))
    monkeypatch.setattr("fusewright.llm.budget._LEAST_CAPACITY", 16)
    generator, options = fw.Generator(exported, "cpu"), {"chat": False, "max_tokens": 6}
    left = generator.stream("ab", **options)
    first, prompts = next(left), ["ab", "c" * 19, "ab"]
    (started := generator.stream("ab", **options)).start()
    short, long, again = generator.generate(prompts, **options)
    while generator.step():
        pass
    assert [delta.text for delta in started.ready()] == [short.text]
    assert short.text == again.text == first + "".join(left) != long.text
    assert long.text == "".join(generator.stream(prompts[1], **options))


def test_an_exported_decoder_says_how_to_run_under_a_launcher():
    with pytest.raises(InputError, match="shard=False"):
        open_decoder(EXPORTED, find_target("cpu").chip, share=Share(0, 2))


def test_a_model_that_is_too_large_is_refused_before_its_matrices_are_read(folder, monkeypatch):
    read, dimensions = Stored.__array__, set()
    monkeypatch.setattr(Stored, "__array__", lambda s, **_: dimensions.add(len(s.shape)) or read(s))
    with monkeypatch.context() as patch:
        patch.setattr(CpuDevice, "free_bytes", lambda _: 1000)
        with pytest.raises(DeviceError, match=r"for weights and .* 64 tokens, but the CPU has"):
            fw.Generator(folder, "cpu", weights="int4")
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 1000)
    with pytest.raises(DeviceError, match="of memory, but the host has 1,000"):
        fw.Generator(folder, "cpu")
    assert dimensions == {1}


@pytest.mark.parametrize("source", ["checkpoint", "exported"])
def test_a_generator_does_not_depend_on_its_files(copied, source):
    if source == "exported":
        shutil.rmtree(copied)
        write_tokenizer(shutil.copytree(EXPORTED, copied))

    def reply(generator):
        return "".join(generator.stream("Hi", max_tokens=8))

    want, generator = (
        reply(fw.Generator(copied, "cpu", context=32)),
        fw.Generator(copied, "cpu", context=32),
    )
    for path in copied.iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    assert reply(generator) == want != ""
    for path in copied.iterdir():
        path.write_bytes(b"")
    assert reply(generator) == want


def test_a_checkpoint_s_code_is_neither_run_nor_a_reason_to_refuse(copied, monkeypatch):
    monkeypatch.setattr("builtins.input", pytest.fail)
    (copied / "own.py").write_text("raise SystemExit('it ran')")
    edit(copied / "config.json", auto_map={"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"})
    classes = {"AutoTokenizer": ["own.C", None]}
    edit(copied / "tokenizer_config.json", auto_map=classes, tokenizer_class="C")
    assert fw.Generator(copied, "cpu").stream("Hi").statistics.prompt_tokens == 20


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_gives_transformers_greedy_tokens():
    messages = [{"role": "user", "content": "Explain why the sky is blue."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    got = "".join(fw.Generator(SMOLLM2, "cpu").stream(messages, max_tokens=24))
    assert got == tokenizer.decode(greedy(model, prompt, 24))


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_answers_sensibly_in_int4():
    generator = fw.Generator(SMOLLM2, "cpu", weights="int4")
    assert "Paris" in "".join(generator.stream("What is the capital of France?", max_tokens=40))
    assert generator.statistics.stopped
