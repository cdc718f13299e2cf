"""Text to tokens and back: a model folder's tokenizer, chat template and stop tokens."""

from __future__ import annotations

import importlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from fusewright.errors import InputError, ModelError, UnsupportedError
from fusewright.frontend.checkpoint_files import read_json

Messages = Sequence[Mapping[str, Any]]

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UnsupportedError(
            f'generating text needs {name}, of the extra "generate": pip install {name}'
        ) from None


class Text:
    def __init__(self, folder: Path) -> None:
        path, tokenizers = folder / "tokenizer.json", extra("tokenizers")
        if not path.is_file():
            raise ModelError(f"{folder} has no tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # it raises nothing narrower
            raise ModelError(f"{path} is not a tokenizer: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        settings = read_json(folder / "tokenizer_config.json")
        self._named_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, dict | str)
        }
        self._template = _template(folder, settings)
        self.stop_tokens = _stop_tokens(folder)

    def encode(self, prompt: str | Messages, chat: bool = True) -> list[int]:
        """A string is one user's message, if `chat` is set and the model has a template."""
        if not isinstance(prompt, str):
            text, whole = self._render(prompt), True
        elif chat and self._template is not None:
            text, whole = self._render([{"role": "user", "content": prompt}]), True
        else:
            text, whole = prompt, False
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=not whole).ids)
        except TypeError:
            raise InputError("the prompt is not valid Unicode") from None

    def pieces(self, tokens: Iterable[int], before: Sequence[int] = ()) -> Iterator[str]:
        """The text as it grows. A character that spans several tokens comes when it is whole.

        A token's text can depend on the one before it, so they are decoded together.
        """
        window, context = list(before[-1:]), len(before[-1:])
        for token in tokens:
            window.append(token)
            piece = self._added(window, context)
            if piece and not piece.endswith(_INCOMPLETE):
                yield piece
                window, context = window[context:], len(window) - context
        if rest := self._added(window, context):
            yield rest

    def _added(self, window: list[int], context: int) -> str:
        old, new = (self._tokenizer.decode(ids, False) for ids in (window[:context], window))
        return str(new[len(old) :])

    def _render(self, messages: Messages) -> str:
        if self._template is None:
            raise InputError("the model has no chat template, so its prompt must be a string")
        jinja, sandbox = extra("jinja2"), extra("jinja2.sandbox")
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
        variables = self._named_tokens | {"messages": messages, "add_generation_prompt": True}
        variables |= {"tools": None, "documents": None}
        try:
            return str(environment.from_string(self._template).render(variables))
        except (jinja.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise ModelError(f"the chat template failed: {error}") from None


def _template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text("utf-8")
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    return template if isinstance(template, str) else None


def _stop_tokens(folder: Path) -> frozenset[int]:
    for name in ("genai_config.json", "generation_config.json", "config.json"):
        settings = read_json(folder / name)
        if (tokens := settings.get("model", settings).get("eos_token_id")) is not None:
            return frozenset(tokens if isinstance(tokens, list) else [tokens])
    return frozenset()


def _to_json(value: object, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {message}")
