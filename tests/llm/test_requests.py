"""A request's options, from `Generator` to its reply."""

import json

import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright.errors import InputError
from fusewright.llm.arguments import ContextError
from fusewright.llm.engine import Engine
from fusewright.llm.records import Completion
from fusewright.llm.requests import TextRequest
from fusewright.llm.runner import StepRunner
from tests.llm.chat_templates import TEMPLATES, TOOLS, tokenizer_of
from tests.llm.tiny_checkpoints import END, edit, logits_of

pytestmark = pytest.mark.usefixtures("reused_plans")

DRAWN = {"chat": False, "temperature": 3.0, "seed": 5, "max_tokens": 20}


@pytest.fixture(scope="module")
def generator(checkpoint):
    return fw.Generator(checkpoint("llama")[0], "cpu", max_sequences=2)


def letters(generator):
    """Biases that leave only a few letters."""
    return dict.fromkeys(generator._text.encode("abc", chat=False), 100)


def test_an_unknown_option_is_named_beside_the_known_ones(generator):
    with pytest.raises(TypeError, match=r"no option 'max_new_tokens', only max_tokens, .* top_p"):
        generator.stream("x", max_new_tokens=3)
    with pytest.raises(TypeError, match="`replies` and `generate` take n"):
        generator.stream("x", n=2)


def test_a_stop_string_cuts_text_tokens_logprobs_and_statistics_alike(generator):
    options = DRAWN | {"logit_bias": letters(generator), "logprobs": 0}
    (whole,) = generator.generate(["x"], **options)
    options["stop"] = ["never", stop := whole.text[7:10]]
    at = whole.text.index(stop)
    (cut,) = generator.generate(["x"], **options)
    assert (cut.text, cut.content, cut.finish_reason) == (whole.text[:at], cut.text, "stop")
    assert (cut.tokens, cut.logprobs) == (whole.tokens[: at + 3], whole.logprobs[: at + 3])
    assert (cut.statistics.tokens, cut.statistics.stopped) == (at + 3, True)
    assert "".join(generator.stream("x", **options)) == cut.text
    deltas = list(generator.stream("x", **options).deltas())
    assert Completion.of(deltas, cut.statistics) == cut
    assert [each.finish_reason for each in deltas] == [None] * (at + 2) + ["stop"]
    (unmet,) = generator.generate(["x"], **options | {"stop": [whole.text[-2:] + "!", "x"]})
    assert (unmet.text, unmet.finish_reason) == (whole.text, "length")


def test_logprobs_are_the_model_s_with_the_tokens_bytes(generator, checkpoint):
    prompt = [5, 6, 7]
    (reply,) = generator.generate([prompt], logprobs=3, **DRAWN)
    logits = logits_of(checkpoint("llama")[1], prompt + reply.tokens[:-1])[len(prompt) - 1 :]
    want = torch.tensor(logits).log_softmax(-1).numpy()
    assert [each.token for each in reply.logprobs] == reply.tokens
    for each, row in zip(reply.logprobs, want, strict=True):
        assert [x.token for x in each.top] == np.argsort(-row)[:3].tolist()
        assert all(x.logprob == pytest.approx(row[x.token], abs=1e-4) for x in (each, *each.top))
    raw = b"".join(each.bytes for each in reply.logprobs if each.token != END)
    assert raw.decode(errors="replace") == reply.text
    assert generator.generate([prompt], max_tokens=1)[0].logprobs is None


def test_n_replies_count_up_from_the_seed_and_share_their_prompt_s_pages(generator, monkeypatch):
    read, blocks = StepRunner.read, []
    monkeypatch.setattr(StepRunner, "read", lambda self, x: blocks.extend(x) or read(self, x))
    prompts = ["p" * 33, "q" * 33]
    replies = generator.generate(prompts, n=3, **DRAWN)
    assert len(blocks) == 2 * 32 // generator._engine.plans.sizes.page
    alone = [generator.stream(x, **DRAWN | {"seed": seed}) for x in prompts for seed in (5, 6, 7)]
    assert [each.text for each in replies] == ["".join(each) for each in alone]
    unseeded = generator.generate(["x"], n=3, **DRAWN | {"seed": None, "ignore_eos": True})
    assert len({tuple(each.tokens) for each in unseeded}) == 3


