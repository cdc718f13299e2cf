"""A reply comes apart alike however it is cut, and a grammar allows only what comes apart."""

import json
import random
import re
from copy import copy

import numpy as np
import pytest

from fusewright.errors import InputError
from fusewright.llm.chat.lark import LarkWriter
from fusewright.llm.grammars import Constraint, Grammars
from fusewright.llm.options import ReplyOptions
from tests.llm.chat_templates import TEMPLATES, TOOLS, WEATHER, text_of

GIVEN = {"city": 'Zü\n"x"', "days": 3, "zip": "123", "flags": [True, False]}
JSON, RAIN, CLOCK = json.dumps(GIVEN), ("rain", GIVEN), ("clock", {})
OBJECT, EMPTY = f'{{"name": "rain", "arguments": {JSON}}}', '{"name": "clock", "arguments": "{}"}'
ELEMENTS = (
    '<tool_call>\n<function=rain>\n<parameter=city>\nZü\n"x"\n</parameter>\n<parameter=days>\n3\n'
    "</parameter>\n<parameter=zip>\n123\n</parameter>\n<parameter=flags>\n[True, false]\n"
    "</parameter>\n</function>\n</tool_call>"
)
BRACES = 'call:rain{city:<|"|>Zü\n"x"<|"|>,days:3,flags:[true,false],zip:<|"|>123<|"|>}'
PYTHON = """rain(city='Zü\\n"x"', days=3, zip="123", flags=[True, false])"""
ANALYSIS, FINAL = (f"<|channel|>{name}<|message|>" for name in ("analysis", "final"))
NEXT, TO_RAIN = "<|end|><|start|>assistant", "to=functions.rain"

# A family, a reply, and its reasoning, content and calls.
REPLIES = [
    ("hermes", " Plain <think>text</think> \n", "", " Plain <think>text</think> \n", []),
    ("hermes", "\n<think>\na < b\n\nc\n</think>\n\nYes.", "a < b\n\nc", "Yes.", []),
    ("hermes", "<think>cut </thi", "cut </thi", "", []),
    ("hermes", "<thi", "", "<thi", []),
    ("hermes", f"<think><tool_call>{EMPTY}</think>", f"<tool_call>{EMPTY}", "", []),
    (
        "hermes",
        f"So:\n<tool_call>\n{OBJECT}\n</tool_call>\n<tool_call>{EMPTY}</tool_call>\nDone.",
        *("", "So:\nDone.", [RAIN, CLOCK]),
    ),
    ("hermes", f"<tool_call>{OBJECT}\n", "", "", [RAIN]),
    (
        "hermes",
        '<tool_call>{"name": "rain", "arguments": {"city": "</tool_call>"}}</tool_call>',
        *("", "", [("rain", {"city": "</tool_call>"})]),
    ),
    ("xml", f"Hm.\n</think>\n\nOne moment.\n\n{ELEMENTS}", "Hm.", "One moment.", [RAIN]),
    ("llama", OBJECT.replace("arguments", "parameters"), "", "", [RAIN]),
    ("llama", f"<|python_tag|>{OBJECT}; {EMPTY}", "", "", [RAIN, CLOCK]),
    ("llama", f"Say {OBJECT}", "", f"Say {OBJECT}", []),
    ("llama", ' {"name": "Ada"}', "", ' {"name": "Ada"}', []),
    ("mistral list", f"[TOOL_CALLS] [{OBJECT}, {EMPTY}]", "", "", [RAIN, CLOCK]),
    (
        "mistral",
        f"[THINK]Hm.[/THINK]Well.[TOOL_CALLS]rain[ARGS]{JSON}[TOOL_CALLS]clock[ARGS]{{}}",
        *("Hm.", "Well.", [RAIN, CLOCK]),
    ),
    ("mistral ids", f"[TOOL_CALLS]rain[CALL_ID]a1b2c3d4e[ARGS]{JSON}", "", "", [RAIN]),
    ("granite", f"<|tool_call|>[{OBJECT}]", "", "", [RAIN]),
    ("granite", "<think>Hm.</think>\n<response>\nYes.\n</response>", "Hm.", "Yes.", []),
    ("phi", f"<|tool_call|>[{OBJECT}]<|/tool_call|>", "", "", [RAIN]),
    ("phi", f"functools[{OBJECT}]", "", "", [RAIN]),
    ("phi", "<think>Hm.</think>Yes.", "Hm.", "Yes.", []),
    ("olmo", f"<function_calls>{PYTHON}\nclock()</function_calls>", "", "", [RAIN, CLOCK]),
    (
        "gemma4",
        f"<|channel>thought\nHm.<channel|><|tool_call>{BRACES}<tool_call|>",
        *("Hm.", "", [RAIN]),
    ),
    ("no tools", f"<tool_call>{OBJECT}</tool_call>", "", "", [RAIN]),
    ("harmony", f"{ANALYSIS}Hm.{NEXT}{FINAL} Yes.", "Hm.", " Yes.", []),
    ("harmony", f"{ANALYSIS}A{NEXT}{ANALYSIS}B{FINAL}C{NEXT}{FINAL}D", "A\nB", "C\nD", []),
    ("harmony", f"{ANALYSIS}Hm.{NEXT}<|channel|>fin", "Hm.", "", []),
    ("harmony", "to be, with no header", "", "to be, with no header", []),
    ("harmony", "<|channel|>Dear Ada", "", "Dear Ada", []),
    ("harmony", "<|channel|>" + "word " * 60, "", "word " * 60, []),
    ("harmony", "<|channel|>final <|constrain|>JSON<|message|>{}", "", "{}", []),
    ("harmony", f" {TO_RAIN}<|channel|>commentary json<|message|>{JSON}", "", "", [RAIN]),
    (
        "harmony",
        f"<|channel|>commentary<|message|>Wait.{NEXT}"
        f"<|channel|>commentary {TO_RAIN} <|constrain|>json<|message|>{JSON}",
        *("", "Wait.", [RAIN]),
    ),
    ("harmony", f"<|channel|>commentary {TO_RAIN}<|message|>{{", "", f"{TO_RAIN} {{", []),
    ("harmony", "<|channel|>analysis to=python<|message|>1", "", "to=python 1", []),
]


