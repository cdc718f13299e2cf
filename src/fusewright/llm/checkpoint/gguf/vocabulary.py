"""A GGUF file's tokenizer, chat template, stop tokens and sampling defaults.

transformers has a reader of its own for these, but that needs PyTorch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, processors
from tokenizers import pre_tokenizers as splitters
from tokenizers.models import BPE

from fusewright.errors import ModelError, UnsupportedError
from fusewright.llm.checkpoint.libraries import transformers_reading

Metadata = Mapping[str, Any]

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_SUFFIXES = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    word, marks = rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+", rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_SUFFIXES, word, digits, marks, _BLANKS])


def _cased_words(digits: str, suffix: str = "") -> str:
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = (rf"[^\r\n\p{{L}}\p{{N}}]?{upper}{a}{lower}{b}{suffix}" for a, b in ("*+", "+*"))
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _BLANKS])


class _Splitting(NamedTuple):
    """How a byte-level tokenizer cuts text into words. A file gives only a name for this."""

    names: str
    patterns: Sequence[str]
    whole_words: bool = False  # a word that is a token needs no merges
    bos: bool = False
    nfc: bool = False


_SPLITTINGS = {
    name: each
    for each in (
        _Splitting("default", [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"]),
        _Splitting("deepseek-coder", [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT]),
        _Splitting("gpt-2 phi-2 olmo mellum trillion granite-docling", [_GPT2]),
        _Splitting("smollm starcoder refact minerva-7b", [_DIGIT, _GPT2]),
        _Splitting("llama3 llama-v3 llama-bpe falcon3 midm-2.0", [_words(_DIGITS)], True, True),
        _Splitting("dbrx smaug-bpe", [_words(_DIGITS)]),
        _Splitting("qwen2 deepseek-r1-qwen megrez", [_words(_DIGIT)], nfc=True),
        _Splitting("qwen35", [_words(_DIGIT, r"\p{L}\p{M}")], nfc=True),
        _Splitting("tekken pixtral", [_cased_words(_DIGIT)], True, True),
        _Splitting("gpt-4o llama4", [_cased_words(_DIGITS, f"{_SUFFIXES}?")], True),
    )
    for name in each.names.split()
}
# A file keeps only one of a model's EOS tokens, so llama.cpp knows the others by their text.
_ENDS = frozenset(
    {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"}
    | {"<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"}
)
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def read_text(metadata: Metadata, what: object) -> tuple[Any, dict[str, Any]]:
    """transformers' tokenizer, and what generation_config.json would hold."""
    options = _under("tokenizer.ggml.", metadata)
    if not options.get("tokens"):
        raise ModelError(f"{what} has no tokenizer")
    with transformers_reading(f"the tokenizer of {what}") as transformers:
        if options.get("model") == "llama":
            options = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | options
        tokens = options["tokens"]
        kinds = options.setdefault("token_type", [TokenType.NORMAL] * len(tokens))
        # A named token is cut out of any text, and some files pad with an ordinary one.
        named = {
            f"{role[:3]}_token": tokens[place]
            for role in ("bos", "eos", "unknown", "padding")
            if (place := options.get(f"{role}_token_id", -1)) in range(len(tokens))
            and (role in ("bos", "eos") or kinds[place] != TokenType.NORMAL)
        }
        backend, starts = _backend(options, metadata["general.architecture"], named)
        bos = named.get("bos_token") if options.get("add_bos_token", starts) else None
        if bos is not None:
            first = {"id": "bos", "ids": [options["bos_token_id"]], "tokens": [bos]}
            backend.post_processor = processors.TemplateProcessing("bos $A", None, [first])
        tokenizer = transformers.TokenizersBackend(
            tokenizer_object=backend, clean_up_tokenization_spaces=False, **named
        )
        tokenizer.chat_template = _templates(metadata, bos)
        return tokenizer, _generation(metadata, options)


def _under(prefix: str, metadata: Metadata) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}


