"""Operators against eager, in strict mode. Each family is traced as one function."""

import math
from unittest.mock import Mock

import pytest
import torch
from torch.nn import functional as F

from fusewright import passes
from tests.torch_backend.support import assert_same, compiled

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def unary(x, y, ids):
    names = """abs neg relu sign erf sin cos tan exp expm1 exp2 sigmoid tanh sinh cosh atan asinh
        floor ceil round trunc frac square isnan isinf isfinite signbit logical_not"""
    positive = "log log1p log2 log10 sqrt rsqrt reciprocal"
    return [
        *(getattr(torch, name)(x) for name in names.split()),
        *(getattr(torch, name)(y.abs() + 0.5) for name in positive.split()),
        *(function(y.clamp(-0.9, 0.9)) for function in (torch.asin, torch.acos, torch.atanh)),
    ]


def activations(x, y, ids):
    plain = F.gelu, F.silu, F.mish, F.elu, F.selu, F.celu, F.softplus, F.softsign, F.logsigmoid
    clipped = F.hardtanh, F.hardswish, F.hardsigmoid, F.relu6, F.leaky_relu, F.glu
    return [
        *(each(x) for each in plain + clipped),
        F.gelu(x, approximate="tanh"),
        F.prelu(x, y[0, :, 0]),
    ]


def binary(x, y, ids):
    functions = torch.maximum, torch.minimum, torch.fmax, torch.atan2, torch.hypot, torch.copysign
    return [
        *(each(x, y[0]) for each in (*functions, torch.fmod, torch.eq, torch.lt, torch.ge)),
        *(torch.add(x, y, alpha=3), 2 - x, x / 3, x**2, 2**x, y.abs() ** 1.5, x * ids[0, 0]),
        *(torch.where(x > y, x, 0.25), x.clamp(min=y), x.lerp(y, 0.3), x.addcmul(x, y, value=2)),
        x.masked_fill(y > 0, -math.inf),
    ]


def integers(x, y, ids):
    a, b = ids * 5 - 7, ids.flip(0) * 2 - 3
    return [
        *(a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a / b, a * 0.5, a**2),
        *(a & b, a | 3, a ^ b, ~a, a << 2, a >> 1, (a > 0) + (b > 0), (a > 0).sum()),
        *(a.to(torch.int8) * 100, a.to(torch.uint8), (x * 4).to(torch.int32), x.bool(), a.float()),
    ]


def reductions(x, y, ids):
    return [
        *(x.sum(), x.sum((0, 2), keepdim=True), x.mean(-1), x.amax(1), x.amin((0, 1)), x.max()),
        *(x.prod(0), x.var(1), x.std(-1, correction=0), x.logsumexp(1), x.norm(dim=2), x.norm(1)),
        *(x.softmax(1), x.log_softmax(-1), (x > 1).any(1), (x > -1).all(-1), x.cumsum(2)),
        *(x.cumprod(0), x.logcumsumexp(1), F.normalize(x), F.cosine_similarity(x, y)),
    ]


def rankings(x, y, ids):
    distinct = (torch.arange(x.numel(), device=x.device) * 37 % x.numel()).to(x).view_as(x)
    return [
        *(distinct.argmax(), distinct.argmin(1), distinct.max(2), distinct.min(0, keepdim=True)),
        *(distinct.topk(3), distinct.topk(2, 1, largest=False), distinct.argsort(descending=True)),
        ids.sort(stable=True),
    ]


