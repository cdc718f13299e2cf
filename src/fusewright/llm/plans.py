"""A generator's plans on its device, each made when it is first needed, or all at the start."""

from __future__ import annotations

import time
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial

from fusewright.llm.graphs import StepJob, graph_of
from fusewright.llm.progress import Progress
from fusewright.llm.sizes import Sizes
from fusewright.llm.step import Decoder
from fusewright.runtime.device import CompiledPlan, LoadedPlan
from fusewright.session.compiler import PREPARING, Compiler
from fusewright.session.plan_keys import PlanIdentity, describe


class Plans:
    """They share one device, which holds each weight once."""

    def __init__(
        self, decoder: Decoder, sizes: Sizes, compiler: Compiler, progress: Progress | None = None
    ) -> None:
        self.decoder, self.sizes, self.compiler = decoder, sizes, compiler
        self._progress = progress or Progress()
        self.made: dict[StepJob, tuple[CompiledPlan, LoadedPlan]] = {}
        # The seconds that making them has taken, and when one that is under way was begun.
        self._spent: tuple[float, float | None] = 0.0, None

    def clock(self) -> float:
        """It stands still while plans are made."""
        seconds, start = self._spent
        return (start or time.perf_counter()) - seconds

    def __getitem__(self, job: StepJob) -> tuple[CompiledPlan, LoadedPlan]:
        if job not in self.made:
            seconds, start = self._spent[0], time.perf_counter()
            try:
                self._spent = seconds, start
                with self._announced(job), PREPARING:
                    self._load(job, self.compile(job))
            finally:
                self._spent = seconds + time.perf_counter() - start, None
        return self.made[job]

    def compile(self, job: StepJob) -> CompiledPlan:
        build = partial(graph_of, self.decoder, self.sizes, job)
        if (shared := self._identity) is None:
            return self.compiler.compile(build())
        return self.compiler.compile_described(shared._replace(text=f"{shared.text}{job}"), build)

    @cached_property
    def _identity(self) -> PlanIdentity | None:
        """A large model's graph takes far longer to build than its plan does to read back."""
        if (description := self.decoder.description()) is None:
            return None
        recipe, weights = description
        return describe((recipe, self.sizes), weights, self.compiler.target.chip)

    def _load(self, job: StepJob, compiled: CompiledPlan) -> None:
        self.made[job] = compiled, self.compiler.device.load(compiled)

    def _announced(self, job: StepJob) -> AbstractContextManager[object]:
        if job.kind == "prompt":
            tokens = job.blocks * self.sizes.page
            return self._progress.stage(f"Compiling the prompt step for {tokens} tokens")
        if job.kind == "decode":
            return self._progress.stage(f"Compiling the decode step for a batch of {job.blocks}")
        return nullcontext()
