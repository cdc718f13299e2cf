"""Small chat templates, each with the marks and the quirks of one family's."""

import functools
import re
from pathlib import Path

import transformers

from fusewright.llm.text import Text
from tests.llm.tiny_checkpoints import byte_tokenizer


def _turns(call="", result="{{ m.content }}", thought="", opening="", first="", hint=""):
    return (
        f"{{# {hint} #}}{first}{{% if tools %}}{{{{ tools | tojson }}}}{{% endif %}}"
        "{% for m in messages %}<|turn|>{{ m.role }}\n"
        f"{{% if m.role == 'tool' %}}{result}{{% else %}}{thought}{{{{ m.content + '' }}}}"
        f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{% endfor %}}{{% endif %}}"
        f"<|done|>{{% endfor %}}{{% if add_generation_prompt %}}<|turn|>assistant\n{opening}"
        "{% endif %}"
    )


def _refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('not so') }}}}{{% endif %}}"


_ARGUMENTS, _EACH = "{{ f.arguments | tojson }}", "{% for k, v in f.arguments.items() %}"
_THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_ONLY_FIRST = "{% for m in messages[1:] %}" + _refusing("m.role == 'system'") + "{% endfor %}"
_SHORT_ID = _refusing("c.id | length != 9")

TEMPLATES = {
    "hermes": _turns(
        f"<tool_call>{{{{ f.name }}}}{_ARGUMENTS}</tool_call>",
        thought=_THOUGHT,
        opening="{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    ),
    "xml": _turns(
        f"<tool_call>{_EACH}<parameter={{{{ k }}}}>{{{{ v }}}}{{% endfor %}}</tool_call>",
        thought=_THOUGHT,
        opening="<think>\n",
        first=_ONLY_FIRST,
    ),
    "llama": _turns(_refusing("not loop.first") + _ARGUMENTS, hint="ipython <|python_tag|>"),
    "mistral list": _turns(
        f"{_SHORT_ID}[TOOL_CALLS]{_ARGUMENTS}",
        _refusing("m.tool_call_id | length != 9") + "{{ m.content }}",
    ).replace("in messages", "in messages if m.role != 'system' or messages[-1].role == 'user'"),
    "mistral": _turns(f"[TOOL_CALLS]{{{{ f.name }}}}[ARGS]{_ARGUMENTS}", hint="[THINK][/THINK]"),
    "mistral ids": _turns(f"{_SHORT_ID}[TOOL_CALLS][CALL_ID]{{{{ c.id }}}}[ARGS]{_ARGUMENTS}"),
    "granite": _turns(hint="<|tool_call|> <think> <response>"),
    "phi": _turns(
        thought="{% if m.tools %}<|tool|>{{ m.tools + '' }}{% endif %}",
        hint="<|tool_call|><|/tool_call|>",
    ).replace("if tools", "if false"),
    "olmo": _turns(f"<function_calls>{_EACH}{{{{ k }}}}={{{{ v }}}}{{% endfor %}}"),
    "gemma4": _turns(
        f'<|tool_call>{_EACH}{{{{ k }}}}:<|"|>{{{{ v }}}}{{% endfor %}}<tool_call|>',
        "<|tool_response>{{ m.name + m.content }}",
        "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}<channel|>{% endif %}",
    ),
    "no tools": "{% for m in messages %}"
    + _refusing("m.role != loop.cycle('user', 'assistant')")
    + "<|turn|>{{ m.content + '' }}<|done|>{% endfor %}<|turn|>",
    "harmony": (
        "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
        "{% for m in messages %}"
        "{% if m.role in ('system', 'developer') %}{% if loop.first %}{{ m.content }}{% endif %}"
        "{% elif 'tool_calls' in m %}"
        + _refusing("m.content and m.thinking")
        + "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>"
        "to=functions.{{ m.tool_calls[0].function.name }}<|constrain|>"
        "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>{% else %}"
        + _refusing("'<|channel|>' in m.content")
        + "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}"
        "{% endfor %}{# <|return|> #}<|start|>assistant"
    ),
}

WEATHER = {
    "type": "object",
    "properties": {
        "days": {"type": "integer", "minimum": 0, "maximum": 9},
        "city": {"type": "string", "maxLength": 8},
        "unit": {"$ref": "#/$defs/unit"},
        "zip": {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["city"],
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "rain", "description": "WET", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "clock"}},
]


def tokenizer_of(template, has_marks=True):
    """A token for each byte, and one for each of the template's marks."""
    tokenizer = byte_tokenizer()
    if has_marks:
        marks = re.findall(r'<\|[\w"/]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]', template)
        tokenizer.add_special_tokens(sorted(set(marks)))
        tokenizer.add_tokens(sorted(set(re.findall("</?(?:think|tool_call)>", template))))
    return transformers.TokenizersBackend(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=template
    )


@functools.cache
def text_of(family, has_marks=True):
    return Text(Path(family), (tokenizer_of(TEMPLATES.get(family, family), has_marks), {}))
