"""A generator's plans on its device, each made when it is first needed, or all at the start."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from fusewright.core.system.collector import collecting_seldom
from fusewright.llm.graphs import Job, graph_of
from fusewright.llm.sizes import Sizes
from fusewright.llm.step import Decoder
from fusewright.runtime.device import CompiledPlan, LoadedPlan
from fusewright.session.compiler import PREPARING, Compiler

Stage = Callable[[str], AbstractContextManager[object]]  # encloses a slow step, given its name


class Plans:
    """They share one device, which holds each weight once."""

    def __init__(
        self, decoder: Decoder, sizes: Sizes, compiler: Compiler, stage: Stage = nullcontext
    ) -> None:
        self.decoder, self.sizes, self.compiler, self._stage = decoder, sizes, compiler, stage
        self.made: dict[Job, tuple[CompiledPlan, LoadedPlan]] = {}
        self.seconds = 0.0  # that making them has taken

    def __getitem__(self, job: Job) -> tuple[CompiledPlan, LoadedPlan]:
        if job not in self.made:
            start = time.perf_counter()
            with self._announced(job), PREPARING:
                self._load(job, self.compile(job))
            self.seconds += time.perf_counter() - start
        return self.made[job]

    @collecting_seldom()
    def compile(self, job: Job) -> CompiledPlan:
        return self.compiler.compile(graph_of(self.decoder, self.sizes, job))

    def _load(self, job: Job, compiled: CompiledPlan) -> None:
        self.made[job] = compiled, self.compiler.device.load(compiled)

    def _announced(self, job: Job) -> AbstractContextManager[object]:
        if job.kind == "prompt":
            return self._stage(
                f"Compiling the prompt step for {job.blocks * self.sizes.page} tokens"
            )
        if job.kind == "decode":
            return self._stage(f"Compiling the decode step for a batch of {job.blocks}")
        return nullcontext()
