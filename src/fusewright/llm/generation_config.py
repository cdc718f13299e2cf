"""What a model's files say about generating: its stop tokens, and how it would be sampled."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fusewright.errors import InputError, ModelError
from fusewright.llm.checkpoint.files import read_json
from fusewright.llm.sampling import Sampling

EXPORTED = "genai_config.json"

_OF_DRAWS = "temperature", "top_k", "top_p", "min_p"
_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"


class GenerationConfig:
    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        """`settings` are in the words of generation_config.json."""
        self._path, self._settings = path, _given(settings)
        given = self._settings.get("eos_token_id", [])
        tokens = given if isinstance(given, list) else [given]
        if not all(isinstance(token, int) for token in tokens):
            raise ModelError(f"the eos_token_id of {path} is {given!r}, and not a token's id")
        self.stop_tokens: frozenset[int] = frozenset(tokens)

    @staticmethod
    def of(folder: Path) -> GenerationConfig:
        """The first of these files decides, as in ONNX Runtime and in transformers."""
        if (path := folder / EXPORTED).is_file():
            settings = read_json(path)
            return GenerationConfig(
                path, _given(settings.get("search")) | _given(settings["model"])
            )
        if (path := folder / "generation_config.json").is_file():
            return GenerationConfig(path, read_json(path))
        settings = read_json(path := folder / "config.json")
        return GenerationConfig(path, _given(settings.get("text_config")) | _given(settings))

    def sampling(self) -> dict[str, Any]:
        """A model that says nothing of drawing tokens takes the likeliest, as in transformers."""
        settings = self._settings
        draws = {key: settings[key] for key in _OF_DRAWS if key in settings}
        if draws.get("top_k") == -1:  # vLLM's way to keep all
            draws["top_k"] = 0
        is_drawn = settings.get("do_sample", bool(draws))
        options = {"temperature": 1.0} | draws if is_drawn else {"temperature": 0.0}
        options |= {key: settings[key] for key in _PENALTIES if key in settings}
        try:
            Sampling(**options)
        except InputError as error:
            raise ModelError(f"{self._path}: {error}") from None
        return options


def _given(settings: object) -> dict[str, Any]:
    pairs = settings.items() if isinstance(settings, Mapping) else ()
    return {key: value for key, value in pairs if value is not None}
