"""A large model with random weights, through `Generator`: decoding, prompts, memory, start-up."""

import gc
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import generate_checkpoints as checkpoints
import numpy as np

import fusewright as fw
from fusewright import passes
from fusewright.graph import builder as b
from fusewright.llm import graphs
from fusewright.llm.graphs import StepJob
from fusewright.llm.requests import TextRequest
from fusewright.llm.sampling import Sampling
from fusewright.target.cpu.chips import usable_cores

PARTS = "decode", "sampling", "prompt", "experts", "memory", "startup"
SAMPLED = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "seed": 0}
_SAMPLINGS = {
    "greedy": {},
    "with a temperature": {"temperature": 0.8},
    "with top-p too": {"temperature": 0.8, "top_p": 0.9},
    "with top-k too": SAMPLED,
}

_PROMPT_REPEATS, _PROFILE_REPEATS, _SHARED_MEMORY = 5, 7, Path("/dev/shm")


@contextmanager
def stage(name):
    start = time.perf_counter()
    yield
    print(f"  ({name} took {time.perf_counter() - start:.1f} s)", flush=True)


def fill_cache(tasks):
    """Runs compilations in forked processes, which share the weights and leave the device alone."""
    children = []
    for task in tasks:
        if len(children) == usable_cores():
            os.waitpid(children.pop(0), 0)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if not child:
            try:
                task()
            except Exception:  # the part that needs the plan will fail too
                traceback.print_exc(limit=-3)
            finally:
                os._exit(0)
        children.append(child)
    for child in children:
        os.waitpid(child, 0)


def layer_starts(plan):
    """The place of each layer's first launch that uses its cache."""
    starts = {}
    for place, launch in enumerate(plan.launches):
        for buffer in launch.arguments:
            if buffer in plan.inputs and buffer.name.startswith("cache."):
                starts.setdefault(buffer.name.rpartition(".")[0], place)
    return sorted(starts.values())


def profile(compiled, loaded, feeds):
    """Up to the end of the third layer, and from the last layer on."""
    launches, starts = compiled.plan.launches, layer_starts(compiled.plan)
    hidden = range(starts[3], starts[-1]) if len(starts) > 3 else ()
    whole = loaded.time_run(feeds, _PROFILE_REPEATS)
    each = loaded.time_launches(feeds, _PROFILE_REPEATS)
    for place, (launch, seconds) in enumerate(zip(launches, each, strict=True)):
        if place not in hidden:
            kernel, rate = launch.kernel, launch.traffic / seconds / 1e12
            print(
                f"  {place:5} {kernel.name[:50]:50}{kernel.blocks:6} blocks{seconds * 1e6:9.1f} us"
                f"{launch.traffic / 1e6:9.2f} MB{rate:6.2f} TB/s"
            )
    print(f"  each alone and cold: {sum(each) * 1e6:,.0f} us; as one graph: {whole * 1e6:,.0f} us")