def _backend(options: Metadata, architecture: str, named: Mapping[str, str]) -> tuple[Any, bool]:
    """The tokenizer, and whether its kind starts a text with BOS."""
    tokens, kinds, model = options["tokens"], options["token_type"], options.get("model")
    # The rest only pad the vocabulary to the embedding's size.
    count = 1 + max(place for place, kind in enumerate(kinds) if kind != TokenType.UNUSED)
    places = {token: place for place, token in enumerate(tokens[:count])}
    if model == "gpt2":
        if (splitting := _SPLITTINGS.get(options.get("pre") or "default")) is None:
            raise UnsupportedError(
                f"the pre-tokenizer {options['pre']!r} is not supported, only "
                + ", ".join(_SPLITTINGS)
            )
        backend, starts = _byte_level(options, places, splitting), splitting.bos
    elif model in ("llama", "gemma4"):
        backend, starts = _sentencepiece(options, places, named.get("unk_token")), True
    else:
        raise UnsupportedError(
            f"the tokenizer {model!r} is not supported, only gpt2, llama and gemma4"
        )
    # No key says so, but Phi-3's markers take in the blanks that follow them.
    strips, added = (architecture, model) == ("phi3", "llama"), []
    for token, kind in zip(tokens, kinds, strict=True):
        special = kind in (TokenType.CONTROL, TokenType.UNKNOWN)
        if special or kind == TokenType.USER_DEFINED or token in _ENDS:
            rstrip = strips and token not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(token, special=special, normalized=False, rstrip=rstrip))
    backend.add_tokens(added)
    return backend, starts


def _byte_level(options: Metadata, places: dict[str, int], splitting: _Splitting) -> Any:
    backend = Tokenizer(BPE(places, _listed_merges(options), ignore_merges=splitting.whole_words))
    if options.get("normalizer.nfc", splitting.nfc):
        backend.normalizer = normalizers.NFC()
    splits = [splitters.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    spelling = splitters.ByteLevel(options.get("add_space_prefix", False), use_regex=False)
    backend.pre_tokenizer = splitters.Sequence([*splits, spelling])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(options: Metadata, places: dict[str, int], unknown: str | None) -> Any:
    scored = options["model"] == "llama"
    scores = options.get("scores") or [0] * len(options["tokens"])
    merges = _scored_merges(places, scores) if scored else _listed_merges(options)
    backend = Tokenizer(BPE(places, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if options.get("add_space_prefix", scored):
        encoding.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", 1))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = decoders.Sequence(decoding)
    return backend


def _listed_merges(options: Metadata) -> list[tuple[str, str]]:
    cuts = ((merge, merge.index(" ", 1)) for merge in options.get("merges", ()))
    return [(merge[:at], merge[at + 1 :]) for merge, at in cuts]


def _scored_merges(places: Mapping[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the token with the highest score."""
    return [
        (token[:at], token[at:])
        for token in sorted(places, key=lambda token: -scores[places[token]])
        for at in range(1, len(token))
        if token[:at] in places and token[at:] in places
    ]


def _templates(metadata: Metadata, bos: str | None) -> str | dict[str, str] | None:
    """llama.cpp starts a chat with BOS if the template does not, and some files count on it."""
    templates = _under("tokenizer.chat_template.", metadata)
    if default := metadata.get("tokenizer.chat_template"):
        templates["default"] = default
    for name, template in templates.items():
        if bos is not None and bos not in template and "bos_token" not in template:
            templates[name] = "{{ bos_token }}" + template
    return templates if set(templates) - {"default"} else templates.get("default")


def _generation(metadata: Metadata, options: Metadata) -> dict[str, Any]:
    ends = {token: place for place, token in enumerate(options["tokens"]) if token in _ENDS}
    if "<|return|>" in ends:  # in gpt-oss, it only ends one of a reply's messages
        ends.pop("<|end|>", None)
    keyed = (options.get(f"{role}_token_id", -1) for role in ("eos", "eot", "eom"))
    stops = {*ends.values(), *(each for each in keyed if each in range(len(options["tokens"])))}
    given = _under("general.sampling.", metadata)
    sampling = {name: given[key] for key, name in _SAMPLING.items() if key in given}
    return {"eos_token_id": sorted(stops), **sampling, **({"do_sample": True} if sampling else {})}
