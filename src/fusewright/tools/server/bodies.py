"""The JSON of the two kinds of request, checked and put into a generator's words."""

from __future__ import annotations

import codecs
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from fusewright.tools.server.refusals import HttpRefusal, invalid, unsupported

_MOST_CHOICES = 128
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SAMPLING = {
    *("temperature", "top_p", "top_k", "min_p", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}

# Parameters of OpenAI, vLLM and llama.cpp that change a reply, with the values that do not.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("audio", "functions", "moderation", "suffix", "web_search_options"), ()),
    "function_call": ("none",),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    **dict.fromkeys(("guided_choice", "guided_grammar", "guided_json", "guided_regex"), ()),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "stop_token_ids", "structured_outputs"), ()),
    **dict.fromkeys(("chat_template", "documents", "logits_processors", "prompt_embeds"), ()),
    **dict.fromkeys(("prompt_logprobs", "truncate_prompt_tokens", "thinking_token_budget"), ()),
    **dict.fromkeys(("cache_salt", "grammar", "json_schema", "lora", "reasoning"), ()),
    **dict.fromkeys(("include_stop_str_in_output", "use_beam_search", "min_tokens"), (0,)),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids", "n_probs"), (0,)),
    **dict.fromkeys(("dry_multiplier", "dynatemp_range", "mirostat", "mirostat_mode"), (0,)),
    **dict.fromkeys(("top_a", "xtc_probability"), (0,)),
    **dict.fromkeys(("include_reasoning", "length_penalty", "tfs_z", "typical_p"), (1,)),
    "n_predict": (-1,),
    "top_n_sigma": (-1, 0),
}

