"""Text to tokens and back, by transformers: the tokenizer, the chat template and stop tokens."""

from __future__ import annotations

import codecs
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fusewright.errors import InputError, ModelError
from fusewright.llm import arguments
from fusewright.llm.arguments import ContextError, Prompt
from fusewright.llm.chat.splitting import ReplySplitter
from fusewright.llm.chat.template import ChatTemplate
from fusewright.llm.checkpoint.files import read_json
from fusewright.llm.checkpoint.libraries import transformers_reading
from fusewright.llm.generation_config import GenerationConfig
from fusewright.llm.options import ReplyOptions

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
_LOOKBACK = 16  # tokens
_SHORT_TEXT = 1 << 16  # characters, which take some milliseconds to tokenise

# Byte-level BPE writes each byte as a character: itself if that prints, or else one from U+0100 on.
_PRINTING = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_LEVEL = {chr(byte): byte for byte in _PRINTING} | {
    chr(0x100 + n): byte for n, byte in enumerate(sorted({*range(0x100)} - {*_PRINTING}))
}


@dataclass(frozen=True)
class Cursor:
    """How much of a growing list of tokens has been given out as text."""

    start: int  # a token's text depends on those before it, so decoding starts earlier
    end: int


class EncodedPrompt(NamedTuple):
    tokens: list[int]
    template: ChatTemplate | None  # which wrote it
    splitter: ReplySplitter  # for its replies


class Text:
    """It reads the model's files now, and never again. Any thread may use it."""

    def __init__(self, path: Path, given: tuple[Any, Mapping[str, Any]] | None = None) -> None:
        """`given` is a tokenizer and a generation config, in place of those in a folder."""
        self.tokenizer = tokenizer = given[0] if given else _tokenizer(path)
        self.config = GenerationConfig(path, given[1]) if given else GenerationConfig.of(path)
        self.stop_tokens = self.config.stop_tokens | ({tokenizer.eos_token_id} - {None})
        # The first call changes the tokenizer's settings, which is not safe among threads. It also
        # shows whether spaces are tidied, which transformers declines for BPE, with a warning.
        with transformers_reading(f"the tokenizer of {path}"):
            probe = tokenizer.encode("a . ," if tokenizer.clean_up_tokenization_spaces else "")
            self._tidies = tokenizer.decode(probe) != self._decode(probe, tidy=False)
        self.template = ChatTemplate(tokenizer) if tokenizer.chat_template else None
        self._bytes: dict[int, bytes] = {}

    def encode(self, prompt: Prompt, chat: bool = True) -> list[int]:
        return self.prompt(prompt, ReplyOptions(chat=chat)).tokens

    def prompt(self, prompt: Any, options: ReplyOptions, context: int = 0) -> EncodedPrompt:
        """A string is one user's message, if `chat` is set and the model has a template.

        A text that is far past a `context` is refused before all of it is tokenised.
        """
        tokens, template, tools = arguments.token_ids(prompt), self.template, options.tools
        if isinstance(prompt, str) and options.chat and template:
            prompt = [{"role": "user", "content": prompt}]
        if tokens is not None or isinstance(prompt, str):
            if tools or options.template_args:
                name = "tools" if tools else "template_args"
                raise InputError(f"{name} need a chat template, and this prompt goes through none")
            if tokens is None:
                self._check(prompt, context)
                tokens = list(self.tokenizer.encode(prompt, verbose=False))
            return EncodedPrompt(tokens, None, ReplySplitter())
        if not template:
            raise InputError("the model has no chat template, so its prompt must be a string")
        chat = template.fit(prompt, tools, options.template_args)
        self._check(text := template.text(chat), context)
        return EncodedPrompt(template.tokens(chat), template, template.splitter(chat, text, tools))

    def decode(self, tokens: list[int]) -> str:
        return self._decode(tokens, self._tidies)

    def token_bytes(self, token: int) -> bytes:
        """As it stands in the middle of a text. They may be a part of a character."""
        if token not in self._bytes:
            once, twice = (self._decode([token] * count, tidy=False) for count in (1, 2))
            name, found = self.tokenizer.convert_ids_to_tokens(token), twice[len(once) :].encode()
            if "\N{REPLACEMENT CHARACTER}" in once and _BYTE.fullmatch(name):
                found = bytes.fromhex(name[3:5])
            elif "\N{REPLACEMENT CHARACTER}" in once and all(x in _BYTE_LEVEL for x in name):
                found = bytes(_BYTE_LEVEL[each] for each in name)
            self._bytes[token] = found
        return self._bytes[token]

    def cursor_after(self, prompt: Sequence[int]) -> Cursor:
        """With no more of a long prompt than its reply's text can depend on."""
        start = max(len(prompt) - _LOOKBACK, 0)
        while start and self._in_a_run_of_bytes(prompt[start]):
            start -= 1
        return Cursor(start, len(prompt))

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
        name = self.tokenizer.convert_ids_to_tokens(token)
        return name is None or _BYTE.fullmatch(name) is not None

    def _decode(self, tokens: list[int], tidy: bool) -> str:
        """transformers' own `decode` takes several times as long, and is run for every token."""
        if tidy or not self.tokenizer.is_fast:
            return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=tidy))
        return str(self.tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False))

    def _check(self, text: str, context: int) -> None:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("the prompt is not valid Unicode") from None
        length = _SHORT_TEXT
        while context and length < len(text) // 2:
            if len(self.tokenizer.encode(text[:length], verbose=False)) > context + _LOOKBACK:
                raise ContextError(
                    f"the prompt has {len(text):,} characters, which make far more tokens than "
                    f"the context limit of {context:,}"
                )
            length *= 4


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
    if not tokenizer.chat_template:  # a multimodal model may keep it in its processor's file
        tokenizer.chat_template = read_json(folder / "chat_template.json").get("chat_template")
    if not isinstance(tokenizer.chat_template, str | dict | None):
        raise ModelError(f"the chat template of {folder} is not a string")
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
