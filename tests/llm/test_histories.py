"""A history in OpenAI's form reaches the model whole, whatever its template knows."""

import copy
import json

import pytest

from fusewright.errors import InputError
from fusewright.llm.options import ReplyOptions
from tests.llm.chat_templates import TEMPLATES, TOOLS, text_of

pytestmark = pytest.mark.usefixtures("reused_plans")


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, city):
    function = {"name": "rain", "arguments": json.dumps({"city": city})}
    return {"id": f"call_{number:024}", "type": "function", "function": function}


USER = said("user", "ASKED")
HISTORY = [
    said("developer", "RULES"),
    said("system", [{"type": "text", "text": "LAWS"}]),
    said("user", "HELLO", name=None),
    said("assistant", "HI", tool_calls=[], reasoning_content=None, refusal=None),
    said("user", [{"type": "text", "text": "WHAT"}, {"type": "text", "text": "NOW"}]),
    said("assistant", None, tool_calls=[call(1, "OSLO"), call(2, "LIMA")], reasoning="HM"),
    said("tool", "SNOW", tool_call_id=call(1, "")["id"]),
    said("tool", [{"type": "text", "text": "FOG"}], tool_call_id=call(2, "")["id"]),
]


def shown(family, messages, **options):
    text = text_of(family)
    return text.decode(text.prompt(messages, ReplyOptions(**options)).tokens)


@pytest.mark.parametrize("family", TEMPLATES)
def test_nothing_of_a_history_is_dropped(family):
    before = copy.deepcopy((HISTORY, TOOLS))
    for later in [], [said("assistant", "COLD"), said("system", "AMENDED"), USER]:
        text = shown(family, HISTORY + later, tools=TOOLS)
        words = ["RULES", "LAWS", "HELLO", "HI", "WHAT\nNOW", "OSLO", "LIMA", "SNOW", "FOG"]
        words += ["WET", "clock", *(each["content"] for each in later)]
        assert [x for x in words if text.count(x) != 1] == []
        assert text.index("OSLO") < text.index("SNOW") and text.index("LIMA") < text.index("FOG")
        assert '\\"city' not in text and "None" not in text
        assert ("HM" in text) == (family in ("hermes", "xml", "gemma4", "harmony"))
    assert before == (HISTORY, TOOLS)


def test_a_history_that_the_template_knows_is_written_as_transformers_does():
    calls = [{"type": "function", "function": {"name": "rain", "arguments": {"city": "Oslo"}}}]
    messages = [said("system", "A"), USER, said("assistant", "B", tool_calls=calls)]
    messages += [said("tool", "C"), said("assistant", "D", reasoning_content="E"), USER]
    options = {"tools": TOOLS, "add_generation_prompt": True, "tokenize": False}
    want = text_of("hermes").tokenizer.apply_chat_template(
        messages, enable_thinking=False, **options
    )
    assert shown("hermes", messages, tools=TOOLS, template_args={"enable_thinking": False}) == want
    assert "WET" not in shown("hermes", messages, tools=TOOLS, tool_choice="none")


def test_results_go_with_their_calls_by_id():
    text = shown("harmony", [*HISTORY[:-2], HISTORY[-1], HISTORY[-2]], tools=TOOLS)
    assert text.index("OSLO") < text.index("SNOW") < text.index("LIMA") < text.index("FOG")


def test_reasoning_and_content_beside_a_call_are_joined_where_only_one_may_be():
    message = said("assistant", "WAIT", reasoning_content="HM", tool_calls=[call(1, "OSLO")])
    assert "HM\n\nWAIT" in shown("harmony", [USER, message, said("tool", "SNOW")])


