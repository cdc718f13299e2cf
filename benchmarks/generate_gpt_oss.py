"""gpt-oss-20b with random weights: decode, prefill, kernels and memory."""

import statistics
import time
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
from gpt_oss_weights import CONFIG, SMALL, random_tensors

from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.llm.checkpoint.decoder import Checkpoint
from fusewright.llm.folders import activation_type
from fusewright.llm.loop import DecodeLoop
from fusewright.llm.sampling import Sampling
from fusewright.runtime.targets import find_target
from fusewright.session.executable import Executable

_PREFILL_REPEATS, _PROFILE_REPEATS, _TRACED_TOKENS = 5, 7, 32


@contextmanager
def stage(name):
    start = time.perf_counter()
    yield
    print(f"  ({name} took {time.perf_counter() - start:.1f} s)", flush=True)


def layer_starts(plan):
    """The place of each layer's first launch that uses its cache."""
    starts = {}
    for place, launch in enumerate(plan.launches):
        for buffer in launch.arguments:
            if buffer in plan.inputs and buffer.name.endswith(".keys"):
                starts.setdefault(buffer, place)
    return sorted(starts.values())


def profile(program, feeds):
    """The first two layers, of which one has a window, and all from the last layer on."""
    launches, starts = program.plan.launches, layer_starts(program.plan)
    whole = program.loaded.time_run(feeds, _PROFILE_REPEATS)
    each = program.loaded.time_launches(feeds, _PROFILE_REPEATS)
    for place, (launch, seconds) in enumerate(zip(launches, each, strict=True)):
        if place < starts[min(2, len(starts) - 1)] or place >= starts[-1]:
            kernel, rate = launch.kernel, launch.traffic / seconds / 1e12
            print(
                f"  {place:5} {kernel.name:40}{kernel.blocks:6} blocks{seconds * 1e6:9.1f} us"
                f"{launch.traffic / 1e6:9.2f} MB{rate:6.2f} TB/s"
            )
    print(f"  each alone and cold: {sum(each) * 1e6:,.0f} us; as one graph: {whole * 1e6:,.0f} us")


class Run:
    def __init__(self, arguments):
        self.arguments, small = arguments, arguments.rehearse
        self.short, self.count, self.long = (10, 4, 32) if small else (64, 1024, 2048)
        config = dict(SMALL if small else CONFIG)
        config["num_hidden_layers"] = arguments.layers or config["num_hidden_layers"]
        target = find_target(arguments.target or "cuda", simulate=small and not arguments.target)
        with stage("Drawing the weights"):
            self.model = Checkpoint(config, random_tensors(config), activation_type(target.chip))
        self.target, self.device = target, target.open()
        self.room = self.device.free_bytes()
        self.loop = DecodeLoop(
            self.model, target, self.device, arguments.context or self.long, stage
        )
        self.prompt = (
            np.random.default_rng(0).integers(self.model.vocabulary, size=self.long).tolist()
        )
        self.sampling = Sampling(0.8, 50, 0.9, seed=0) if arguments.sample else Sampling()
        size = f"{len(self.model.weights.layers)} layers, {self.model.weight_bytes / 1e9:.2f} GB"
        print(f"  {size}, a cache of {self.loop.capacity:,} tokens, on {self.device.name}")

    def decode(self):
        prompt = self.prompt[: self.short]
        list(self.loop.tokens(prompt, 2, self.sampling))
        times, self.written = [], []
        for token in self.loop.tokens(prompt, 1 + self.count, self.sampling):
            times.append(time.perf_counter())
            self.written.append(token)
        rate = (len(times) - 1) / (times[-1] - times[0])
        print(f"  decode: {rate:,.1f} tokens/s over {len(times) - 1:,} tokens after {len(prompt)}")
        step = self.loop.begin(prompt + self.written[:1], self.sampling)
        plan = step.program.plan
        most = max((end - start for start, end in pairwise(layer_starts(plan))), default=0)
        print(f"  kernels: {most} a layer, {len(plan.launches)} a token")
        self.memory()
        if self.arguments.profile:
            middle = np.array([self.short + self.count // 2], np.int32)
            profile(step.program, step.feeds | {"position": self.device.copy_of(middle)})

    def prefill(self):
        self.loop.prepare(self.long, self.sampling)
        seconds = []
        for _ in range(1 if self.arguments.rehearse else 1 + _PREFILL_REPEATS):
            start = time.perf_counter()
            step = self.loop.begin(self.prompt, self.sampling)
            logits = np.asarray(step())
            seconds.append(time.perf_counter() - start)
        assert np.isfinite(logits).all(), "the logits after the long prompt are not finite"
        median = statistics.median(seconds[-_PREFILL_REPEATS:])
        print(f"  prefill: {median * 1e3:,.1f} ms from {self.long:,} tokens to the next one")
        self.memory()
        if self.arguments.profile:
            program = self.loop.prefill_program(self.long)
            tokens = np.array(self.prompt[: program.plan.inputs[0].size], np.int32)
            profile(program, step.feeds | {"tokens": tokens, "start": np.zeros(1, np.int32)})

    def memory(self):
        if used := self.room - self.device.free_bytes():
            needed = self.model.weight_bytes + self.model.cache_bytes(self.loop.capacity)
            print(f"  device memory: {used / 1e9:.2f} GB, {used / needed:.3f}x weights plus cache")

    def experts(self):
        """Feeds the last tokens that were written to a decode step that tells its experts."""
        text = self.prompt[: self.short] + self.written[:-1]
        first = len(text) - min(_TRACED_TOKENS, self.count)
        caches = self.loop.begin(text[: first + 1], self.sampling).feeds
        program, chosen = Executable.from_graph(self._traced(), self.target, self.device), []
        for place in range(first, len(text)):
            feeds = {"token": text[place], "position": place}
            feeds = {name: np.array([value], np.int32) for name, value in feeds.items()}
            outputs = program.loaded.run(caches | feeds)
            assert np.isfinite(np.asarray(outputs["logits"])).all(), "the logits are not finite"
            chosen.append(np.asarray(outputs["experts"]))
        kept = [(now[:, :, None] == last[:, None]).any(-1) for last, now in pairwise(chosen)]
        changed = 1 - np.mean(kept, axis=(0, 2))
        used = min(len(np.unique(layer)) for layer in np.swapaxes(chosen, 0, 1))
        print(
            f"  experts: {changed.mean():.0%} change from token to token ({changed.min():.0%}"
            f" in the steadiest layer); every layer uses {used} or more in {len(chosen)} tokens;"
            f" {len(set(self.written))} different tokens were written; the logits are finite"
        )
        assert changed.min() > 0, "a layer always takes the same experts"

    def _traced(self):
        token, position = (b.placeholder(name, DType.I32, [1]) for name in ("token", "position"))
        made = self.model.forward(token, b.squeeze(position, 0), self.loop.capacity)
        outputs = {"logits": made.logits, "experts": b.concat(made.routes, 0)}
        return b.finish([token, position, *made.caches], outputs, made.updates)


PARTS = {"decode": Run.decode, "prefill": Run.prefill, "experts": Run.experts}


def gpt_oss_20b(report, arguments):
    sizes = "A rehearsal of gpt-oss at small sizes" if arguments.rehearse else "gpt-oss-20b"
    report.begin(f"{sizes}, with RANDOM weights in bf16 and MXFP4")
    run = Run(arguments)
    for name, part in PARTS.items():
        if name not in arguments.skip:
            with report.attempt(name):
                part(run)
