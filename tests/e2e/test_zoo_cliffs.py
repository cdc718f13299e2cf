"""No kernel of the zoo (benchmarks/zoo.py) is far from its roofline on an H100, by its estimate.

Each model has its real widths and batch, and one layer of each kind. Nothing is run.
"""

import importlib
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from fusewright import passes
from fusewright.core.system.collector import collecting_seldom
from fusewright.frontend.aten.specs import TORCH_TYPES
from fusewright.target.chips import named_chip
from fusewright.tools.analysis.cliffs import outlook
from fusewright.torch_backend import backend, region
from tests.support.sweeps import sweep

H100 = named_chip("sm_90")

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    zoo = importlib.import_module("zoo_cases")


class Inverted(nn.Module):
    """The block of EfficientNet and MobileNetV3, as timm has it."""

    def __init__(self, given, wide, made, size, stride, squeezed, activation, gate):
        super().__init__()
        self.widen = normed(given, wide, 1, 1, activation) if wide > given else nn.Identity()
        self.slide = normed(wide, wide, size, stride, activation, groups=wide)
        self.narrow, self.is_residual = normed(wide, made, 1, 1), (given, stride) == (made, 1)
        self.excite = squeezed and nn.Sequential(
            nn.Conv2d(wide, squeezed, 1), activation(), nn.Conv2d(squeezed, wide, 1), gate()
        )

    def forward(self, x):
        y = self.slide(self.widen(x))
        y = self.narrow(y * self.excite(y.mean((2, 3), keepdim=True)) if self.excite else y)
        return x + y if self.is_residual else y


def normed(given, made, size, stride, activation=nn.Identity, groups=1):
    convolution = nn.Conv2d(given, made, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(made), activation())


def mobile(batch, stem, blocks, top, activation, gate):
    layers, given = [normed(3, stem, 3, 2, activation)], stem
    for wide, made, *rest in blocks:
        layers.append(Inverted(given, wide, made, *rest, activation, gate))
        given = made
    layers += normed(given, top, 1, 1, activation), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(top, 1000))
    return model, {"input": torch.randn(batch, 3, 224, 224)}, zoo.HALF


def classifier(kind, batch, **sizes):
    config = transformers.AutoConfig.for_model(kind, num_labels=1000, **sizes)
    model = transformers.AutoModelForImageClassification.from_config(config)
    return model, {"pixel_values": torch.randn(batch, 3, 224, 224)}, zoo.HALF


EFFICIENTNET = [(32, 16, 3, 1, 8), (96, 24, 3, 2, 4), (144, 24, 3, 1, 6), (144, 40, 5, 2, 6)]
EFFICIENTNET += [(240, 80, 3, 2, 10), (480, 112, 5, 1, 20), (672, 192, 5, 2, 28)]
EFFICIENTNET += [(1152, 320, 3, 1, 48)]
MOBILENET = [(16, 16, 3, 1, 0), (64, 24, 3, 2, 0), (72, 40, 5, 2, 24), (240, 80, 3, 2, 0)]
MOBILENET += [(480, 112, 3, 1, 120), (672, 160, 5, 2, 168), (960, 160, 5, 1, 240)]

FEWER_LAYERS = {
    **{name: {"num_hidden_layers": 1} for name in ("bert_32x512", "bert_f32_8x128")},
    **{name: {"num_hidden_layers": 1} for name in ("llama_1x2048", "qwen3_1x512")},
    **{name: {"layers": 1} for name in ("whisper_encoder", "wav2vec2")},
    "modernbert_8x512": {"num_hidden_layers": 2},
    "t5_4x256": {"num_layers": 1},
    "unet_2": {},
}
MODELS = {name: partial(zoo.MODELS[name], **sizes) for name, sizes in FEWER_LAYERS.items()} | {
    # timm does not load without torchvision.
    "vit_64": partial(classifier, "vit", 64, num_hidden_layers=1),
    "resnet50_32": partial(classifier, "resnet", 32, depths=[1, 1, 1, 1]),
    "convnext_16": partial(classifier, "convnext", 16, depths=[1, 1, 1, 1]),
    "swin_8": partial(classifier, "swin", 8, depths=[2, 1, 1, 1]),
    "efficientnet_32": partial(mobile, 32, 32, EFFICIENTNET, 1280, nn.SiLU, nn.Sigmoid),
    "mobilenetv3_1": partial(mobile, 1, 16, MOBILENET, 960, nn.Hardswish, nn.Hardsigmoid),
}


def unfilled(x, dtype=None):
    dtype = dtype if dtype and x.is_floating_point() else x.dtype
    return torch.empty_strided(x.shape, x.stride(), dtype=dtype)


@pytest.fixture
def cliffs(monkeypatch):
    """Plans a function's regions in place of running them, and describes the marked kernels."""
    found = {}

    def observe(plan, derivation):
        for launch, group in zip(plan.launches, derivation.fused.groups, strict=True):
            if launch.kernel not in found:
                found[launch.kernel] = outlook(launch, group, H100), launch.config, group

    def run(self, inputs, sizes):
        passes.plan(self.model.graph({}), H100, observe=observe)
        return [
            torch.empty_strided(s.shape({}), s.dense_strides({}), dtype=TORCH_TYPES[s.dtype])
            for s in self.model.outputs.values()
        ]

    def of(function, *given, **named):
        with torch.no_grad(), collecting_seldom():
            compiled = torch.compile(function, backend=backend, options={"strict": True})
            compiled(*given, **named)
        assert found
        return "\n".join(
            f"{kernel.name}: {seen}\n    {config}\n    {str(group)[:600]}"
            for kernel, (seen, config, group) in found.items()
            if seen.is_cliff
        )

    monkeypatch.setattr(region.Region, "run", run)
    yield of
    torch.compiler.reset()


@pytest.mark.parametrize(
    "name", sweep(zoo.MODELS, quick=["bert_32x512", "llama_1x2048", "resnet50_32"])
)
def test_no_kernel_of_a_model_is_marked(cliffs, name):
    with torch.device("meta"):
        model, given, dtype = MODELS[name]()
    model = model.to(dtype).to_empty(device="cpu").eval()
    marked = cliffs(model, **{key: unfilled(x, dtype) for key, x in given.items()})
    assert not marked, marked


@pytest.mark.parametrize("name", zoo.OPERATIONS)
def test_no_kernel_of_an_operation_is_marked(cliffs, name):
    with torch.device("meta"):
        function, *given = zoo.OPERATIONS[name]()
    marked = cliffs(lambda *each: function(*each), *map(unfilled, given))
    assert not marked, marked
