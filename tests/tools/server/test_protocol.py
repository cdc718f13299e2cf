"""What OpenAI's own client gets."""

import json
import math
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.tools.server.serving import CHAT, COMPLETIONS, HELLO, chunks_of

MODEL = "org/tiny"
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Rome"]}},
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def chat(client, **options):
    return client.chat.completions.create(**{"model": MODEL, "messages": HELLO, **options})


def streamed(client, **options):
    """What the client makes of the chunks."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state = ChatCompletionStreamState()
    for chunk in chat(client, stream=True, stream_options={"include_usage": True}, **options):
        type(chunk).model_validate(chunk.to_dict())
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def whole(client, **options):
    answer = chat(client, **options)
    return type(answer).model_validate(answer.to_dict())


def complete(client, prompt, **options):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return client.completions.create(model=MODEL, prompt=prompt, **options)


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


def test_the_model_is_listed_and_no_other_is_served(client):
    import openai

    (listed,) = client.models.list()
    assert (listed.id, listed.object, listed.max_model_len) == (MODEL, "model", 256)
    assert client.models.retrieve(MODEL) == listed
    for ask in (lambda: client.models.retrieve("other"), lambda: chat(client, model="other")):
        with pytest.raises(openai.NotFoundError, match=MODEL) as raised:
            ask()
        assert raised.value.code == "model_not_found"


@both_ways
def test_a_chat_of_several_turns_has_the_generators_replies(client, generator, ask):
    messages, options = [], {"max_tokens": 9, "temperature": 0.8, "seed": 3}
    for line in ("Hello", "Grüße \u2028 世界", "And?"):
        messages.append({"role": "user", "content": line})
        (expected,) = generator.generate([messages], **options)
        answer = ask(client, messages=messages, **options)
        (choice,), usage = answer.choices, answer.usage
        assert (choice.message.role, choice.message.content) == ("assistant", expected.content)
        assert choice.finish_reason == expected.finish_reason
        counts = expected.statistics.prompt_tokens, len(expected.tokens)
        assert (usage.prompt_tokens, usage.completion_tokens) == counts
        assert usage.total_tokens == sum(counts)
        messages.append(choice.message.model_dump())  # with its nulls


def test_32_clients_at_once_each_get_the_reply_that_they_get_alone(client):
    def reply(number):
        options = {"max_tokens": 4 + number % 5, "temperature": number % 2, "seed": number}
        messages = [{"role": "user", "content": f"{number} " * (1 + number % 7)}]
        ask = streamed if number % 3 else whole
        return ask(client, messages=messages, **options).choices[0].message.content

    with ThreadPoolExecutor(32) as pool:
        together = list(pool.map(reply, range(32)))
    assert together == [*map(reply, range(32))] and len(set(together)) > 16


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"top_k": 3, "top_p": 0.7}, None),
        ({"min_p": 0.5}, None),
        ({"presence_penalty": -2, "frequency_penalty": -1.5}, None),
        ({"repetition_penalty": 0.2}, None),
        ({"repeat_penalty": 0.2}, {"repetition_penalty": 0.2}),
        ({"logit_bias": {"40": 100}}, {"logit_bias": {40: 100}}),
        ({"top_p": 0}, {"temperature": 0}),
        ({"seed": -5, "top_k": -1}, {"seed": 2**64 - 5}),
        ({"max_completion_tokens": 2}, {"max_tokens": 2}),
        ({"reasoning_effort": "low"}, {"template_args": {"reasoning_effort": "low"}}),
        (
            {"chat_template_kwargs": {"reasoning_effort": "high"}},
            {"template_args": {"reasoning_effort": "high"}},
        ),
    ],
)
def test_each_option_reaches_the_generator(client, generator, sent, meant):
    usual = {"max_tokens": 24, "temperature": 1, "seed": 1}
    text = chat(client, extra_body=usual | sent).choices[0].message.content
    assert text == generator.generate([HELLO], **usual | (meant or sent))[0].content
    assert text != generator.generate([HELLO], **usual)[0].content


def test_what_is_left_out_is_the_models_own(client, generator, monkeypatch):
    own = {"temperature": 5.0, "top_k": 4}
    monkeypatch.setattr(type(generator), "defaults", own)
    for given in ({}, {"top_k": 0}, {"temperature": 0}):
        answer = chat(client, max_tokens=12, seed=1, extra_body={"top_k": None} | given)
        (expected,) = generator.generate([HELLO], max_tokens=12, seed=1, **own | given)
        assert answer.choices[0].message.content == expected.content


def test_a_chat_runs_to_the_end_of_the_context_and_a_completion_to_16_tokens(client):
    endless = {"extra_body": {"ignore_eos": True}}
    for most in (None, 10**30):
        answer = chat(client, max_tokens=most, **endless)
        assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (256, "length")
    assert complete(client, "a", **endless).usage.completion_tokens == 16
    assert complete(client, "a", max_tokens=None, **endless).usage.total_tokens == 256


@both_ways
def test_choices_are_numbered_and_their_prompt_counts_once(client, generator, ask):
    options = {"n": 3, "max_tokens": 6, "temperature": 1, "seed": 7}
    answer, expected = ask(client, **options), generator.generate([HELLO], **options)
    texts = [(each.index, each.message.content) for each in answer.choices]
    assert texts == [*enumerate(each.content for each in expected)]
    assert answer.usage.prompt_tokens == expected[0].statistics.prompt_tokens
    assert answer.usage.completion_tokens == sum(len(each.tokens) for each in expected)


@both_ways
@pytest.mark.parametrize("stop", ["two", ["", "e two", "three"]])
def test_a_stop_string_ends_the_reply_and_is_left_out(client, script, ask, stop):
    script("one two three")
    answer = ask(client, stop=stop)
    assert answer.choices[0].message.content == ("one " if stop == "two" else "on")
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("stop", 7)


@both_ways
def test_a_chats_logprobs(client, generator, ask):
    (expected,) = generator.generate([HELLO], max_tokens=5, logprobs=3)
    options = {"max_tokens": 5, "temperature": 0}
    found = ask(client, logprobs=True, top_logprobs=3, **options).choices[0].logprobs.content
    assert [bytes(each.bytes) for each in found] == [each.bytes for each in expected.logprobs]
    for each, other in zip(found, expected.logprobs, strict=True):
        assert [x.logprob for x in each.top_logprobs] == pytest.approx(
            [x.logprob for x in other.top], abs=1e-4
        )
        assert (each.token, each.logprob) == (
            each.top_logprobs[0].token,
            each.top_logprobs[0].logprob,
        )
    assert ask(client, logprobs=True, **options).choices[0].logprobs.content[0].top_logprobs == []
    assert ask(client, **options).choices[0].logprobs is None


def test_a_completions_logprobs_tell_parts_of_characters_apart(client, script):
    script("aéb")
    found = complete(client, "a", logprobs=20, max_tokens=4).choices[0].logprobs
    assert found.tokens == ["a", "bytes:\\xc3", "bytes:\\xa9", "b"]
    assert found.text_offset == [0, 1, 1, 2]
    for token, logprob, top in zip(
        found.tokens, found.token_logprobs, found.top_logprobs, strict=True
    ):
        assert top[token] == logprob and len(top) in (20, 21) and math.isfinite(logprob)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("as_ids", [False, True])
def test_prompts_come_as_lists_or_ids_and_are_echoed(client, generator, stream, as_ids):
    texts, options = ["Once", "Twice é"], {"n": 2, "max_tokens": 4, "temperature": 1, "seed": 2}
    prompts = [generator._text.encode(each, chat=False) for each in texts] if as_ids else texts
    expected = generator.generate(texts, chat=False, **options)
    answer, found = complete(client, prompts, echo=True, stream=stream, **options), [""] * 4
    for chunk in answer if stream else [answer]:
        for choice in chunk.choices:
            found[choice.index] += choice.text
    assert found == [texts[n // 2] + each.text for n, each in enumerate(expected)]
    assert complete(client, prompts[1], **options).choices[0].text == expected[2].text
    assert stream or answer.usage.prompt_tokens == 12


@both_ways
def test_reasoning_and_calls_come_apart_and_go_back_in(client, script, ask):
    calls = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Rome")]
    script("<think>Hm</think>" + "".join(f"<tool_call>{json.dumps(x)}</tool_call>" for x in calls))
    (choice,) = ask(client, tools=[WEATHER]).choices
    message = choice.message
    assert (choice.finish_reason, message.content or None) == ("tool_calls", None)
    assert message.reasoning == message.reasoning_content == "Hm"
    made = [each.function for each in message.tool_calls]
    assert [{"name": x.name, "arguments": json.loads(x.arguments)} for x in made] == calls
    results = [{"role": "tool", "tool_call_id": x.id, "content": "3"} for x in message.tool_calls]
    assert len({each["tool_call_id"] for each in results}) == 2
    again = ask(client, tools=[WEATHER], messages=[*HELLO, message, *results], max_tokens=1)
    assert again.usage.prompt_tokens > 200
    (single,) = ask(client, tools=[WEATHER], parallel_tool_calls=False).choices
    assert len(single.message.tool_calls) == 1


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "function": {"name": "weather"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [WEATHER]}},
    ],
)
def test_a_call_can_be_required(client, choice):
    """The bias is against "h", or the model would <think> the context full."""
    options = {"tool_choice": choice, "parallel_tool_calls": False, "logit_bias": {"71": -100}}
    (call,) = chat(client, tools=[CLOCK, WEATHER], **options).choices[0].message.tool_calls
    assert call.function.name == "weather"
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Rome")


def test_a_reply_follows_its_response_format(client):
    import pydantic

    class Verdict(pydantic.BaseModel):
        guilty: bool

    parsed = client.chat.completions.parse(model=MODEL, messages=HELLO, response_format=Verdict)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    free = chat(client, response_format={"type": "json_object"}, logit_bias={"92": 100})  # "}"
    assert json.loads(free.choices[0].message.content) == {}


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_usage_is_streamed_as_asked(server, path):
    def chunks(**options):
        body = {"messages": HELLO, "prompt": "Hi", "max_tokens": 8, "ignore_eos": True}
        _, data, headers = server.call(path, body | {"stream": True, "stream_options": options})
        assert headers["content-type"].startswith("text/event-stream")
        return chunks_of(data)

    plain = chunks()
    assert not any("usage" in each for each in plain) and len({x["id"] for x in plain}) == 1
    *earlier, last = [each["choices"][0]["finish_reason"] for each in plain]
    assert last == "length" and not any(earlier)
    *earlier, last = chunks(include_usage=True)
    assert {each["usage"] for each in earlier} == {None}
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 8)
    running = chunks(include_usage=True, continuous_usage_stats=True)
    counts = [each["usage"]["completion_tokens"] for each in running]
    assert counts == sorted(counts) and counts[-2:] == [8, 8]


def test_harmless_parameters_are_ignored(server):
    idle = {"user": "u", "store": True, "metadata": {"a": "b"}, "service_tier": "auto", "new": 1}
    idle |= {"best_of": 1, "suffix": "", "min_tokens": 0, "stop_token_ids": [], "typical_p": 1.0}
    idle |= {"modalities": ["text"], "tools": [], "tool_choice": "none", "stream_options": None}
    body = {"messages": HELLO, "max_tokens": 3, "seed": 1}
    marked = b"\xef\xbb\xbf" + json.dumps(body | idle).encode()  # as Windows saves a file
    first, second = (json.loads(server.call(CHAT, each)[1])["choices"] for each in (body, marked))
    assert first == second
