"""How ranks find each other: through the program's group, or the address that a launcher gave."""

from __future__ import annotations

import functools
import itertools
import json
import os
import socket
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from fusewright.errors import DeviceError
from fusewright.llm.ranks import launched

SILENCE = timedelta(minutes=2)  # after which a rank is taken to be gone

_meetings = itertools.count()


class Member(NamedTuple):
    host: str
    cores: list[int]  # that it may run on


class Meeting(NamedTuple):
    store: Any  # of this meeting's own keys
    rank: int
    members: list[Member]

    def gloo(self, name: str) -> Any:
        """A group outside PyTorch's registry, so that the program's own come and go freely."""
        store = dist.PrefixStore(name, self.store)
        return dist.ProcessGroupGloo(store, self.rank, len(self.members), SILENCE)


def meet() -> Meeting:
    """Every rank's n-th call meets the others' n-th."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun's store outlives a restart
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    try:
        shared, rank, count = _of_program() if launched.has_group() else _of_launcher()
        store = dist.PrefixStore(f"fusewright/{attempt}/{next(_meetings)}", shared)
        keys = [f"member/{each}" for each in range(count)]
        store.set(keys[rank], json.dumps([socket.gethostname(), cores]))
        store.wait(keys, SILENCE)
        members = [Member(*json.loads(each)) for each in store.multi_get(keys)]
    except (RuntimeError, ValueError, OSError) as error:
        raise DeviceError(
            f"the ranks did not meet: {str(error).splitlines()[0]}; every rank must make the "
            "generator, and with shard=False each has one of its own"
        ) from None
    if len({each.host for each in members}) == 1:
        for variable in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
            os.environ.setdefault(variable, socket.if_indextoname(1))  # the loopback interface
    return Meeting(store, rank, members)


def _of_program() -> tuple[Any, int, int]:
    world: Any = dist.group.WORLD
    return world.get_group_store(), world.rank(), world.size()


@functools.cache
def _of_launcher() -> tuple[Any, int, int]:
    rank, count, port = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    if not 0 <= rank < count:
        raise ValueError(f"RANK is {rank}, and WORLD_SIZE is {count}")
    host, listener = os.environ["MASTER_ADDR"], None
    is_host = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if is_host and (host == "localhost" or host.startswith("127.")):
        listener = socket.create_server((host, port)).detach()  # PyTorch's is on every address
    options = {"wait_for_workers": False, "multi_tenant": True, "master_listen_fd": listener}
    return dist.TCPStore(host, port, None, is_host, SILENCE, **options), rank, count
