"""What a server is told, apart from its generator. It needs none of the extra's libraries."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from fusewright.errors import InputError

MAX_QUEUE = 512
MAX_BODY_BYTES = 8 << 20
PATIENCE_SECONDS = 60  # with a body that does not come, or a client that does not read


@dataclass(frozen=True)
class ServerSettings:
    names: Sequence[str]  # that requests may call the model
    api_key: str | None = field(default=None, repr=False)
    max_queue: int = MAX_QUEUE  # replies, beyond those that fill the batch
    max_body_bytes: int = MAX_BODY_BYTES
    origins: Sequence[str] = ()  # of web pages that may call it; "*" is any
    hosts: Sequence[str] = ()  # public names that lead to it; "*" is any

    def __post_init__(self) -> None:
        key = self.api_key
        if key is not None and not (key and all("!" <= each <= "~" for each in key)):
            raise InputError("the API key must be printable ASCII with no spaces, and not empty")
        for origin in self.origins:
            scheme, _, place = origin.partition("://")
            if origin not in ("*", "null") and (not scheme or not place or "/" in place):
                raise InputError(
                    f"an origin has no path, as in http://localhost:3000, unlike {origin!r}"
                )