def splitter_of(family, prompt="Hi", has_marks=True, **options):
    return text_of(family, has_marks).prompt(prompt, ReplyOptions(**options)).splitter


def split(splitter, pieces):
    splitter = copy(splitter)
    parts = [*(splitter.feed(each, False) for each in pieces[:-1]), splitter.feed(pieces[-1], True)]
    calls = [(name, json.loads(given)) for each in parts for name, given in each.calls]
    return "".join(x.reasoning for x in parts), "".join(x.content for x in parts), calls


@pytest.mark.parametrize("case", REPLIES, ids=lambda case: case[0])
def test_a_reply_comes_apart_alike_wherever_it_is_cut(case):
    family, text, *want = case
    splitter = splitter_of(family, tools=TOOLS)
    for pieces in [[*text, ""], *([text[:at], text[at:]] for at in range(len(text) + 1))]:
        assert list(split(splitter, pieces)) == want, pieces


@pytest.mark.parametrize("family", TEMPLATES)
def test_any_jumble_of_marks_comes_apart_alike_streamed_and_whole(family):
    rng, texts = random.Random(0), [text for name, text, *_ in REPLIES if name == family]
    bits = [bit for text in texts for bit in re.split(r"(<[^<>]*>|\[[A-Z_/]*\]|\s)", text) if bit]
    for splitter in splitter_of(family), splitter_of(family, tools=TOOLS):
        for _ in range(150):
            text = "".join(rng.choices([*bits, *texts, " ", "\n"], k=rng.randrange(8)))
            assert split(splitter, [*text, ""]) == split(splitter, [text]), text


@pytest.mark.parametrize(
    "inside",
    [
        OBJECT[:-9],
        OBJECT.replace("rain", "unknown"),
        OBJECT.replace("3,", "NaN,"),
        OBJECT.replace("123", "\\ud800"),
        '{"name": "rain", "arguments": [1]}',
        '{"name": ["rain"]}',
        f"{OBJECT} and more",
        "[]",
        "[" * 100_000,
    ],
    ids=range(9),
)
def test_a_malformed_call_stays_text(inside):
    text, splitter = f"A \n<tool_call>{inside}</tool_call>", splitter_of("hermes", tools=TOOLS)
    assert split(splitter, [text]) == ("", text, [])
    assert split(splitter, [f"{text}<tool_call>{EMPTY}"]) == ("", text, [CLOCK])


def test_only_the_calls_that_were_allowed_are_calls():
    text = f"<tool_call>{OBJECT}</tool_call><tool_call>{EMPTY}</tool_call>"
    for options in {}, {"tools": TOOLS, "tool_choice": "none"}, {"tools": []}:
        assert split(splitter_of("hermes", **options), [text]) == ("", text, [])
    one = splitter_of("hermes", tools=TOOLS, parallel_tool_calls=False)
    assert split(one, [text]) == ("", "", [RAIN])


