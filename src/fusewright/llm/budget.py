"""Fits a KV cache to a caller's limits and to the device's memory, or says why it cannot."""

from __future__ import annotations

from typing import NoReturn

from fusewright.errors import DeviceError
from fusewright.llm import arguments, sizes
from fusewright.llm.sizes import Sizes, Tuning
from fusewright.llm.step import Decoder
from fusewright.runtime.device import Device

_LEAST_CAPACITY = 512
_CACHE_SHARE = 0.5  # by default, of the memory that the weights leave


class Budget:
    """`context` is the most tokens of one sequence."""

    def __init__(
        self,
        decoder: Decoder,
        device: Device,
        tuning: Tuning,
        context: int | None,
        cache_bytes: int | None,
        room: int | None = None,
    ) -> None:
        """`room` is for the weights and the cache, if they cannot have all that is free."""
        self._decoder, self._tuning = decoder, tuning
        self._device, self.room = device.name, device.free_bytes() if room is None else room
        self._pooled = self._paged(context, cache_bytes) if decoder.is_paged else None
        self.context = self._pooled.context if self._pooled else self._limit(context, cache_bytes)

    def sizes_for(self, tokens: int) -> Sizes:
        """A cache with no pages grows by powers of two, as attention may read all of it."""
        if self._pooled:
            return self._pooled
        capacity = min(max(1 << (tokens - 1).bit_length(), _LEAST_CAPACITY), self.context)
        self._check_memory(capacity * self._decoder.token_bytes[None], capacity)
        return sizes.unpaged(self._tuning, capacity, self._decoder.context)

    def _paged(self, context: int | None, cache_bytes: int | None) -> Sizes:
        decoder = self._decoder
        model = self._tuning, decoder.token_bytes, context or decoder.context
        if cache_bytes is None:
            room = int((self.room - decoder.weight_bytes) * _CACHE_SHARE)
            found = sizes.by_default(*model, context or min(_LEAST_CAPACITY, decoder.context), room)
        else:
            found = sizes.within(*model, cache_bytes, tokens := context or 2)
            if found.cache_bytes > cache_bytes or found.context < tokens:
                _refuse_cache(cache_bytes, found.cache_bytes, tokens)
        self._check_memory(found.cache_bytes, found.context)
        return found

    def _limit(self, context: int | None, cache_bytes: int | None) -> int:
        limit, size = context or self._decoder.context, self._decoder.token_bytes[None]
        if cache_bytes is None:
            return limit
        page = self._tuning.page
        if (held := cache_bytes // (size * page) * page) < (tokens := context or 2):
            _refuse_cache(cache_bytes, -(-tokens // page) * page * size, tokens)
        return min(limit, held)

    def _check_memory(self, cache: int, tokens: int) -> None:
        if (weights := self._decoder.weight_bytes) + cache > self.room:
            raise DeviceError(
                f"the model needs {weights / 1e9:,.2f} GB for weights and {cache / 1e9:,.2f} GB "
                f"for a cache with a context of {tokens:,} tokens, but {self._device} has "
                f"{self.room / 1e9:,.2f} GB; try int4 weights, or a smaller context or cache"
            )


def _refuse_cache(cache_bytes: int, needed: int, tokens: int) -> NoReturn:
    arguments.refuse("cache_bytes", f"at least {needed:,} to hold {tokens:,} tokens", cache_bytes)
