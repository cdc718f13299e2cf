"""Queues the scheduler's work on a device, and tells that only what has changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.fusion.buffer import Role
from fusewright.llm import graphs
from fusewright.llm.graphs import CHUNK, CURSOR, EDITS, POSITION, PROMPT, TABLES, TOKEN, StepJob
from fusewright.llm.pages import SPARE
from fusewright.llm.plans import Plans
from fusewright.llm.requests import TextRequest, TokenLogprobs
from fusewright.llm.scheduler import Running
from fusewright.runtime.device import AnyArray

Arrival = Callable[[], list[tuple[int, TokenLogprobs | None]]]


@dataclass
class _Seat:
    number: int
    pages: int = 0  # of each table, that the device has been told


class StepRunner:
    """It holds the caches and the seats, and serves one thread at a time.

    Values in pages are finite, so a table's entry that is out of date does no harm.
    """

    def __init__(self, plans: Plans) -> None:
        self.plans, self._sizes, self._device = plans, plans.sizes, plans.compiler.device
        self._words, self._width = graphs.state_words(self._sizes), graphs.seat_width(self._sizes)
        self.state: dict[str, AnyArray] = {}
        self._borrower: Running | None = None
        self._no_masks: dict[StepJob, AnyArray] = {}
        self.reset()

    def reset(self) -> None:
        """Empties every seat, whatever an interrupt left in it."""
        self.state |= {name: self._device.zeros(DType.I32, (n,)) for name, n in self._words.items()}
        self._seats: dict[Running, _Seat] = {}
        self._edits: dict[str, dict[int, int]] = {name: {} for name in self._words}

    def run(self, job: StepJob, **feeds: AnyArray) -> dict[str, AnyArray]:
        compiled, loaded = self.plans[job]
        for buffer in compiled.plan.inputs:
            if buffer.name not in self.state and buffer.role is Role.STATE:
                self.state[buffer.name] = self._device.zeros(buffer.dtype, buffer.shape)
        return loaded.run(self.state | feeds)

    def warm(self) -> None:
        """Runs each plan on padding, so that no later run is the first."""
        self.run(StepJob("edit"), edits=self._edit_feed({}))
        for count in self._sizes.prompts:
            # There are only so many spare slots, and no sequence has a page yet.
            given = self._block_feed([], count)
            if self._sizes.pools:
                given[:, TABLES : self._width : self._sizes.table] = 1 + np.arange(count)[:, None]
            self.run(StepJob("prompt", count), blocks=given)
        self._send_history(0, np.zeros(CHUNK, np.int32))
        for rows in self._sizes.batches:
            logits = self.run(StepJob("decode", rows))["logits"]
            self.run(StepJob("sample", rows), logits=logits)
            for masks in (self._mask_feed[:rows], None):
                self._penalised(logits, masks)
            report = self.run(StepJob("logprobs", rows), logits=logits)["logprobs"]
            steps = range(self._device.lookahead + 1)
            for arrival in [x for _ in steps for x in (self._fetch(), self._device.fetch(report))]:
                arrival()

    def read(self, blocks: Sequence[tuple[Running, int]]) -> None:
        """Fills the caches with blocks of prompts."""
        if blocks:
            self._lend_to(blocks[0][0])
        for count in self._sizes.cuts[len(blocks)]:
            self.run(StepJob("prompt", count), blocks=self._block_feed(blocks[:count], count))
            blocks = blocks[count:]

    def decode(self, rows: Sequence[Running], settle: Callable[[], None]) -> Arrival:
        """Gives what waits for each row's next token. `settle` waits for all the earlier ones.

        The logits' memory is free again at once, so every step has the same addresses.
        """
        count = next(size for size in self._sizes.batches if size >= len(rows))
        self._lend_to(rows[0])
        self._seat(rows, count, settle)
        self._send_edits()
        requests = {self._seats[each].number: each.request for each in rows}
        logits = scores = self.run(StepJob("decode", count))["logits"]
        if any(each.changes_logits for each in requests.values()):
            scores = self._penalised(logits, self._masks(rows, count, settle))
        has_sampler = StepJob("sample", count) in self.plans.made
        is_greedy = not has_sampler and all(each.sampling.is_greedy for each in requests.values())
        self.run(StepJob("greedy" if is_greedy else "sample", count), logits=scores)
        cursors, places = self._fetch(), [number * CURSOR + TOKEN for number in requests]
        if all(each.sampling.logprobs is None for each in requests.values()):
            return lambda: [(token, None) for token in cursors()[places].tolist()]
        report = self._device.fetch(self.run(StepJob("logprobs", count), logits=logits)["logprobs"])
        counts = {number: self._reported(each) for number, each in requests.items()}

        def arrival() -> list[tuple[int, TokenLogprobs | None]]:
            pairs = report()[:, : max(counts.values())]
            tokens, values = pairs[..., 0].tolist(), pairs.view(np.float32)[..., 1].tolist()
            reports = (_logprobs(tokens[at][:n], values[at][:n]) for at, n in counts.items())
            return list(zip(cursors()[places].tolist(), reports, strict=True))

        return arrival

    def rest(self) -> None:
        """Lets go of the requests that were last seated. The device hears of it with the next."""
        self._seat([], 0, lambda: None)

    def _lend_to(self, each: Running) -> None:
        """A cache with no pages is a model's own, which may leave NaN in it, so it starts anew."""
        if not self._sizes.pools and self._borrower is not each:
            if self._borrower:
                self.state = {name: self.state[name] for name in self._words}
            self._borrower = each

    def _masks(
        self, rows: Sequence[Running], count: int, settle: Callable[[], None]
    ) -> Array | None:
        """A grammar needs the last token. The device runs the model while the host asks it."""
        if not (bound := [each for each in rows if each.request.constraint]):
            return None
        if any(len(each.request.tokens) < each.cached for each in bound):
            settle()
        masks = self._mask_feed[:count]
        for each in bound:
            if (allowed := each.request.allowed()) is not None:
                masks[self._seats[each].number] = allowed[: masks.shape[1]]
        return masks

    @cached_property
    def _mask_feed(self) -> Array:
        """It is kept, since fresh memory is slow. A row that is out of date does not count."""
        return np.zeros(graphs.mask_shape(self.plans.decoder, self._sizes.sequences), np.int32)

    def _penalised(self, logits: AnyArray, masks: Array | None) -> AnyArray:
        """Where no mask counts, none is sent, and the device stays ahead."""
        job = StepJob("penalise", logits.shape[0])
        if masks is None and job not in self._no_masks:
            shape = graphs.mask_shape(self.plans.decoder, job.blocks)
            self._no_masks[job] = self._device.zeros(DType.I32, shape)
        given = self._no_masks[job] if masks is None else masks
        return self.run(job, logits=logits, masks=given)["penalised"]

    def _reported(self, request: TextRequest) -> int:
        """The logprobs of each of its steps, with the chosen token's."""
        wanted = request.sampling.logprobs
        return 0 if wanted is None else 1 + min(int(wanted), self.plans.decoder.vocabulary)

    def _fetch(self) -> Callable[[], Array]:
        cursors = self._device.front(self.state["cursors"], self._sizes.sequences * CURSOR)
        return self._device.fetch(cursors)

    def _seat(self, rows: Sequence[Running], count: int, settle: Callable[[], None]) -> None:
        """A sequence keeps its seat, unless the batch has shrunk past it."""
        staying = set(rows)
        for each, seat in list(self._seats.items()):
            if each not in staying or seat.number >= count:
                self._vacate(self._seats.pop(each).number)
        if new := [each for each in rows if each not in self._seats]:
            if any(len(each.request.tokens) < each.cached for each in new):
                settle()
            taken = {seat.number for seat in self._seats.values()}
            free = (number for number in range(count) if number not in taken)
            for each, number in zip(new, free, strict=False):
                self._take(each, number)
        for each in rows if self._sizes.pools else ():
            if (seat := self._seats[each]).pages < len(each.tables[0]):
                self._extend(each, seat)

    def _take(self, each: Running, number: int) -> None:
        request, position = each.request, each.cached - 1
        # One that has just turned out to be over has no token there, and any will do.
        self._move(number, request.tokens[min(position, len(request.tokens) - 1)], position)
        sampling = request.sampling
        options = *sampling.words().tolist(), *sampling.penalty_words().tolist()
        words = [request.prompt, *options, int(bool(request.constraint)), self._reported(request)]
        self._edits["seats"].update(enumerate(words, number * self._width + PROMPT))
        if sampling.has_penalties or sampling.logit_bias:
            text = np.array(request.tokens[:position] if sampling.has_penalties else [], np.int32)
            self._send_history(number, np.concatenate([sampling.bias_words(), text]))
        self._seats[each] = _Seat(number)

    def _send_history(self, number: int, words: Array) -> None:
        first = number * graphs.history_chunks(self._sizes)
        for place, start in enumerate(range(0, len(words), CHUNK), first):
            chunk, part = np.full(CHUNK + 1, place, np.int32), words[start : start + CHUNK]
            chunk[: len(part)] = part
            self.run(StepJob("history"), chunk=chunk)

    def _extend(self, each: Running, seat: _Seat) -> None:
        for place, table in zip(self._tables(seat.number), each.tables, strict=True):
            self._edits["seats"].update(enumerate(table[seat.pages :], place + seat.pages))
        seat.pages = len(each.tables[0])

    def _vacate(self, number: int) -> None:
        self._move(number, 0, 0)
        self._edits["seats"].update(enumerate([0] * TABLES, number * self._width))
        self._edits["seats"].update(dict.fromkeys(self._tables(number), SPARE))

    def _move(self, number: int, token: int, position: int) -> None:
        self._edits["cursors"][number * CURSOR + TOKEN] = token
        self._edits["cursors"][number * CURSOR + POSITION] = position

    def _tables(self, number: int) -> range:
        """Where a seat's tables start."""
        return range(number * self._width + TABLES, (number + 1) * self._width, self._sizes.table)

    def _send_edits(self) -> None:
        edits = {name: list(each.items()) for name, each in self._edits.items()}
        self._edits = {name: {} for name in edits}
        for at in range(0, max(map(len, edits.values())), EDITS):
            some = {name: each[at : at + EDITS] for name, each in edits.items()}
            self.run(StepJob("edit"), edits=self._edit_feed(some))

    def _edit_feed(self, edits: dict[str, list[tuple[int, int]]]) -> Array:
        feed = np.zeros((len(self._words), 2, EDITS), np.int32)
        for part, (name, words) in zip(feed, self._words.items(), strict=True):
            part[0] = np.arange(words - EDITS, words)
            if pairs := edits.get(name):
                part[:, : len(pairs)] = np.transpose(pairs)
        return feed.reshape(-1)

    def _block_feed(self, blocks: Sequence[tuple[Running, int]], count: int) -> Array:
        """The rows that pad a prompt's last block go to its own slots, which it fills later."""
        page, width = self._sizes.page, self._width
        feed = np.zeros((count, width + 2 + page), np.int32)
        for row, (each, start) in zip(feed, blocks, strict=False):
            row[PROMPT], row[width] = each.request.read_as, start
            row[-1] = min(page, each.known - 1 - start)
            tokens = each.request.tokens[start : start + page]
            row[width + 1 : width + 1 + len(tokens)] = tokens
            for place, table in zip(self._tables(0), each.tables, strict=True):
                row[place : place + len(table)] = table
        return feed


def _logprobs(tokens: list[int], values: list[float]) -> TokenLogprobs | None:
    found = tuple(zip(tokens, values, strict=True))
    return TokenLogprobs(*found[0], found[1:]) if found else None
