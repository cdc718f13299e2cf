"""The commands `chat` and `generate`, with a model whose replies are scripted."""

import io
import sys

import pytest

from fusewright.llm.engine import Engine
from fusewright.llm.text import Text
from tests.llm import tiny_checkpoints
from tests.llm.tiny_checkpoints import END, edit

pytestmark = pytest.mark.usefixtures("reused_plans")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_checkpoints.llama(folder := tmp_path_factory.mktemp("llama"))
    edit(folder / "config.json", max_position_embeddings=256)
    edit(folder / "generation_config.json", do_sample=True, temperature=0.6, top_k=20)
    return folder


@pytest.fixture
def model(folder, monkeypatch):
    """Says its `script` to every prompt, where a `^` is Ctrl-C, and keeps its `requests`."""

    class Scripted:
        script, requests, text = "Yes.", {}, Text(folder)

    def write(_, requests):
        (request,) = requests
        Scripted.requests[request] = Scripted.text.decode(request.tokens[: request.prompt])
        if not request.is_over:
            if Scripted.script[(place := len(request.times)) :].startswith("^"):
                raise KeyboardInterrupt
            request.add([*Scripted.text.encode(Scripted.script, False), END][place], place)

    monkeypatch.setattr(Engine, "wait_for", write)
    return Scripted


@pytest.fixture
def chat(fusewright, folder, monkeypatch):
    def run(typed, options="", is_terminal=False):
        stream = io.TextIOWrapper(io.BytesIO(typed), "utf-8")
        monkeypatch.setattr(stream, "isatty", lambda: is_terminal)
        monkeypatch.setattr(sys, "stdin", stream)
        return fusewright(f"chat {folder} --target cpu {options}")

    return run


def test_a_chat_keeps_its_history_and_shows_reasoning_apart(chat, model):
    model.script = "<think>Hm\x1b[2J</think>\nYes\x07."
    typed = "\N{BYTE ORDER MARK}One\r\n\nTwo\n/clear\nThree\n/exit\nFour\n"
    status, out, err = chat(typed.encode(), "--system Be --top-k 3")
    assert (status, out) == (0, "Yes\\x07.\n" * 3)
    assert err.count("Thinking: Hm\\x1b[2J") == 3 and "\x1b" not in err
    first, second, third = model.requests.values()
    assert first == "[system]Be<end>[user]One<end>[assistant]" == third.replace("Three", "One")
    assert second == f"{first}Yes\x07.<end>[user]Two<end>[assistant]"
    assert {(x.sampling.temperature, x.sampling.top_k, x.end) for x in model.requests} == {
        (0.6, 3, 256)
    }


def test_a_full_context_forgets_the_earliest_turns(chat, model):
    status, out, err = chat(b"".join(b"Message %d\n" % n for n in range(9)), "--system Be")
    assert (status, out) == (0, "Yes.\n" * 9) and "The context is full" in err
    last = list(model.requests.values())[-1]
    assert last.startswith("[system]Be<end>[user]Message") and "Message 7" in last
    assert "Message 0" not in last and max(each.prompt for each in model.requests) <= 192


def test_on_a_terminal_an_interrupt_or_a_bad_message_ends_only_its_turn(chat, model):
    model.script, typed = "Ye^s.", b"One\\\nmore\n" + b"x" * 300 + b"\n\xff\nTwo\n"
    status, out, err = chat(typed, is_terminal=True)
    assert (status, out, err.count("Interrupted.")) == (0, "Ye\nYe\n", 2)
    assert "leaves no room for a reply" in err and "not valid Unicode" in err
    last = list(model.requests.values())[-1]
    assert last == "[user]One\nmore<end>[assistant]Ye<end>[user]Two<end>[assistant]"
    assert chat(b"One\nTwo\n")[:2] == (130, "Ye\n")
    assert chat(b"x" * 300)[0] == 1


def test_generate_passes_its_options_on_and_not_the_model_s_own(fusewright, folder, model):
    model.script, line = "<think>a</think>b. c", f"generate {folder} -p Hi --target cpu"
    status, out, _ = fusewright(f"{line} --stop zz --stop . --min-p 0.1 --presence-penalty 1")
    assert (status, out) == (0, "<think>a</think>b\n")
    (chosen,) = (each.sampling for each in model.requests)
    assert (chosen.temperature, chosen.min_p, chosen.presence_penalty) == (0, 0.1, 1)
    for options, words in {
        "--json-schema '{a'": "--json-schema is not JSON",
        "--json-schema absent.json": "absent.json",
        "--template-args [1]": "template_args must be",
        "--min-p 2": "min_p must be",
    }.items():
        status, _, err = fusewright(f"{line} {options}")
        assert status == 1 and words in err and "Loading" not in err
