"""Models with seeded weights in 8 bits beside our own f16, and an fp8 GEMM beside cuBLAS."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from gpu_bench import Load
from report import Figure

import fusewright as fw
from fusewright.core.dtypes import DType
from fusewright.session.program import executable_of
from tests.models import real_models
from tests.models.building import ModelBuilder

_MOST_ERROR = 0.25  # beside f16. Rounding to 8 bits gives far less, and a wrong kernel more
_FEW = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}


def resnet_module(rehearsal=False):
    sizes = {"depths": [1], "hidden_sizes": [32], "embedding_size": 8} if rehearsal else {}
    shape = (1, 3, 32, 32) if rehearsal else (32, 3, 224, 224)
    return real_models._random_resnet(**sizes).half(), torch.randn(shape).half()


def bert_module(rehearsal=False, layers=12):
    import transformers

    torch.manual_seed(0)
    sizes = _FEW | {"num_hidden_layers": 1} if rehearsal else {"num_hidden_layers": layers}
    model = transformers.BertModel(transformers.BertConfig(**sizes))
    real_models._perturb_vectors(model)
    ids = torch.randint(5, 1000, (1, 24) if rehearsal else (32, 512))
    return real_models.logits_of(model).half(), ids


def _time(bench, model, feeds):
    program = bench.compile(model)
    result = program.run(feeds)["y"].astype(np.float32)
    loaded, tensors = executable_of(program).prepare(feeds)
    return loaded.time_run(tensors), result, f"kernels {len(program.kernels)}"


def _beside_f16(bench, name, make, dtype):
    module, x = make(bench.rehearsal)
    bench.begin(f"{name} {'x'.join(map(str, x.shape))}")
    with tempfile.TemporaryDirectory() as folder:
        path, feeds = real_models.export(module, x, Path(folder, "f16.onnx")), {"x": x.numpy()}
        before, want, notes = _time(bench, path, feeds)
        bench.peer(Figure("fusewright in f16", before, notes))
        seconds, got, notes = _time(bench, fw.quantize(path, [feeds], dtype), feeds)
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    problem = None if error <= _MOST_ERROR else f"the error is over {_MOST_ERROR}"
    bench.ours(Figure(f"fusewright in {dtype}", seconds, f"{notes}; error {error:.1e}", problem))


def resnet(bench):
    _beside_f16(bench, "ResNet-50", resnet_module, "int8")


def bert(bench):
    _beside_f16(bench, "BERT base", bert_module, "fp8")


def gemm(bench):
    size = 64 if bench.rehearsal else 8192
    bench.begin(f"gemm fp8 {size}x{size}x{size}")
    torch.manual_seed(0)
    x, w = torch.randn(2, size, size, device=bench.device).to(torch.float8_e4m3fn)
    scale, load = torch.tensor(0.125, device=bench.device), Load(operations=2 * size**3)

    def work():
        return [torch._scaled_mm(x, w.T, scale, scale, out_dtype=torch.half, use_fast_accum=False)]

    bench.time_peer("torch._scaled_mm", work, None, load)
    b = ModelBuilder(np.float16)
    for name, codes in {"x": x, "w": w}.items():
        b.feeds[name] = codes.view(torch.uint8).cpu().numpy().view(DType.F8E4M3.numpy)
    sides = [b.op("DequantizeLinear", name, 0.125) for name in b.feeds]
    bench.time_ours(
        "fusewright", *b.finish(b.op("Gemm", *sides, transB=1), size, size), work(), load
    )
