"""Ranks that make the same calls get the same replies, and others get an error."""

import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import pytest

import fusewright as fw
from fusewright.errors import DeviceError, InputError
from fusewright.llm.ranks import devices, engines, meeting
from fusewright.llm.ranks.meeting import Meeting, Member
from fusewright.runtime.cpu.device import CpuDevice
from tests.llm.ranks.threaded import SMALL, outcomes, results
from tests.llm.tiny_checkpoints import edit

HOT = {"temperature": 4.0, "max_tokens": 12, "chat": False}  # no two replies are alike


@pytest.fixture
def made(checkpoint):
    folder = checkpoint("gpt_oss")[0]
    return lambda model=folder, **options: fw.Generator(model, "cpu", **SMALL | options)


def test_replies_agree_with_no_seed_and_when_streams_are_left(made):
    def program(rank):
        generator = made()
        left, kept = generator.stream("a", **HOT), generator.stream("b", **HOT)
        pieces = [next(left), next(left)]
        if rank == 0:  # the collector may come at any time
            left.close()
        twins = generator.generate(["c"], n=2, **HOT)
        cut = generator.generate(["d"], seed=1, stop=list("abcdefghijklmnop"), **HOT)[0]
        return pieces, list(kept), [each.tokens for each in twins], cut.finish_reason, cut.tokens

    first, second = results(2, program)
    assert first == second and first[2][0] != first[2][1] and first[3] == "stop"


def test_replies_follow_a_schema_on_every_rank(made):
    pytest.importorskip("llguidance")
    schema = {"enum": ["north", "south", "east"]}
    first, second = results(2, lambda _: "".join(made().stream("a", json_schema=schema, **HOT)))
    assert first == second and json.loads(first) in schema["enum"]


def test_threads_may_ask_in_any_order(made):
    def program(rank):
        generator, prompts = made(), "abcd"[:: -1 if rank else 1]
        with ThreadPoolExecutor(4) as pool:
            texts = pool.map(lambda prompt: "".join(generator.stream(prompt, **HOT)), prompts)
            return dict(zip(prompts, texts, strict=True))

    first, second = results(2, program)
    assert first == second and len(set(first.values())) == 4


def test_a_program_may_take_the_steps_itself(made):
    def program(_):
        generator, tokens = made(), []
        (reply,) = generator.replies("a", **HOT)
        reply.start()
        while generator.step():
            tokens.append([each.tokens for each in reply.ready()])
        return tokens

    first, second = results(2, program)
    assert first == second and any(first)


@pytest.mark.parametrize("other", [{"prompt": "b"}, {"seed": 1}, {"max_tokens": 3}])
def test_ranks_that_ask_for_different_replies_all_raise(made, other):
    asked = HOT | {"prompt": "a"}
    first, second = outcomes(
        2, lambda rank: list(made().stream(**asked | other if rank else asked))
    )
    assert isinstance(first, DeviceError) and isinstance(second, InputError)
    assert all("diverged" in str(each) and "shard=False" in str(each) for each in (first, second))


def test_a_rank_that_reads_past_rank_0_raises(made):
    def program(rank):
        generator = made()
        reply = generator.stream("a", ignore_eos=True, **HOT)
        if rank:
            return list(reply)
        next(reply), reply.close()
        return list(generator.stream("b", **HOT))

    assert all("has closed a reply" in str(each) for each in outcomes(2, program))


def test_ranks_with_different_models_or_caches_all_raise(made, checkpoint, tmp_path):
    other = shutil.copytree(checkpoint("gpt_oss")[0], tmp_path / "other")
    edit(other / "config.json", swiglu_limit=2.0)
    for given, name in ({"model": other}, "model"), ({"context": 16}, "cache"):
        for error in outcomes(2, lambda rank, given=given: made(**given if rank else {})):
            assert f"rank 1 has another {name}" in str(error)


def test_a_rank_that_cannot_load_ends_the_others(made):
    first, second, third = outcomes(3, lambda rank: made("/absent") if rank == 1 else made())
    assert isinstance(second, InputError)
    assert str(first) == str(third) == f"rank 1 has failed: InputError: {second}"


def test_the_rank_with_the_least_memory_decides_the_cache(made, monkeypatch):
    own = threading.local()
    monkeypatch.setattr(CpuDevice, "free_bytes", lambda _: own.free)

    def program(rank):
        own.free = 4_000_000 if rank else 10**10
        return made(context=None, max_sequences=1024).load.pages

    first, second = results(2, program)
    assert first == second < 1024


@pytest.mark.slow
def test_a_follower_bears_idleness_and_returns_once_rank_0_is_done(made, monkeypatch):
    def program(rank):
        generator = made()
        if rank:
            monkeypatch.setattr(engines, "PATIENCE", timedelta(milliseconds=1))
            return generator.follow()
        time.sleep(1.5 * meeting.SILENCE.seconds)
        generator.check()
        with pytest.raises(InputError, match="only a rank other than 0"):
            generator.follow()
        (reply,) = generator.generate(["a"], ignore_eos=True, **HOT)
        generator.leave()
        with pytest.raises(DeviceError, match="rank 0 has ended"):
            generator.generate(["a"])
        return len(reply.tokens)

    monkeypatch.setattr(meeting, "SILENCE", timedelta(seconds=4))
    assert results(2, program) == [12, None]


def test_a_rank_may_keep_a_generator_of_its_own(made):
    assert results(2, lambda rank: made(shard=False, context=8 + rank).context) == [8, 9]


def test_ranks_divide_the_cores_that_they_share(monkeypatch):
    whole = devices.find_target("cpu")
    whole = replace(whole, chip=replace(whole.chip, processors=12))
    monkeypatch.setattr(devices, "find_target", lambda _: whole)
    members = [Member("a", [0]), Member("a", [0]), Member("a", [1]), Member("b", [0])]
    chips = [devices.target_of("cpu", Meeting(None, rank, members)).chip for rank in range(4)]
    assert [each.processors for each in chips] == [6, 6, 12, 12]


def test_a_machines_ranks_take_its_gpus_in_turn(monkeypatch):
    names, found = [], devices.find_target("cpu")
    monkeypatch.setattr(devices.torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(devices, "find_target", lambda name: names.append(name) or found)
    members = [Member(host, []) for host in "abab"]
    for rank, name in enumerate(["auto", "cuda", "auto", "cuda:0"]):
        devices.target_of(name, Meeting(None, rank, members))
    assert names == ["cuda:0", "cuda:0", "cuda:1", "cuda:0"]
