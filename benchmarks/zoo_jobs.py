"""What a worker of zoo.py does: compiles one case in one way, checks it, and times it."""

import gc
import statistics
import tempfile
import time
import warnings
from contextlib import nullcontext
from functools import partial

import checkout  # noqa: F401
import torch
import zoo_cases as cases
import zoo_kernels
from gpu_bench import replay_seconds
from report import Figure
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusewright as fw
from fusewright.tools.tolerance import TOLERANCE
from fusewright.torch_backend import backend

_MODELS = cases.MODELS | cases.UNSEEN_MODELS | cases.REHEARSED_MODELS
_OPERATIONS = cases.OPERATIONS | cases.UNSEEN_OPERATIONS | cases.REHEARSED_OPERATIONS
_BURSTS, _BURST_SECONDS, _MOST_CALLS = 5, 0.02, 200
_CALLS_IN_A_GRAPH, _REPLAYS = 4, 9


def _first(result):
    return result if torch.is_tensor(result) else result[0]


class _Exported(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *given):
        return _first(self.model(**dict(zip(self.names, given, strict=True))))


class Job:
    """`ways` are "eager", "Inductor", "torch.compile" and "ONNX". The last two are ours."""

    def __init__(self, name, ways, device, has_kernels):
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        torch.set_grad_enabled(False)
        torch.manual_seed(0)
        # Searching is slow, and only a peer that is timed gains by it.
        torch.backends.cudnn.benchmark = "eager" in ways
        self._device, self._is_model = device, name in _MODELS
        with torch.device(device):
            made = (_MODELS | _OPERATIONS)[name]()
        if self._is_model:
            model, given, dtype = made
            self._function, self._given = model.to(dtype).eval(), ()
            self._named = {k: v.to(dtype) if v.is_floating_point() else v for k, v in given.items()}
        else:
            self._function, self._given, self._named = lambda *x: made[0](*x), made[1:], {}
        self._eager = partial(self._function, *self._given, **self._named)
        self._rows = {way: [] for way in ways} if has_kernels else None
        self._prepared = {way: self._prepare(way) for way in ways}
        self._wait()

    def _prepare(self, way):
        """The call, notes on it, and how its result is wrong."""
        start = time.perf_counter()
        noting = nullcontext() if self._rows is None else zoo_kernels.estimating(self._rows[way])
        with noting, self._libraries(way), warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            call = self._call(way)
            got = torch.from_dlpack(call()["y"]) if way == "ONNX" else _first(call())
            got, took = got.float().clone(), time.perf_counter() - start
            for _ in range(3):
                call()
        if way == "eager":
            return call, "", None
        want = _first(self._eager())
        tolerance = TOLERANCE[str(want.dtype).removeprefix("torch.")]
        error = float((got - want.float()).norm() / want.float().norm())
        problem = None if error <= tolerance else f"the error is over {tolerance}"
        ours = (str(each.message)[:200] for each in said if "usewright" in str(each.message))
        return call, "; ".join([f"first call {took:.0f} s", f"error {error:.1e}", *ours]), problem

    def _call(self, way):
        if way == "eager":
            return self._eager
        if way == "ONNX":
            with tempfile.TemporaryDirectory() as folder:
                path, names = f"{folder}/model.onnx", list(self._named)
                module, given = _Exported(self._function, names).eval(), (*self._named.values(),)
                labels = {"input_names": names, "output_names": ["y"]}
                torch.onnx.export(module, given, path, verbose=False, **labels)
                return partial(fw.compile(path, self._device).run, self._named)
        how = {"mode": "reduce-overhead"} if self._device == "cuda" else {"backend": "aot_eager"}
        how = how if way == "Inductor" else {"backend": backend}
        return partial(torch.compile(self._function, **how), *self._given, **self._named)

    def _libraries(self, way):
        """Attention alone races cuDNN's, which PyTorch may not pick by itself."""
        if self._is_model or way != "eager":
            return nullcontext()
        kinds = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
        return sdpa_kernel([*kinds, SDPBackend.EFFICIENT_ATTENTION], set_priority=True)

    def _wait(self):
        if self._device == "cuda":
            torch.cuda.synchronize()

    def figure(self, way):
        call, notes, problem = self._prepared[way]
        if self._is_model or self._device != "cuda":
            return Figure(way, self._wall_seconds(call), notes, problem)
        with self._libraries(way):
            calls = range(_CALLS_IN_A_GRAPH)
            seconds = replay_seconds(lambda: [call() for _ in calls], _REPLAYS, unused=0)
        return Figure(way, seconds / _CALLS_IN_A_GRAPH, notes, problem)

    def kernels(self, way):
        return zoo_kernels.timed(self._rows[way], self._prepared[way][0])

    def _wall_seconds(self, call):
        """The median of some bursts of calls."""

        def burst(count):
            self._wait()
            start = time.perf_counter()
            for _ in range(count):
                call()
            self._wait()
            return (time.perf_counter() - start) / count

        burst(3)
        count = max(1, min(_MOST_CALLS, int(_BURST_SECONDS / burst(2))))
        return statistics.median(burst(count) for _ in range(_BURSTS))
