"""The scheduler by itself, with a device that notes which text each slot was written for."""

import random
from collections import Counter, deque

import pytest

from fusewright.llm import requests, sizes
from fusewright.llm.pages import SPARE
from fusewright.llm.requests import TextRequest
from fusewright.llm.sampling import Sampling
from fusewright.llm.scheduler import BatchScheduler
from fusewright.llm.sizes import RECURRENT, Tuning

PAGE, STOP, CONTEXT = 4, 0, 64


def next_token(text):
    return hash(tuple(text)) % 40


def reply_to(prompt, count):
    text = list(prompt)
    while len(text) < len(prompt) + count and (len(text) == len(prompt) or text[-1] != STOP):
        text.append(next_token(text))
    return text


def asking(prompt, count):
    request = TextRequest(prompt, count, Sampling(), {STOP})
    request.wanted = request.end
    return request


class Device:
    """It fails if a token attends to a slot that was not last written for that same text.

    So it does if a token finds a state that is not that of the text before it.
    """

    def __init__(self, tokens, windows=(None,), sequences=4, lookahead=0):
        tuning = Tuning(PAGE, sequences, (1, 4), 1)
        self.sizes = sizes.holding(tuning, dict.fromkeys(windows, 1), CONTEXT, tokens)
        self.scheduler, self.lookahead = BatchScheduler(self.sizes), lookahead
        self.slots, self.texts, self.queued = [{} for _ in windows], {}, deque()
        self.read = 0  # tokens of prompts

    def step(self):
        work = self.scheduler.schedule()
        assert len(work.blocks) <= self.sizes.prompts[-1] and len(work.rows) <= self.sizes.sequences
        reading = [
            (each, position)
            for each, start in work.blocks
            for position in range(start, start + PAGE)
        ]
        for each in (*work.rows, *(each for each, _ in work.blocks)):
            self.texts.setdefault(each, each.request.tokens[: each.known])
        self._run(reading)
        self._recur([(each, position) for each, position in reading if position < each.known - 1])
        self.read += sum(position < each.known - 1 for each, position in reading)
        self._run(decoding := [(each, each.cached - 1) for each in work.rows])
        self._recur(decoding[::-1])  # in no order, and so in this one too
        for each in work.rows:
            self.texts[each].append(next_token(self.texts[each]))
        self.queued.append([(each.request, self.texts[each][-1]) for each in work.rows])
        while len(self.queued) > self.lookahead:
            for request, token in self.queued.popleft():
                request.add(token, 0)
        self._check_holders()
        return work

    def finish(self, some):
        for request in some:
            self.scheduler.add(request)
        for _ in range(10_000):
            if all(request.is_over for request in some):
                return
            self.step()
        pytest.fail("the batch is stuck")

    def _run(self, rows):
        for place, (pool, slots) in enumerate(zip(self.sizes.pools, self.slots, strict=True)):
            if pool.window == RECURRENT:
                continue

            def slot(each, position, place=place):
                page = each.tables[place][position // PAGE]
                assert page != SPARE
                return page, position % PAGE

            assert len({slot(*row) for row in rows}) == len(rows)
            for each, position in rows:
                slots[slot(each, position)] = position, self.texts[each][: position + 1]
            for each, position in rows:
                for seen in range(position + 1)[-(pool.window or CONTEXT) :]:
                    assert slots[slot(each, seen)] == (seen, self.texts[each][: seen + 1])

    def _recur(self, rows):
        for each, position in rows if self.sizes.pools[-1].window == RECURRENT else ():
            states, table, text = self.slots[-1], each.tables[-1], self.texts[each]
            assert not position or states[table[(position - 1) // PAGE]] == text[:position]
            assert table[position // PAGE] != SPARE
            states[table[position // PAGE]] = text[: position + 1]

    def _check_holders(self):
        for place, pool in enumerate(self.scheduler.pools):
            held = Counter(page for each in self.scheduler.running for page in each.tables[place])
            del held[SPARE]
            assert held == pool._holders and pool.available + len(held) == pool.size


@pytest.mark.parametrize("seed", range(90))
def test_arrivals_drops_and_prefixes_spoil_no_reply_and_every_page_comes_back(seed, monkeypatch):
    monkeypatch.setattr(requests, "MOST_UNREAD", 5)
    rng = random.Random(seed)
    recurrent = [(RECURRENT, None), (RECURRENT,), (6, RECURRENT)]
    windows = rng.choice([(None,), (6, None), (1, 9)] if seed < 60 else recurrent)
    device = Device(rng.choice([16, 64, 100, 400]), windows, rng.choice([1, 3, 8]), seed % 3)
    texts, asked, most = [[1]], [], device.sizes.context
    for _ in range(300):
        if rng.random() < 0.2:
            start = rng.choice(texts)
            prompt = start[: rng.randint(0, len(start))] + rng.choices([1, 2], k=rng.randint(1, 20))
            prompt = prompt[: most - 1]
            asked.append(
                TextRequest(prompt, rng.randint(1, most - len(prompt)), Sampling(), {STOP})
            )
            texts.append(reply_to(prompt, asked[-1].end - len(prompt)))
        for request in asked:
            if rng.random() < 0.1:  # its reader comes by
                request.wanted = max(request.wanted, len(request.tokens) + rng.choice([1, 30]))
            request.is_dropped |= not request.is_over and rng.random() < 0.003
            if request.is_awaited:
                device.scheduler.add(request)
        device.step()
    for request, text in zip(asked, texts[1:], strict=True):
        request.wanted = request.end
        device.finish([request])
        assert request.tokens == text[: len(request.tokens) if request.is_dropped else None]
    device.step()
    assert all(pool.available == pool.size for pool in device.scheduler.pools)
    assert not any(request in device.scheduler for request in asked)


@pytest.mark.parametrize("windows", [(None,), (6, None)])
def test_a_chat_s_next_turn_reads_only_what_is_new(windows):
    device = Device(256, windows)
    device.finish([first := asking([1] * 21, 8)])
    device.read = 0
    device.finish([asking(first.tokens + [2] * 5, 1)])
    assert 0 < device.read < 5 + PAGE


@pytest.mark.parametrize("lookahead", [0, 2])
def test_snapshots_of_a_prompt_and_of_its_reply_outlast_a_long_reply(lookahead):
    device = Device(128, (RECURRENT, None), lookahead=lookahead)
    first, other = TextRequest([1] * 25, 11, Sampling()), TextRequest([2], 60, Sampling())
    device.finish([first]), device.finish([other])
    for prompt, reused in ((first.tokens + [3] * 5, 32), (first.tokens[:21] + [4] * 9, 16)):
        device.read = 0
        device.finish([asking(prompt, 1)])
        assert device.read == len(prompt) - 1 - reused


def test_a_state_is_kept_where_two_texts_have_parted():
    device, reads = Device(256, (RECURRENT, None)), []
    for n in range(2, 5):
        device.read = 0
        device.finish([asking([1] * 16 + [n] * 21, 1)])
        reads.append(device.read)
    assert reads == [36, 36, 20]


def test_a_full_batch_needs_only_one_state_for_each():
    device = Device(64, (RECURRENT,), sequences=3)
    assert device.scheduler.pools[0].size == 3
    for n in range(3):
        device.scheduler.add(TextRequest([n], 20, Sampling()))
    assert all(len(device.step().rows) == 3 for _ in range(20))


def test_states_count_towards_the_cache_and_shrink_with_it():
    model = Tuning(64, 64, (1, 32), 4), {RECURRENT: 63 << 20, None: 20 << 10}, 1 << 18
    for room, least, states in ((1 << 35, 512, 192), (1 << 30, 512, 12), (1 << 30, 1 << 15, 3)):
        for found in sizes.by_default(*model, least, room), sizes.within(*model, room, least):
            assert found.slots(found.pools[-1]) == states and found.context >= least
            assert states * (63 << 20) < found.cache_bytes <= room


def test_prompts_that_come_together_read_their_common_start_once():
    device = Device(256)
    device.finish([asking([1] * 32 + [n], 2) for n in range(4)])
    assert device.read == 32


def test_a_long_prompt_is_read_in_chunks_between_the_others_tokens():
    device, short = Device(256), TextRequest([1], 30, Sampling())
    device.scheduler.add(short)
    device.scheduler.add(asking([2] * 60, 1))
    for _ in range(3):
        work = device.step()
        assert len(work.blocks) == 4 and [each.request for each in work.rows] == [short]


def test_a_window_s_pages_are_given_up_as_it_passes():
    device, request = Device(64, (6, None)), TextRequest([1], 60, Sampling())
    device.scheduler.add(request)
    while not request.is_over:
        device.step()
        windowed, whole = (pool.size - pool.available for pool in device.scheduler.pools)
        assert windowed <= 3
    assert whole == 15


def test_a_seat_is_filled_again_while_the_last_tokens_of_its_reply_are_on_their_way():
    device = Device(256, sequences=1, lookahead=2)
    for n in range(3):
        device.scheduler.add(TextRequest([n], 2, Sampling()))
    assert all(device.step().rows for _ in range(6))


def test_a_step_does_not_look_through_the_queue(monkeypatch):
    device, looked = Device(256), []
    for n in range(1000):
        device.scheduler.add(asking([n + 1], 9))
    monkeypatch.setattr(TextRequest, "is_over", property(looked.append))
    device.step(), device.step()
    assert len(set(looked)) <= device.sizes.sequences + 1


def test_requests_that_will_want_no_more_pages_fill_the_pool():
    device = Device(3 * PAGE, sequences=3)
    for token in (1, 2, 3):
        device.scheduler.add(asking([token], PAGE - 1))
    assert len(device.scheduler.schedule().rows) == 3
