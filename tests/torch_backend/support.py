"""Compiling through the back end, whether or not the package is installed."""

import torch
from torch.utils._pytree import tree_leaves

from fusewright.tools.tolerance import TOLERANCE, compare
from fusewright.torch_backend import backend, partition


def compiled(function, strict=True, **options):
    return torch.compile(function, backend=backend, options={"strict": strict}, **options)


def assert_same(got, want):
    """Values, types, devices and the strides that matter."""
    got, want = tree_leaves(got), tree_leaves(want)
    assert len(got) == len(want)
    for place, (value, right) in enumerate(zip(got, want, strict=True)):
        if not torch.is_tensor(right):
            assert value == right
            continue
        assert (value.dtype, value.device) == (right.dtype, right.device), place
        tolerance = TOLERANCE.get(str(right.dtype).removeprefix("torch."))
        arrays = ((x.double() if tolerance else x).detach().cpu().numpy() for x in (value, right))
        problem = compare(*arrays, tolerance).problem
        assert problem is None, f"output {place}: {problem}"
        steps = zip(right.shape, value.stride(), right.stride(), strict=True)
        assert not right.numel() or all(n == 1 or a == b for n, a, b in steps), place


def check(function, *arguments, **options):
    assert_same(compiled(function, **options)(*arguments), function(*arguments))


def watch_regions(monkeypatch):
    """A list that gains each region as it is made."""
    regions, make = [], partition.Region

    def watched(*arguments):
        regions.append(make(*arguments))
        return regions[-1]

    monkeypatch.setattr(partition, "Region", watched)
    return regions
