"""Text to tokens and back, by transformers: the tokenizer, the chat template and stop tokens."""

from __future__ import annotations

import codecs
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusewright.errors import InputError, ModelError
from fusewright.llm import arguments
from fusewright.llm.arguments import Messages
from fusewright.llm.checkpoint.files import read_json
from fusewright.llm.checkpoint.libraries import extra, transformers_reading

EXPORTED = "genai_config.json"

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "config.json",
)
_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_TIDIED = 3  # the most characters, from a space on, that tidying may yet change


@dataclass(frozen=True)
class Cursor:
    """How much of a growing list of tokens has been given out as text."""

    start: int  # a token's text depends on those before it, so decoding starts earlier
    end: int


class Text:
    """It reads the folder's files now, and never again."""

    def __init__(self, folder: Path) -> None:
        tokenizer = self._tokenizer = _tokenizer(folder)
        self.stop_tokens = _stop_tokens(folder) | ({tokenizer.eos_token_id} - {None})
        # The first call changes the tokenizer's settings, which is not safe among threads. It also
        # shows whether spaces are tidied, which transformers declines for BPE, with a warning.
        with transformers_reading(f"the tokenizer of {folder}"):
            probe = tokenizer.encode("a . ," if tokenizer.clean_up_tokenization_spaces else "")
            self._tidies = tokenizer.decode(probe) != self._decode(probe, tidy=False)

    def encode(self, prompt: str | Messages, chat: bool = True) -> list[int]:
        """A string is one user's message, if `chat` is set and the model has a template."""
        if isinstance(prompt, str) and chat and self._tokenizer.chat_template:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str):
            return list(self._tokenizer.encode(_valid(prompt), verbose=False))
        return self._encode_chat(arguments.messages(prompt))

    def piece(
        self, tokens: Sequence[int], cursor: Cursor, last: bool, end: int | None = None
    ) -> tuple[str, Cursor]:
        """The text from the cursor to `end`, once no later token can change it; the next cursor.

        The pieces add up to what transformers decodes. tokenizers' DecodeStream would not do: it
        raises on stray bytes, and cannot give what it holds back when a reply ends.
        """
        window = list(tokens[cursor.start : end])
        if not last and self._in_a_run_of_bytes(window[-1]):
            return "", cursor
        text = self._decode(window, self._tidies)
        open_ended = text.endswith("\N{REPLACEMENT CHARACTER}") or (
            self._tidies and " " in self._decode(window, tidy=False)[-_TIDIED:]
        )
        if open_ended and not last:
            return "", cursor
        piece = text[len(self._decode(window[: cursor.end - cursor.start], self._tidies)) :]
        return piece, Cursor(cursor.end, cursor.start + len(window)) if piece else cursor

    def _in_a_run_of_bytes(self, token: int) -> bool:
        """Such a run is decoded as one. A token that the tokenizer lacks does not end it."""
        name = self._tokenizer.convert_ids_to_tokens(token)
        return name is None or _BYTE.fullmatch(name) is not None

    def _decode(self, tokens: list[int], tidy: bool) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=tidy))

    def _encode_chat(self, messages: Messages) -> list[int]:
        if not self._tokenizer.chat_template:
            raise InputError("the model has no chat template, so its prompt must be a string")
        for message in messages:
            _valid(str(message.get("content")))
        try:
            tokens = self._tokenizer.apply_chat_template(
                messages,
                add_generation_prompt=True,
                return_dict=False,
                tokenizer_kwargs={"verbose": False},
            )
        except Exception as error:  # whatever the template's expressions raise
            if type(error) is extra("jinja2").TemplateError:  # from its `raise_exception`
                raise InputError(f"the chat template refuses these messages: {error}") from None
            raise ModelError(f"the chat template failed on this prompt: {error}") from None
        return list(tokens)


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("the prompt is not valid Unicode") from None
    return text


def _tokenizer(folder: Path) -> Any:
    settings = read_json(folder / "tokenizer_config.json")
    try:
        with transformers_reading(f"the tokenizer of {folder}") as transformers:
            try:
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    folder, trust_remote_code=False, local_files_only=True
                )
            except ValueError:
                if "auto_map" not in settings:
                    raise
                # Its class is the checkpoint's own code, but tokenizer.json stands by itself.
                tokenizer = transformers.TokenizersBackend.from_pretrained(folder)
            # Given no vocabulary, some classes make do with their special tokens.
            if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
                raise ModelError(f"the tokenizer of {folder} has no vocabulary")
    except ModelError:
        _blame_a_file(folder)
        raise
    if isinstance(template := tokenizer.chat_template, str):  # it would be part of every prompt
        tokenizer.chat_template = template.removeprefix("\N{BYTE ORDER MARK}")
    return tokenizer


def _blame_a_file(folder: Path) -> None:
    """transformers does not say which file it could not read."""
    for path in (folder / name for name in _TOKENIZER_FILES):
        if read_json(path) and path.read_bytes().startswith((codecs.BOM_UTF8, codecs.BOM_UTF16)):
            raise ModelError(
                f"{path} starts with a byte order mark; save it as UTF-8 without one"
            ) from None
    if not (folder / "tokenizer.json").is_file():
        raise ModelError(f"{folder} has no tokenizer.json") from None


def _stop_tokens(folder: Path) -> frozenset[int]:
    """The first of these files decides, as in ONNX Runtime and in transformers."""
    for path in (folder / name for name in (EXPORTED, "generation_config.json", "config.json")):
        if path.is_file():
            settings = read_json(path)
            given = (settings["model"] if path.name == EXPORTED else settings).get("eos_token_id")
            tokens = given if isinstance(given, list) else [] if given is None else [given]
            if not all(isinstance(token, int) for token in tokens):
                raise ModelError(f"the eos_token_id of {path} is {given!r}, and not a token's id")
            return frozenset(tokens)
    return frozenset()