class Run:
    def __init__(self, arguments, folder, weights, batches, parts):
        self.arguments, self.batches, self.parts = arguments, batches, parts
        self.short, self.count, self.long = (10, 20, 64) if arguments.rehearse else (64, 1024, 2048)
        self.count = arguments.tokens or self.count
        self.options = {"model": str(folder), "target": arguments.target, "weights": weights}
        self.options |= {"context": arguments.context}
        self.options |= {"max_sequences": max(batches)} if arguments.rehearse else {}
        with stage("Opening the checkpoint"):
            self.generator = fw.Generator(**self.options)
        self.engine = self.generator._engine
        self.plans, self.runner = self.engine.plans, self.engine.runner
        self.decoder, self.sizes = self.plans.decoder, self.plans.sizes
        self.random, self.texts, self.rates = np.random.default_rng(0), {}, {}
        sizes = self.decoder.weight_bytes / 1e9, self.sizes.cache_bytes / 1e9
        print(
            f"  {len(self.decoder.model.layers)} layers, {sizes[0]:.2f} GB,"
            f" a cache of {sizes[1]:.2f} GB, on {self.plans.compiler.device.name}"
        )
        self._compile()

    def _compile(self):
        jobs = list(graphs.jobs(self.sizes))
        if "startup" not in self.parts:
            rows = {1, *map(self._bucket, self.batches)}
            rows |= {self._bucket(self.sizes.prompts[-1])} if max(rows) > 1 else set()
            jobs = [job for job in jobs if job.kind in ("prompt", "edit") or job.blocks in rows]
        tasks = [lambda job=job: self.plans.compile(job) for job in jobs]
        with stage(f"Compiling {len(jobs)} plans side by side"):
            fill_cache([self._traced, *tasks] if "experts" in self.parts else tasks)
        with stage("Loading them"):
            for job in jobs:
                self.plans[job]
        gc.collect()  # of what compiling left, which would otherwise fall into one measurement

    def _bucket(self, rows):
        return next((n for n in self.sizes.batches if n >= rows), self.sizes.sequences)

    def _prompts(self, rows, length):
        """They all differ from their first token on, also from those that came before."""
        return self.random.integers(self.decoder.vocabulary, size=(rows, length)).tolist()

    def _write(self, rows, count, **options):
        """Tokens/s after the first of each reply. One reply is streamed, with its text."""
        prompts = self._prompts(rows, self.short)
        texts = [*map(checkpoints.text_of, prompts)]
        options |= {"chat": False, "max_tokens": 1 + count}

        def stream(text):
            reply = self.generator.stream(text, **options)
            return [int(word[1:]) for word in "".join(reply).split()], reply.statistics

        start = time.perf_counter()
        if rows == 1:
            replies = [stream(texts[0])]
        elif self.arguments.threads:
            with ThreadPoolExecutor(rows) as threads:
                replies = list(threads.map(stream, texts))
        else:
            replies = [(r.tokens, r.statistics) for r in self.generator.generate(texts, **options)]
        seconds = time.perf_counter() - start - min(r[1].first_token_seconds for r in replies)
        assert all(len(tokens) == 1 + count for tokens, _ in replies), "a reply stopped early"
        written = [prompt + tokens for prompt, (tokens, _) in zip(prompts, replies, strict=True)]
        return rows * count / seconds, written

    @contextmanager
    def _seated(self, texts, length, **options):
        """Leaves the device ready to decode these texts, from early in the page at that length."""
        length = max((length - 8) // self.sizes.page, 0) * self.sizes.page + 2
        requests = [
            TextRequest(text[:length], self.sizes.page, Sampling(**options)) for text in texts
        ]
        for each in requests:
            each.wanted = length + 1
        self.engine.wait_for(requests)
        yield
        for each in requests:
            each.is_dropped = True

    def decode(self):
        for rows in self.batches:
            self._write(rows, 4)
            rate, texts = self.rates[rows], self.texts[rows] = self._write(rows, self.count)
            job = StepJob("decode", self._bucket(rows))
            plan = self.plans[job][0].plan
            most = [end - start for start, end in pairwise(layer_starts(plan))][-1:]
            different = {token for text in texts for token in text[self.short :]}
            print(
                f"  decode {rows:2}: {rate:8,.1f} tokens/s in all, {rows / rate * 1e6:,.0f} us a"
                f" step, over {self.count:,} tokens after {self.short}; {sum(most)} kernels a"
                f" layer, {len(plan.launches)} a step; {len(different):,} different tokens",
                flush=True,
            )
            with self._seated(texts, self.short + self.count // 2):
                logits = np.asarray(self.runner.run(job)["logits"])
                assert np.isfinite(logits).all(), "the logits are not finite"
                if self.arguments.profile:
                    profile(*self.plans[job], self.runner.state)

    def sampling(self):
        for rows in sorted({min(self.batches), max(self.batches)}):
            self._write(rows, 4, **SAMPLED)
            greedy = self.rates.get(rows) or self._write(rows, self.count)[0]
            rate, texts = self._write(rows, self.count, **SAMPLED)
            print(
                f"  sampling {rows:2}: {rate:,.1f} tokens/s with {SAMPLED}, which costs"
                f" {greedy / rate - 1:.1%}"
            )
            # Other tokens choose other experts, so the plan is also timed by itself.
            compiled, loaded = self.plans[StepJob("sample", self._bucket(rows))]
            for name, options in _SAMPLINGS.items():
                with self._seated(texts, self.short, **options):
                    logits = self.runner.run(StepJob("decode", self._bucket(rows)))["logits"]
                    feeds = self.runner.state | {"logits": logits}
                    seconds = loaded.time_run(feeds, _PROFILE_REPEATS)
                    print(f"    its plan, {name}: {seconds * 1e6:,.1f} us")
                    if self.arguments.profile and options is SAMPLED:
                        profile(compiled, loaded, feeds)
            self.texts.setdefault(rows, texts)

    def prompt(self):
        seconds = []
        for tokens in self._prompts(1 + _PROMPT_REPEATS, self.long):
            text, start = checkpoints.text_of(tokens), time.perf_counter()
            reply = self.generator.stream(text, chat=False, max_tokens=1)
            next(reply)
            seconds.append((time.perf_counter() - start, reply.statistics.first_token_seconds))
        whole, read = (statistics.median(each) * 1e3 for each in zip(*seconds[1:], strict=True))
        print(
            f"  prompt: {whole:,.1f} ms from a text of {self.long:,} tokens to the next one,"
            f" {read:,.1f} ms without the tokenizer"
        )
        if self.arguments.profile:
            run, steps = self.runner.run, []
            self.runner.run = lambda job, **feeds: steps.append((job, feeds)) or run(job, **feeds)
            text = checkpoints.text_of(self._prompts(1, self.long)[0])
            next(self.generator.stream(text, chat=False, max_tokens=1))
            del self.runner.run
            job, feeds = next(step for step in steps if step[0].kind == "prompt")
            profile(*self.plans[job], self.runner.state | feeds)

    def _traced(self):
        """A decode step that tells its experts."""
        inputs, made = graphs.decoding(self.decoder, self.sizes, self._bucket(max(self.batches)))
        routes = b.concat([b.unsqueeze(each, 0) for each in made.routes], 0)
        graph = b.finish(inputs, {"experts": routes, **made.shared}, made.updates)
        return self.plans.compiler.compile(passes.finished(graph))

    def experts(self):
        most, loaded = max(self.batches), self.plans.compiler.device.load(self._traced())
        texts, chosen = self.texts.get(most) or self._write(most, self.count)[1], []
        for length in (self.short + self.count // 2, self.short + self.count):
            with self._seated(texts, length):
                chosen += list(np.asarray(loaded.run(self.runner.state)["experts"]))
        for rows in self.batches:
            counts = [len(np.unique(layer[:rows])) for layer in chosen]
            print(
                f"  experts {rows:2}: {np.mean(counts):.1f} distinct in a layer ({min(counts)} to"
                f" {max(counts)}), in the middle and at the end of the replies"
            )

    def memory(self):
        if used := self.generator._budget.room - self.plans.compiler.device.free_bytes():
            share = used / (self.decoder.weight_bytes + self.sizes.cache_bytes)
            print(f"  device memory: {used / 1e9:.2f} GB, {share:.3f}x weights plus cache")

    def startup(self):
        """The last part, since it first gives the device's memory back."""
        del self.generator, self.engine, self.plans, self.runner, self.decoder
        gc.collect()
        script = Path(__file__).with_name("generate_startup.py")
        sys.stdout.flush()
        subprocess.run([sys.executable, script, json.dumps(self.options)], check=True)


@contextmanager
def _home(arguments, size):
    if arguments.folder:
        yield arguments.folder
        return
    has_room = _SHARED_MEMORY.is_dir() and shutil.disk_usage(_SHARED_MEMORY).free > size
    with tempfile.TemporaryDirectory(dir=_SHARED_MEMORY if has_room else None) as name:
        yield Path(name)


def suite(name, config, formats, weights=None, batches=(1,), parts=PARTS):
    def run(report, arguments):
        sizes = checkpoints.small(config) if arguments.rehearse else dict(config)
        sizes["num_hidden_layers"] = arguments.layers or sizes["num_hidden_layers"]
        subject = f"A rehearsal of {name} at small sizes" if arguments.rehearse else name
        report.begin(f"{subject}, with RANDOM weights in {formats}")
        rows = arguments.sequences or ((1, 2) if arguments.rehearse else batches)
        chosen = [part for part in PARTS if part in (arguments.only or parts)]
        chosen = [part for part in chosen if part != "experts" or "num_local_experts" in config]
        with _home(arguments, checkpoints.size_of(sizes)) as home:
            with stage("Writing the checkpoint"):
                checkpoints.write(sizes, folder := home / config["model_type"])
            measured = Run(arguments, folder, weights, rows, chosen)
            for part in chosen:
                with report.attempt(part):
                    getattr(measured, part)()

    return run


_LLAMA, _BRIEF = ("Llama-3.1-8B's shape", checkpoints.LLAMA), ("decode", "prompt", "memory")
SUITES = {
    "gpt-oss-20b": suite(
        "gpt-oss-20b", checkpoints.GPT_OSS, "bf16 and MXFP4", None, (1, 8, 32, 64)
    ),
    "llama-8b": suite(*_LLAMA, "bf16", parts=_BRIEF),
    "llama-8b-int4": suite(*_LLAMA, "int4", "int4", parts=_BRIEF),
    "qwen3-8b": suite("Qwen3-8B's shape", checkpoints.QWEN3, "bf16", parts=_BRIEF),
    "qwen3-8b-awq": suite(
        "Qwen3-8B's shape", checkpoints.QWEN3 | checkpoints.AWQ, "AWQ", parts=_BRIEF
    ),
    "qwen3-30b-a3b": suite(
        "Qwen3-30B-A3B's shape", checkpoints.QWEN3_MOE | checkpoints.GPTQ, "GPTQ int4", parts=_BRIEF
    ),
    "gemma3-12b": suite("Gemma-3-12B's shape", checkpoints.GEMMA3, "bf16", parts=_BRIEF),
    "gemma4-e4b": suite("Gemma-4-E4B's shape", checkpoints.GEMMA4, "bf16", parts=_BRIEF),
}
