"""Times and checks a program and its peers in the same way: the median replay of a CUDA graph."""

import statistics
import time
from dataclasses import dataclass

import torch
from report import Figure, Report

import fusewright as fw
from fusewright.core.dtypes import DType
from fusewright.session.program import executable_of
from fusewright.tools.tolerance import TOLERANCE

_WARM_UP, _REPEATS = 3, 30


def to_numpy(tensor):
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).cpu().numpy().view(DType.BF16.numpy)
    return tensor.cpu().numpy()


def compare(got, want):
    """The worst relative error of a list of tensors, and a complaint if it is too large."""
    tolerance = TOLERANCE[str(got[0].dtype).removeprefix("torch.")]
    errors, strays = [], 0
    for value, right in zip(got, want, strict=True):
        right = right.float()
        gap = (value.float().reshape(right.shape) - right).abs()
        errors.append(gap.norm() / right.norm())
        strays += int((gap > 10 * tolerance * (right.abs() + right.square().mean().sqrt())).sum())
    error = float(torch.stack(errors).max())
    if not error <= tolerance:
        return error, f"the error is over {tolerance}"
    return error, f"{strays} elements are far off" if strays else None


def replay_seconds(work, repeats=_REPEATS, unused=_WARM_UP):
    """The median replay of a CUDA graph, after some that do not count."""
    for _ in range(_WARM_UP):
        work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    times = []
    for _ in range(unused + repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times[unused:])


@dataclass(frozen=True)
class Load:
    """A run does `count` like things, each of so many bytes or operations."""

    count: int = 1
    bytes: int = 0
    operations: int = 0

    def rates(self, seconds):
        rates = {"TB/s": self.bytes, "TFLOP/s": self.operations}
        return [f"{work / seconds / 1e12:.2f} {unit}" for unit, work in rates.items() if work]


class Bench(Report):
    """A rehearsal runs small sizes on the CPU, without the peers that need CUDA."""

    def __init__(self, rehearsal, tune):
        super().__init__()
        self.rehearsal, self.device = rehearsal, "cpu" if rehearsal else "cuda"
        self._options = {"tune": True} if tune else {}

    def tensor(self, array):
        if array.dtype == DType.BF16.numpy:
            return self.tensor(array.view("int16")).view(torch.bfloat16)
        return torch.from_numpy(array).to(self.device)

    def wait(self):
        if not self.rehearsal:
            torch.cuda.synchronize()

    def compile(self, model):
        return fw.compile(model, self.device, **self._options)

    def time_peer(self, name, work, want, load, notes=(), *, is_ours=False):
        """`work` gives a list of tensors, like `want`, which is None if this peer is the judge."""
        with self.attempt(name):
            seconds = self._seconds(work) / load.count
            notes, problem = [*load.rates(seconds), *notes], None
            if want is not None:
                error, problem = compare(work(), want)
                notes.append(f"error {error:.1e}")
            (self.ours if is_ours else self.peer)(Figure(name, seconds, "; ".join(notes), problem))

    def time_ours(self, name, model, feeds, want, load):
        """`want` is a list of tensors, or makes one from our outputs."""
        with self.attempt(name):
            start = time.perf_counter()
            program = self.compile(model)
            took = time.perf_counter() - start
            got = [self.tensor(output) for output in program.run(feeds).values()]
            error, problem = compare(got, want(got) if callable(want) else want)
            loaded, tensors = executable_of(program).prepare(feeds)
            seconds = loaded.time_run(tensors, _REPEATS) / load.count
            notes = [*load.rates(seconds), f"kernels {len(program.kernels) / load.count:g}"]
            notes += [f"compiled and loaded in {took:.1f} s", f"error {error:.1e}"]
            self.ours(Figure(name, seconds, "; ".join(notes), problem))

    def _seconds(self, work):
        if self.rehearsal:
            start = time.perf_counter()
            work()
            return time.perf_counter() - start
        return replay_seconds(work)