def views(x, y, ids):
    made = [
        *(x.permute(2, 0, 1).reshape(8, -1), x[1:, ::2, -3:], x[:, None, 2], x.flip(0, 2)),
        *(x.repeat(1, 2, 1), x.repeat_interleave(2, 1), x.roll((1, -2), (1, 2)), x.unfold(2, 3, 2)),
        *(torch.cat([x, y[:, :1], x[:, :0]], 1), torch.stack([x, y], -1), x.diagonal(1, 1, 2)),
        *(*x.split([3, 5], -1), *x.unbind(), x.tril(-1), x.triu(2), x[0, :1].expand(3, -1)),
        *(F.pad(x, (2, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")),
        *(F.pad(x, (-1, 2, 1, 0), value=3), F.pixel_shuffle(x.view(1, 4, 4, 6), 2)),
    ]
    return [each.contiguous() * 2 for each in made]


def indexing(x, y, ids):
    index, rows = ids[:, :, None].expand(2, 3, 8), ids[0]
    put = x.clone()
    put[:, rows, 1:3] = y[:, :3, :2]
    put[1, :, -1] = 7
    put[put > 1] = 0
    return [
        *(x[:, ids], x[ids % 2, :, ids], x[..., -1 - rows], x.index_select(2, rows), put),
        *(x.gather(1, index), F.embedding(ids, x[0]), F.one_hot(ids, 7), x.scatter(1, index, 2.0)),
        *(x.scatter_add(1, index, y), x.scatter_reduce(1, index, y, "amax", include_self=False)),
        *(x.scatter_reduce(1, index, y, "mean", include_self=own) for own in (False, True)),
        (x * 9).long().scatter_reduce(1, index, (y * 9).long(), "mean"),
        *(x.index_add(1, rows, y[:, :3]), x.masked_scatter(y > 0, y), x.take_along_dim(index, 1)),
    ]


def factories(x, y, ids):
    here = {"device": x.device}
    return [
        *(torch.arange(3, 20, 4, **here), torch.linspace(0, 1, 5, **here), torch.eye(3, 4, **here)),
        *(torch.full_like(x, 1.5), x.new_zeros(2, 0), torch.tensor([1.0, 2.0], **here) + ids[:, 0]),
    ]


def layers(x, w, ids):
    gain, bias = w[0, 0], w[0, 1]
    return [
        *(F.linear(x, w[0], gain[:6]), x @ w.mT, x @ gain, torch.einsum("bij,bkj->ik", x, w)),
        *(torch.baddbmm(gain[:6], x, w.mT, beta=0.5, alpha=2), torch.outer(gain, bias)),
        *(F.layer_norm(x, (8,), gain, bias), F.rms_norm(x, (8,), gain), F.instance_norm(x)),
        F.group_norm(x, 3, gain[:6], bias[:6]),
        F.batch_norm(x, bias[:6], gain[:6].abs() + 1, gain[:6], bias[:6]),
    ]


def attention(x, y, ids):
    q, k = x.view(1, 2, 6, 8), y.view(1, 2, 6, 8)
    attend = F.scaled_dot_product_attention
    return [
        *(
            attend(q, k, k),
            attend(q, k, k, is_causal=True),
            attend(q, k, q, y[0, :, :6], scale=0.2),
        ),
        attend(q, k, k, (y[0, :, :6] > 0) | torch.eye(6, dtype=torch.bool, device=x.device)),
        attend(q, k[:, :1], k[:, 1:], enable_gqa=True),
    ]


def windows(x, y, ids):
    image, filters = x[None], y.flatten()[:72].view(4, 2, 3, 3)
    return [
        *(F.conv2d(image, filters, y[0, 0, :4], 2, 1), F.conv1d(x, y[:, :, :3], dilation=2)),
        F.conv2d(image, filters[:, :1], groups=2, padding="same"),
        F.conv_transpose2d(image, filters.transpose(0, 1), None, 2, 1, 1),
        *(F.max_pool2d(image, 3, 2, 1, ceil_mode=True), F.max_pool1d(x, 2), F.unfold(image, 2)),
        *(F.avg_pool2d(image, 3, 2, 1, count_include_pad=False), F.adaptive_avg_pool2d(image, 4)),
    ]


def resampling(x, y, ids):
    image, grid = x[None].float(), y.float().view(1, 6, 8, 2) / 2
    return [
        *(F.interpolate(image, (9, 5), mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
        F.interpolate(image, scale_factor=2, mode="bilinear", align_corners=True),
        F.grid_sample(image, grid, align_corners=False),
    ]


ANY_FLOAT = [unary, activations, binary, reductions, rankings, indexing, layers, attention, windows]
CASES = [(family, dtype) for family in ANY_FLOAT for dtype in FLOATS]
CASES += [(family, torch.float32) for family in (integers, views, factories, resampling)]


@pytest.mark.parametrize(
    ("family", "dtype"), CASES, ids=lambda each: getattr(each, "__name__", str(each)[6:])
)
def test_a_family_matches_eager(family, dtype, device):
    x, y = torch.randn(2, 2, 6, 8).to(device, dtype)
    given = x.clone(), y.clone(), torch.tensor([[4, 0, 2], [1, 5, 1]], device=device)
    assert_same(compiled(family, fullgraph=True)(*given), family(*given))


def test_resampling_pools_and_sorts_take_run_time_extents(device, monkeypatch):
    def function(x):
        assigned = x.clone()
        assigned[:, 1:, 2:, ::2] = x[:, :2, :-2, ::2]
        return [
            *(F.interpolate(x, scale_factor=0.6), F.interpolate(x, (9, 5), mode="bilinear")),
            *(F.adaptive_avg_pool2d(x, (3, 2)), x.sort(3)[0], assigned / x.shape[3] ** 0.5),
        ]

    plan = Mock(wraps=passes.plan)
    monkeypatch.setattr(passes, "plan", plan)
    run = compiled(function, dynamic=True, fullgraph=True)
    for height, width in [(14, 18), (15, 21), (17, 16), (20, 19), (13, 23)]:
        x = torch.randn(2, 3, height, width, device=device)
        assert_same(run(x), function(x))
    assert plan.call_count == 2


def test_special_values_go_where_they_do_in_eager(device):
    def function(x):
        y = x[:, None]
        pairs = x.maximum(y), x.fmin(y), x.atan2(y), x.copysign(y), x.hypot(y), x / y, x == y
        return (
            *pairs,
            x.relu(),
            x.clamp(-1, 1),
            x.sign(),
            x.nan_to_num(0, 9, -9),
            x.max(),
            x.argmax(),
        )

    x = torch.tensor([0, -0.0, 1.5, -2, math.inf, -math.inf, math.nan], device=device)
    assert_same(compiled(function)(x), function(x))
