"""Four models of transformers through torch.compile, in float16 at batch 1, beside Inductor.

Each model is compiled by each back end in a process of its own, all at once. They are then timed
one at a time, by the wall clock around a call and a wait for the device. Weights are seeded.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
import traceback
from collections import defaultdict

import checkout  # noqa: F401
from report import Figure, Report, parse_suites

MODELS = ("bert", "gpt2", "resnet50", "vit")
PEER, OURS = "Inductor reduce-overhead", "fusewright"
_TOKENS, _TURNS, _ANSWER_SECONDS = 128, 3, 15


def build(name, tiny):
    """A model in float32 on the default device, and its arguments."""
    import torch
    import transformers as hub

    torch.manual_seed(0)
    small = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2} if tiny else {}
    ids, side = torch.randint(1000, (1, _TOKENS)), 32 if tiny else 224
    image = {"pixel_values": torch.randn(1, 3, side, side)}
    if name == "bert":
        text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return hub.BertModel(hub.BertConfig(**small)), text
    if name == "gpt2":
        return hub.GPT2LMHeadModel(hub.GPT2Config(**small)), {"input_ids": ids}
    if name == "vit":
        config = hub.ViTConfig(num_labels=1000, image_size=side, **small)
        return hub.ViTForImageClassification(config), image
    small = {"hidden_sizes": [16, 32], "depths": [1, 1]} if tiny else {}
    model = hub.ResNetForImageClassification(hub.ResNetConfig(num_labels=1000, **small))
    for module in model.modules():  # without fitting statistics, activations overflow float16
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.uniform_(0.4, 0.8)
            module.bias.normal_(0, 0.2)
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.5, 1.5)
    return model, image


class Variant:
    """One model under one back end. It lives in a process of its own."""

    def __init__(self, name, backend, options):
        import torch

        from fusewright.torch_backend import backend as fusewright

        torch.set_grad_enabled(False)
        self._is_cuda = not options.cpu
        self._wait = torch.cuda.synchronize if self._is_cuda else lambda: None
        self._calls = 100 if self._is_cuda else 2
        with torch.device("cuda" if self._is_cuda else "cpu"):
            model, given = build(name, options.tiny)
        dtype = getattr(torch, options.dtype)
        self._model = model.to(dtype).eval()
        self._given = {k: v.to(dtype) if v.is_floating_point() else v for k, v in given.items()}
        if backend == OURS:
            how = {"backend": fusewright, "options": {"strict": True}}
        else:
            how = {"mode": "reduce-overhead"} if self._is_cuda else {"backend": "aot_eager"}
        self._compiled, start = torch.compile(model, **how), time.perf_counter()
        self._compiled(**self._given)
        self._wait()
        self._first_call = time.perf_counter() - start
        for _ in range(4):
            self._compiled(**self._given)
        self._wait()

    def check(self):
        """Notes, and a complaint if the result is not eager's."""
        import torch
        from gpu_bench import compare

        got, want = (
            [each.clone() for each in model(**self._given).values() if torch.is_tensor(each)]
            for model in (self._compiled, self._model)
        )
        error, problem = compare(got, want)
        return f"first call {self._first_call:.1f} s; error {error:.1e}", problem

    def time(self):
        """For each call, the seconds until it returns and until the device is done."""
        samples = []
        for _ in range(self._calls):
            start = time.perf_counter()
            result = self._compiled(**self._given)
            returned = time.perf_counter()
            self._wait()
            samples.append((returned - start, time.perf_counter() - start))
        del result
        return samples

    def kernels(self):
        """A kernel's time runs from the end of the one before it, since launches overlap."""
        from torch.profiler import ProfilerActivity, profile

        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            for _ in range(2):  # the first is slowed by the profiler's own start
                self._compiled(**self._given)
                self._wait()
        events = [each for each in profiler.events() if each.device_type.name == "CUDA"]
        events = sorted(events, key=lambda event: event.time_range.end)[len(events) // 2 :]
        times, end = defaultdict(list), events[0].time_range.start
        for event in events:
            times[event.name[:70]].append(event.time_range.end - end)
            end = event.time_range.end
        rows = sorted(times.items(), key=lambda row: -sum(row[1]))
        lines = [f"{len(events)} kernels in {sum(map(sum, times.values())):.0f} us"]
        lines += (f"{len(us):4} x {statistics.mean(us):6.1f} us  {name}" for name, us in rows)
        return "\n    ".join(lines)


def _serve(pipe, *arguments):
    """Answers once when it is compiled, and then once for each method that it is asked to call."""
    try:
        variant = Variant(*arguments)
        pipe.send((True, variant.check()))
        while request := pipe.recv():
            pipe.send((True, getattr(variant, request)()))
    except Exception:
        pipe.send((False, traceback.format_exc(limit=-8)))


class Worker:
    def __init__(self, *arguments):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, *arguments))
        self._process.start()
        theirs.close()

    def answer(self, seconds):
        if not self._pipe.poll(max(seconds, 0)):
            self.stop()
            raise TimeoutError("it did not answer in time")
        succeeded, value = self._pipe.recv()
        if not succeeded:
            raise RuntimeError(value)
        return value

    def ask(self, method, seconds=_ANSWER_SECONDS):
        self._pipe.send(method)
        return self.answer(seconds)

    def stop(self):
        self._process.kill()
        self._process.join()