_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(fail_fast=True)]  # or a million bad items are a million errors
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Alternatives = Annotated[int, Field(ge=0, le=20)]
_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Count = Annotated[int, Field(ge=1)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _Schema(_Strict):
    value: dict[str, Any] = Field({}, alias="schema")


class _ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None
    value: dict[str, Any] | None = Field(None, alias="schema")  # where llama.cpp takes it

    def wanted(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        if self.type == "json_schema" and self.json_schema is None and self.value is None:
            raise invalid("response_format.json_schema", "is required")
        return (self.json_schema.value if self.json_schema else self.value) or {"type": "object"}


class RequestBody(_Strict):
    """What both kinds have. An option that is None is left to the model's own default."""

    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: Annotated[int, Field(ge=1, le=_MOST_CHOICES)] = 1
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    stop: Any = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] = -1
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: dict[str, Any] = {}
    ignore_eos: bool | None = None
    response_format: _ResponseFormat | None = None

    source: ClassVar[str]  # the parameter that has the prompt
    refused: ClassVar[Mapping[str, tuple[object, ...]]]
    defaults: ClassVar[Mapping[str, object]] = {}  # for what is left out, and not for null

    @classmethod
    def parse(cls, data: bytes) -> Self:
        data = data.removeprefix(codecs.BOM_UTF8)
        try:  # its cache of strings would keep thousands of short prompts
            given = from_json(data, allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise HttpRefusal(400, f"the body is not JSON: {error}", "invalid_json") from None
        if not isinstance(given, dict):
            raise HttpRefusal(400, "the body must be a JSON object", "invalid_json")
        given = {key: x for key, x in {**cls.defaults, **given}.items() if x is not None}
        for name, idle in {**cls.refused, "best_of": (1, given.get("n"))}.items():
            is_empty = given.get(name) in ("", [], {}) and name != "web_search_options"
            if name in given and given[name] not in idle and not is_empty:
                raise unsupported(name)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
        name = "".join(f"[{x}]" if isinstance(x, int) else f".{x}" for x in first["loc"])[1:]
        if first["type"] == "missing":
            raise invalid(name, "is required", "missing_required_parameter")
        reason = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise invalid(name, reason.replace("Input should", "must"))

    def reworded(self, message: str) -> str:
        """A generator's errors have its own names for some parameters."""
        names = {"prompt[": f"{self.source}[", "template_args": "chat_template_kwargs"}
        for old, new in {**names, "json_schema": "the schema of response_format"}.items():
            message = message.replace(old, new, 1)
        return message

    @property
    def alternatives(self) -> int | None:
        """For each token's logprob, or None for no logprobs."""
        raise NotImplementedError

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        """For `Generator.replies`."""
        options = self.model_dump(include=_SAMPLING, exclude_none=True)
        if self.top_k == -1:  # vLLM's word for all
            options["top_k"] = 0
        if self.top_p == 0:
            options |= {"top_p": 1.0, "temperature": 0.0}
        if self.seed != -1:  # which is random to vLLM and llama.cpp
            options["seed"] = self.seed % 2**64
        if self.logit_bias:
            options["logit_bias"] = _biases(self.logit_bias)
        if self.stop is not None:
            options["stop"] = _stop_strings(self.stop)
        if self.response_format:
            options["json_schema"] = self.response_format.wanted()
        if most := self.max_completion_tokens or self.max_tokens:
            options["max_tokens"] = most
        return options | {"n": self.n, "logprobs": self.alternatives}


class ChatBody(RequestBody):
    messages: Annotated[_List[dict[str, Any]], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    tools: _List[dict[str, Any]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: _Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    source = "messages"
    refused = _UNSUPPORTED | {"echo": (False,), "add_special_tokens": (False,)}

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def prompts(self) -> list[Any]:
        for place, message in enumerate(self.messages):
            if message.get("role") not in _ROLES:  # a template may skip it, or write it as it is
                raise invalid(f"messages[{place}].role", f"must be one of {', '.join(_ROLES)}")
            for key in filter(message.get, ("audio", "function_call")):
                raise unsupported(f"messages[{place}].{key}")
        return [self.messages]

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        named = {"reasoning_effort", "add_generation_prompt", "continue_final_message"}
        arguments = self.model_dump(include=named, exclude_none=True)
        if self.reasoning_effort is not None:  # for templates that have only a switch
            arguments["enable_thinking"] = self.reasoning_effort != "none"
        return {
            **super().options(),
            **_offered(self.tools, self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "template_args": arguments | self.chat_template_kwargs,
        }


class CompletionBody(RequestBody):
    prompt: Any
    logprobs: _Alternatives | None = None
    echo: bool = False

    source = "prompt"
    refused = _UNSUPPORTED | {"add_special_tokens": (True,), "tools": ()}
    defaults: ClassVar[Mapping[str, object]] = {"max_tokens": 16}

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    def prompts(self) -> list[Any]:
        given = self.prompt
        is_several = isinstance(given, list) and given and isinstance(given[0], str | list)
        return list(given) if is_several else [given]

    def options(self) -> dict[str, Any]:
        for each in self.prompts():
            if not (isinstance(each, str) or (type(each) is list and {*map(type, each)} <= {int})):
                raise invalid("prompt", "must be a string, a list of token ids, or a list of those")
        if self.echo and self.logprobs is not None:
            raise unsupported("echo", " with logprobs, since a prompt's tokens are not scored")
        return super().options() | {"chat": False}


def _offered(tools: list[dict[str, Any]], choice: Any) -> dict[str, Any]:
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        try:
            names = {each["function"]["name"] for each in choice["allowed_tools"]["tools"]}
            tools = [each for each in tools if each["function"]["name"] in names]
            choice = choice["allowed_tools"]["mode"]
        except (KeyError, TypeError):
            raise invalid("tool_choice", "must have a mode and a list of functions") from None
        if len(tools) < len(names):
            raise invalid("tool_choice", "allows a function that is not among the tools")
    return {"tools": tools, "tool_choice": choice}


def _biases(given: Mapping[str, Any]) -> dict[int, float]:
    for token, bias in given.items():
        is_id = token.isascii() and token.isdigit() and len(token) <= 10
        if not is_id or type(bias) not in (int, float) or not -100 <= bias <= 100:
            raise invalid("logit_bias", "must map token ids to numbers from -100 to 100")
    return {int(token): bias for token, bias in given.items()}


def _stop_strings(given: Any) -> list[str]:
    strings = given if isinstance(given, list) else [given]
    if not all(isinstance(each, str) for each in strings):
        raise invalid("stop", "must be a string or a list of strings")
    return [each for each in strings if each]