def test_token_ids_are_a_prompt_as_they_are(generator):
    tokens, want = generator._text.encode("Hi"), "".join(generator.stream("Hi", max_tokens=5))
    for prompt in tokens, tuple(tokens), np.array(tokens), list(np.array(tokens)):
        assert "".join(generator.stream(prompt, max_tokens=5)) == want
    assert generator.decode(tokens) == "[user]Hi<end>[assistant]"
    for prompt, words in [
        ([1, -1], r"prompt\[1\] must be a whole number"),
        ([1, "a"], r"prompt\[1\] must be a whole number"),
        ([True], r"prompt\[0\] must be a whole number"),
        ([10**30], "tokens past the 257 known"),
    ]:
        with pytest.raises(InputError, match=words):
            generator.stream(prompt)
    with pytest.raises(ContextError, match=r"prompts\[0\]: the prompt has 64 tokens"):
        generator.generate([[1] * 64])
    with pytest.raises(InputError, match="prompts must be a list of prompts"):
        generator.generate(tokens)
    with pytest.raises(InputError, match="n must be"):
        generator.generate([tokens], n=0)


def test_ignore_eos_goes_on_past_a_stop_token(generator):
    options = {"logit_bias": {END: 100}, "max_tokens": 3}
    (ended,), (going,) = (generator.generate(["x"], ignore_eos=x, **options) for x in (False, True))
    assert (ended.text, ended.tokens, ended.finish_reason) == ("", [END], "stop")
    assert (going.text, going.finish_reason) == ("<end>" * 3, "length")


def test_one_thread_reads_many_replies_and_waits_for_none(generator):
    want = generator.generate(["x"], n=3, **DRAWN)
    *replies, closed = generator.replies("x", n=4, **DRAWN)
    deltas = [[] for _ in replies]
    for each in closed, *replies:
        each.start()
        assert each.ready() == []
    assert generator.step() and generator.load.running + generator.load.waiting == 4
    closed.close()
    while generator.step():
        for each, found in zip(replies, deltas, strict=True):
            found += each.ready()
    for found, whole in zip(deltas, want, strict=True):
        assert Completion.of(found, whole.statistics) == whole and len(found) > 1
    assert closed.ready() == replies[0].ready() == [] and generator.load.pages_held == 0


def test_a_reply_follows_a_schema(generator):
    pytest.importorskip("llguidance")
    schema = {"type": "array", "items": {"enum": [1, "a"]}, "minItems": 2, "maxItems": 2}
    options = {"temperature": 1, "seed": 0, "json_schema": schema, "max_tokens": 40}
    blanks = dict.fromkeys(generator._text.encode(" \t\r\n", chat=False), -100)
    for reply in generator.generate(["x"], n=4, logit_bias=blanks, **options):
        assert reply.finish_reason == "stop"
        assert [each in (1, "a") for each in json.loads(reply.content)] == [True, True]
    with pytest.raises(InputError, match="json_schema cannot be used"):
        generator.stream("x", json_schema={"type": "colour"})


def test_an_error_of_one_request_is_raised_after_its_text(generator, monkeypatch):
    add = TextRequest.add

    def failing(self, *given):
        add(self, *given)
        self.error = InputError("no way on") if len(self.times) == 2 else None

    monkeypatch.setattr(TextRequest, "add", failing)
    reply = generator.stream("x", logit_bias=letters(generator))
    assert len(next(reply) + next(reply)) == 2
    with pytest.raises(InputError, match="no way on"):
        next(reply)
    assert list(reply) == []


def test_a_chat_with_channels_goes_on_through_a_call_and_its_result(copied, monkeypatch):
    tokenizer = tokenizer_of(TEMPLATES["harmony"])
    tokenizer.save_pretrained(copied)
    edit(copied / "config.json", max_position_embeddings=512)
    generator, prompts = fw.Generator(copied, "cpu"), []
    monkeypatch.setattr(generator._decoder, "vocabulary", len(tokenizer))
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"
    scripts = {
        False: thought + 'commentary to=functions.rain<|message|>{"city":"Oslo"}<|call|>more',
        True: thought + "final<|message|>Snow.<|return|>more",
    }

    def write(_, requests):
        for request in requests:
            prompts.append(prompt := tokenizer.decode(request.tokens[: request.prompt]))
            for token in tokenizer.encode(scripts["SNOW" in prompt])[len(request.times) :]:
                request.add(token, len(request.times))

    monkeypatch.setattr(Engine, "wait_for", write)
    history = [{"role": "user", "content": "Rain?"}]
    (first,) = generator.generate([history], tools=TOOLS)
    (call,) = first.tool_calls
    assert (first.reasoning, first.content, first.finish_reason) == ("Hm.", "", "tool_calls")
    assert (call.name, call.arguments) == ("rain", '{"city": "Oslo"}')
    assert first.text == scripts[False].removesuffix("<|call|>more")
    streamed = list(generator.stream(history, tools=TOOLS).deltas())
    assert Completion.of(streamed, first.statistics) == first
    history += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "SNOW"}]
    second = generator.stream(history, tools=TOOLS).completion()
    assert second.message == {"role": "assistant", "content": "Snow.", "reasoning_content": "Hm."}
    assert second.finish_reason == "stop" and call.arguments in prompts[-1]
