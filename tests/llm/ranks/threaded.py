"""Runs ranks as threads, which spares each the imports. They still talk through gloo."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from fusewright.llm.ranks import launched, together
from fusewright.llm.ranks.group import RankGroup
from fusewright.llm.ranks.meeting import Meeting, Member

SMALL = {"max_sequences": 1, "context": 32}  # few plans


def outcomes(count, program):
    """For each rank, what `program(rank)` returns or raises."""
    store, own = dist.HashStore(), threading.local()

    def meet():
        members = [Member("here", [0])] * count
        return Meeting(dist.PrefixStore(str(len(own.groups)), store), own.rank, members)

    def group(meeting):
        own.groups.append(RankGroup(meeting))
        return own.groups[-1]

    def run(rank):
        own.rank, own.groups = rank, []
        try:
            return program(rank)
        except Exception as error:
            return error
        finally:  # as the end of its process would
            for each in own.groups:
                each.leave()

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(count) as pool:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setattr(together, "meet", meet)
        patch.setattr(together, "RankGroup", group)
        patch.setattr(launched, "is_rank", lambda: hasattr(own, "rank"))
        patch.setattr("fusewright.llm.ranks.copies._is_main", lambda: hasattr(own, "rank"))
        return list(pool.map(run, range(count)))


def results(count, program):
    made = outcomes(count, program)
    for each in made:
        if isinstance(each, Exception):
            raise each
    return made