def test_reasoning_and_content_are_given_as_they_come():
    splitter = splitter_of("hermes", tools=TOOLS)
    parts = [splitter.feed(each, False) for each in ("<think>A", " b", "</think>C", " <", "d")]
    assert [each.reasoning + each.content for each in parts] == ["A", " b", "C", "", " <d"]


def test_where_the_prompt_leaves_the_reply_decides_what_its_start_is():
    going_on = {"continue_final_message": True}
    for family, begun, want in [
        ("hermes", "<think>So", ("a", "b", [])),
        ("hermes", "So", ("", " a</think>b", [])),
    ]:
        prompt = [{"role": "user", "content": "<think>"}, {"role": "assistant", "content": begun}]
        assert split(splitter_of(family, prompt, template_args=going_on), [" a</think>b"]) == want
    raw = splitter_of("hermes", "<think>", chat=False)
    assert split(raw, ["<think>a</think>b"]) == ("", "<think>a</think>b", [])


def any_replies(family, has_marks, count, **options):
    """The parts of replies that take any token which the grammar allows."""
    pytest.importorskip("llguidance")
    text, rng = text_of(family, has_marks), random.Random(0)
    splitter, lark = (
        splitter_of(family, "Hi", has_marks, **options),
        LarkWriter(text.template.added),
    )
    start = splitter.grammar(lark, options.get("json_schema"), 5)
    grammar = Grammars(text.tokenizer, 288, text.stop_tokens).compile(lark.grammar(start))
    for _ in range(count):
        constraint, tokens = Constraint(grammar, 0), []
        while not text.stop_tokens & set(tokens[-1:]):
            bits = np.unpackbits(constraint.allowed(tokens).view(np.uint8), bitorder="little")
            tokens.append(int(rng.choice(np.flatnonzero(bits))))
        yield split(splitter, [text.decode(tokens[:-1])])


def is_weather(given):
    return (
        given.keys() <= WEATHER["properties"].keys()
        and len(given["city"]) <= 8
        and given.get("days", 0) in range(10)
        and given.get("unit", "C") in ("C", "F")
        and len(given.get("zip") or "") <= 5
        and re.fullmatch("[0-9]{2}", given.get("code", "00"))
        and set(map(type, given.get("flags", []))) <= {bool}
    )


@pytest.mark.parametrize("has_marks", [True, False], ids=["marks are tokens", "marks are text"])
@pytest.mark.parametrize("family", TEMPLATES)
def test_a_call_that_is_forced_is_always_read_and_follows_its_schema(family, has_marks):
    named = {"type": "function", "function": {"name": "rain"}}
    for _, content, calls in any_replies(family, has_marks, 6, tools=TOOLS, tool_choice=named):
        assert not content and [name for name, _ in calls] == ["rain"] and is_weather(calls[0][1])
    names = set()
    for _, content, calls in any_replies(family, has_marks, 8, tools=TOOLS, tool_choice="required"):
        assert calls and not content
        assert all(is_weather(given) if name == "rain" else given == {} for name, given in calls)
        names |= {name for name, _ in calls}
    assert names == {"rain", "clock"}


@pytest.mark.parametrize(
    ("family", "arguments", "reasons"),
    [
        *((each, {}, True) for each in ("hermes", "xml", "gemma4", "mistral", "harmony")),
        ("hermes", {"enable_thinking": False}, False),
        ("llama", {}, False),
    ],
)
def test_a_schema_binds_the_content_and_leaves_the_reasoning_free(family, arguments, reasons):
    options = {"json_schema": WEATHER | {"additionalProperties": False}, "template_args": arguments}
    replies = list(any_replies(family, True, 8, **options))
    assert all(is_weather(json.loads(content)) for _, content, _ in replies)
    assert any(reasoning for reasoning, _, _ in replies) == reasons
    either = list(any_replies(family, True, 12, tools=TOOLS, **options))
    assert {(bool(content), bool(calls)) for _, content, calls in either} == {(1, 0), (0, 1)}


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced():
    unique = {"type": "array", "items": {"type": "null"}, "maxItems": 1, "uniqueItems": True}
    tool = {"name": "f", "parameters": {"properties": {"a": unique}}}
    assert next(any_replies("hermes", True, 1, tools=[tool], tool_choice="required"))[2]
    with pytest.raises(InputError, match="uniqueItems"):
        next(
            any_replies("hermes", True, 1, tools=[tool | {"strict": True}], tool_choice="required")
        )
