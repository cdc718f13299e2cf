"""Which device a rank takes, and how much of it."""

from __future__ import annotations

from dataclasses import replace

import torch

from fusewright.errors import DeviceError
from fusewright.llm.ranks.meeting import Meeting
from fusewright.runtime.targets import GPU_TARGETS, Target, find_target
from fusewright.target.chip import Family


def target_of(name: str, meeting: Meeting) -> Target:
    """A machine's ranks take its GPUs in turn, unless they name one, or divide its cores."""
    own = meeting.members[meeting.rank]
    if name in GPU_TARGETS and (gpus := torch.cuda.device_count()):
        place = sum(each.host == own.host for each in meeting.members[: meeting.rank])
        kind = name if name != "auto" else "hip" if torch.version.hip else "cuda"
        name = f"{kind}:{place % gpus}"
    found = find_target(name)
    if found.chip.family is not Family.CPU:
        if not torch.cuda.is_available():
            raise DeviceError(
                f"ranks on the {found.gpu.name} need a PyTorch that can use it, and "
                f'{torch.__version__} cannot; install another, or use the target "cpu"'
            )
        return found
    rivals = meeting.members.count(own)  # those that were not given cores of their own
    chip, neighbours = found.chip, sum(each.host == own.host for each in meeting.members)
    cores, memory = max(chip.processors // rivals, 1), chip.memory_bytes // neighbours
    return replace(found, chip=replace(chip, processors=cores, memory_bytes=memory))


def memory_of(target: Target, meeting: Meeting) -> str:
    """Equal for the ranks whose weights lie in one memory."""
    if target.chip.family is Family.CPU:
        return meeting.members[meeting.rank].host
    return str(torch.cuda.get_device_properties(target.gpu.place.ordinal).uuid)