@pytest.mark.parametrize(
    ("family", "raw", "has_call"),
    [
        ("harmony", "<|channel|>analysis<|message|>HM<|end|><|channel|>final<|message|>YES", False),
        (
            "harmony",
            "<|channel|>analysis<|message|>HM<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.rain <|constrain|>json<|message|>{"city": "OSLO"}',
            True,
        ),
        ("hermes", "<think>\nHM\n</think>\n\nYES", False),
        ("xml", "HM\n</think>\n\nYES", False),
        (
            "gemma4",
            '<|channel>thought\nHM<channel|><|tool_call>call:rain{city:<|"|>OSLO<|"|>}<tool_call|>',
            True,
        ),
    ],
)
def test_a_reply_s_whole_text_may_stand_for_its_parts(family, raw, has_call):
    parts = {"content": None, "tool_calls": [call(1, "OSLO")]} if has_call else {}
    apart = said("assistant", "YES", reasoning_content="HM") | parts
    after = said("tool", "SNOW") if has_call else USER
    want = shown(family, [USER, apart, after], tools=TOOLS)
    assert shown(family, [USER, said("assistant", raw), after], tools=TOOLS) == want


def test_a_template_that_reads_only_parts_gets_parts():
    template = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{{ p.to }}{% endfor %}"
    messages = [USER, said("user", [{"type": "text", "text": "A", "to": "B"}])]
    assert shown(template + "{% endfor %}", messages) == "ASKEDAB"


def test_the_end_of_the_model_s_turn_is_a_stop_token():
    for family, names in {
        "hermes": {"<|done|>"},
        "gemma4": {"<|done|>", "<|tool_response>"},
        "harmony": {"<|return|>", "<|call|>"},
    }.items():
        text = text_of(family)
        assert {text.decode([each]) for each in text.template.stop_tokens} == names


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (said("user", [{"type": "image_url", "image_url": {}}]), "type 'image_url'; only text"),
        (said("user", [{"type": "input_audio"}]), "type 'input_audio'"),
        (said("user", [{"image": "cat.png"}]), "type 'image'"),
        (said("user", [{"type": "text", "text": 1}]), r'"text" of a part of prompt\[1\]'),
        (said("user", None), r'"content" of prompt\[1\]'),
        (said("assistant", "", reasoning=1), '"reasoning" of'),
        (said("assistant", "", tool_calls="rain"), '"tool_calls" of'),
        (said("assistant", "", tool_calls=[{"function": {}}]), '"name" of tool call 0'),
        (said("assistant", "", tool_calls=[{"name": "f", "arguments": "{"}]), '"arguments" of'),
        (said("assistant", "", tool_calls=[call(1, "\udcff")]), "not valid Unicode"),
    ],
)
def test_a_wrong_message_is_named(message, words):
    with pytest.raises(InputError, match=words):
        shown("hermes", [USER, message, USER])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": TOOLS[0]}, "tools must be a list"),
        ({"tools": ["rain"]}, r"tools\[0\] must be a tool"),
        ({"tools": [{"type": "web_search"}]}, r'"type" of tools\[0\]'),
        ({"tools": [{"name": 'a"b'}]}, r'"name" of tools\[0\]'),
        ({"tools": [{"name": "f", "parameters": {"type": "string"}}]}, '"parameters" of'),
        ({"tools": [{"name": "f", "parameters": {"default": b""}}]}, "is not JSON"),
        ({"tools": TOOLS * 2}, "the same name"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": "rain"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "f"}}}, "one of the tools"),
        ({"tools": TOOLS, "chat": False}, "need a chat template"),
        ({"template_args": [1]}, "template_args must be"),
        ({"template_args": {"chat_template": "x"}}, "cannot set 'chat_template'"),
        ({"template_args": {"messages": []}}, "cannot set 'messages'"),
        ({"template_args": {"documents": 1}}, "refuses these messages"),
        ({"json_schema": "{}"}, "json_schema must be"),
        *(({"stop": each}, "^stop m") for each in ("", [""], [1], 1, ["a"] * 65, "a" * 1025)),
    ],
)
def test_a_wrong_option_is_named(options, words):
    with pytest.raises(InputError, match=words):
        shown("hermes", "Hi", **options)