def race(report, name, workers, checks, seconds):
    """Gives the peer's time over ours, if both ran."""
    report.begin(name)
    samples = {backend: [] for backend in (PEER, OURS) if (name, backend) in checks}
    for _ in range(_TURNS):
        for backend in list(samples):
            earlier = samples.pop(backend)
            with report.attempt(backend):
                samples[backend] = earlier + workers[name, backend].ask("time", seconds)
    medians = {}
    for backend, pairs in samples.items():
        host, medians[backend] = map(statistics.median, zip(*pairs, strict=True))
        notes, problem = checks[name, backend]
        figure = Figure(backend, medians[backend], f"host {host * 1e6:.0f} us; {notes}", problem)
        (report.ours if backend == OURS else report.peer)(figure)
    return medians[PEER] / medians[OURS] if len(medians) == 2 else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", action="store_true", help="print each kernel's time too")
    parser.add_argument("--compile-seconds", type=float, default=600, help="then skip the rest")
    parser.add_argument("--cpu", action="store_true", help="rehearse, with aot_eager as the peer")
    parser.add_argument("--tiny", action="store_true", help="use small configs")
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    options, report = parse_suites(parser, MODELS), Report()
    deadline = time.monotonic() + options.compile_seconds
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    keys = [(name, backend) for name in options.suites for backend in (PEER, OURS)]
    workers, checks = {key: Worker(*key, options) for key in keys}, {}
    try:
        for key, worker in workers.items():
            with report.attempt(" ".join(key)):
                checks[key] = worker.answer(deadline - time.monotonic())
                print(f"{' '.join(key)}: {checks[key][0]}", flush=True)
        seconds = options.compile_seconds if options.cpu else _ANSWER_SECONDS
        speeds = [race(report, name, workers, checks, seconds) for name in options.suites]
        if measured := [each for each in speeds if each]:
            mean = statistics.geometric_mean(measured)
            print(f"\ngeometric mean of {len(measured)}: {mean:.2f}x {PEER}", flush=True)
        profiled = sorted(checks, key=lambda key: key[1] != OURS)
        for key in profiled if options.kernels and not options.cpu else ():
            report.begin(" ".join(key))
            with report.attempt("kernels"):
                print(f"  {workers[key].ask('kernels')}", flush=True)
    finally:
        for worker in workers.values():
            worker.stop()
    return report.close()


if __name__ == "__main__":
    sys.exit(main())
