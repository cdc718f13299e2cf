"""What a call promises, whatever the operators: memory, sizes, gradients and refusals."""

import re
import tomllib
import warnings
from importlib.metadata import EntryPoint
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from fusewright import FusewrightError, passes
from fusewright.plan import tuning
from fusewright.torch_backend import backend
from tests.torch_backend.support import assert_same, check, compiled, watch_regions

pytestmark = pytest.mark.filterwarnings("error:fusewright")


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["torch_dynamo_backends"]["fusewright"]
    assert EntryPoint("fusewright", value, "torch_dynamo_backends").load() is backend


def test_weights_that_change_are_never_stale(device):
    model, x = nn.Linear(8, 8).to(device), torch.randn(3, 8, device=device)
    function = compiled(model)
    changes = [
        lambda: None,
        lambda: model.weight.mul_(2),
        lambda: model.weight.data.add_(1),
        lambda: model.load_state_dict(nn.Linear(8, 8).state_dict()),
        lambda: setattr(model.weight, "data", torch.randn(8, 8, device=device)),
        lambda: setattr(model.weight, "data", model.weight.data.t()),
        lambda: setattr(model, "bias", nn.Parameter(torch.randn(8, device=device))),
    ]
    results = []
    for change in changes:
        change()
        results.append((function(x), model(x)))
    assert_same(*zip(*results, strict=True))  # and no call overwrote an earlier result


def test_a_region_trusts_no_guard_of_dynamo_s(device, monkeypatch):
    """Some versions skip a weight's guards as long as its module has the same attributes."""
    regions, (x, w) = watch_regions(monkeypatch), torch.randn(2, 4, 4, device=device)
    compiled(torch.mm)(x, w)
    (region,) = regions
    for each in (w, w.t(), w.t(), w):
        assert_same(region.run([x, each], ()), [x @ each])
    for each in (w[:2], w.double()):
        with pytest.raises(FusewrightError, match=r"float32\[4, 4\].*compiler.reset"):
            region.run([x, each], ())


def test_strided_inputs_are_read_where_they_lie(device):
    base = torch.randn(6, 8, 10, device=device)
    views = base.permute(2, 0, 1), base[1:, ::2, 4:9], base[0, 0].expand(3, 10), base[..., 1]
    function = compiled(lambda *given: [(x + 1, x.sum(-1)) for x in given])
    assert_same(function(*views), [(x + 1, x.sum(-1)) for x in views])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*views[:3], views[3])
    copies = sum(event.name == "aten::copy_" for event in profile.events())
    assert copies == (device == "cuda")  # the last one's address is not a multiple of 16


def test_mutated_inputs_and_aliases_are_as_in_eager(device):
    def function(x, y, cache, at):
        x.mul_(2)[1].add_(y[0])
        cache[:, at] = y[:2, :2]
        z = y + 1
        return x, x.t()[1:], y[2], z, z[1], y.clone()

    def outcome(run):
        torch.manual_seed(0)
        x, y, cache = (torch.randn(3 - (n == 2), 4, device=device) for n in range(3))
        results = run(x, y, cache, torch.tensor([3, 0], device=device))
        for number, each in enumerate(results):
            each.add_(number)
        return results, x, y, cache, results[0] is x

    assert_same(outcome(compiled(function)), outcome(function))


def test_inputs_that_overlap_see_each_other_s_writes():
    def function(a, b):
        return a.add_(1) + b

    ours, theirs = torch.arange(8.0), torch.arange(8.0)
    assert_same(compiled(function)(ours[:6], ours[2:]), function(theirs[:6], theirs[2:]))
    assert_same(ours, theirs)


def test_outputs_have_eager_s_strides(device):
    image = torch.randn(2, 4, 5, 6, device=device).contiguous(memory_format=torch.channels_last)
    weight = torch.randn(4, 4, 3, 3, device=device)

    def function(x, w):
        return torch.conv2d(x, w), x.transpose(0, 3).exp(), x.flip(2), x.contiguous(), x.tril()

    check(function, image, weight)


def test_sizes_that_vary_share_one_program(device, plans, monkeypatch):
    def function(x, w, count):
        y = (x.transpose(0, 1) @ w).softmax(0)
        steps = torch.arange(x.shape[1], device=x.device) + count
        return y.reshape(-1, 8) / x.shape[0], steps, x[:, 1:].mean(1), x.shape[0] * 2

    regions, run = watch_regions(monkeypatch), compiled(function, dynamic=True)
    w = torch.randn(8, 8, device=device)
    torch._dynamo.mark_static(w)
    for batch, length, count in [(2, 5, 7), (3, 9, 4), (4, 6, 11), (7, 40, 300), (3, 4, 2)]:
        x = torch.randn(batch, length, 8, device=device)
        assert_same(run(x, w, count), function(x, w, count))
    assert len(regions) == 1 and len(plans) == 2


def test_a_number_that_is_in_no_shape_is_a_scalar_of_the_run(plans, monkeypatch):
    def function(x, shift):
        return x + shift

    regions, run, x = watch_regions(monkeypatch), compiled(function, dynamic=True), torch.randn(8)
    torch._dynamo.mark_static(x)
    for shift in (3, 4, -5, -6, 7, -8, 100, -100):
        assert_same(run(x, shift), function(x, shift))
    assert len(regions) == 1
    assert len(plans) == 3  # for the first number, and then for each sign
    assert all(len(each.inputs) == 1 for each in plans)


def test_strides_and_numbers_may_vary_too(device):
    def function(x, shift, scale):
        return x * scale + shift

    run = compiled(function, dynamic=True)
    for rows, shift, scale in [(4, 3, 0.5), (5, -2, 1.5), (6, 0, 2.5), (7, 9, 3.5)]:
        x = torch.randn(rows, 2 * rows + 8, device=device)[:, ::2][:, :3]
        assert_same(run(x, shift, scale), function(x, shift, scale))


def with_foreign_operators(x):
    return (
        torch.linalg.inv(x @ x.t() + 9).t().relu()
        + torch.lgamma(x * x + 1).sum()
        + x.lgamma()[0, 0]
    )


def test_what_cannot_be_compiled_stays_in_pytorch_with_one_warning(device, monkeypatch):
    regions, function = watch_regions(monkeypatch), compiled(with_foreign_operators, strict=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (3, 3, 4):
            x = torch.rand(rows, 8, device=device) + 3 * torch.eye(rows, 8, device=device)
            assert_same(function(x), with_foreign_operators(x))
    (message,) = (str(each.message) for each in caught if "fusewright" in str(each.message))
    assert re.search(r"leaves in PyTorch: aten.linalg_inv_ex, .*aten.lgamma$", message)
    assert sum(node.name == "mm" for region in regions for node in region.model.nodes) == 2


def test_strict_makes_that_an_error():
    with pytest.raises(FusewrightError, match=r"cannot compile aten.linalg_inv_ex.*'strict'"):
        compiled(with_foreign_operators)(torch.rand(3, 8))


def test_a_size_that_depends_on_data_reaches_the_next_region():
    def function(x):
        return (x[x > 0] * 2).softmax(0)

    run = compiled(function, strict=False, fullgraph=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        with pytest.warns(match="aten.index .indexing by a mask"):
            run(torch.randn(20))
        for x in (torch.randn(20), -torch.ones(20), torch.ones(20)):
            assert_same(run(x), function(x))


def test_a_region_that_fails_to_compile_is_named_and_still_right(monkeypatch):
    def fail(*_):
        raise RuntimeError("no plan")

    monkeypatch.setattr(passes, "plan", fail)
    with pytest.warns(match=r"a region of aten.exp.*no plan"):
        check(lambda x: x.exp() + torch.tensor([1.0, 2.0]), torch.randn(2), strict=False)
    with pytest.raises(FusewrightError, match="no plan"):
        check(lambda x: x.exp(), torch.randn(2))


def test_random_numbers_are_pytorch_s_own():
    def function(x):
        return nn.functional.dropout(x + torch.rand(40), 0.5) * 2

    with pytest.warns(match="aten.rand"):
        run = compiled(function, strict=False)
        assert not torch.equal(run(torch.ones(40)), run(torch.ones(40)))


def test_gradients_are_kept_with_a_warning_or_refused():
    model, x = nn.Linear(4, 2), torch.randn(3, 4)
    function = compiled(model, strict=False)
    function(x)
    with torch.enable_grad():
        with pytest.warns(match="needs gradients"):
            function(x).sum().backward()
        assert_same(model.weight.grad, x.sum(0).expand(2, 4).contiguous())
        with pytest.raises(FusewrightError, match=r"needs gradients.*no_grad"):
            compiled(lambda x: model(x))(x)
        check(lambda x: model(x).detach(), x)
    with torch.inference_mode():
        check(lambda x: model(x) + 1, x)


def test_autocast_is_followed(device):
    with torch.autocast(device, torch.bfloat16):
        model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)).to(device)
        check(model, torch.randn(3, 8, device=device))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"options": {"stict": True}}, "no option 'stict'"),
        ({"options": {"tune": 1}}, "'tune' must be True or False"),
        ({"mode": "fastest"}, "no mode 'fastest', only .*'max-autotune'"),
    ],
)
def test_unknown_settings_are_refused(given, words):
    with pytest.raises(FusewrightError, match=words):
        torch.compile(lambda x: x + 1, backend=backend, **given)(torch.ones(1))


@pytest.mark.parametrize(
    ("given", "tunes"),
    [
        ({"mode": "reduce-overhead"}, False),  # which transformers passes
        ({"mode": "max-autotune"}, True),
        ({"options": {"tune": True}}, True),
    ],
)
def test_a_mode_or_an_option_asks_for_tuning(given, tunes, device, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "_MOST_TRIED", 2)
    x, tuner = torch.randn(128, 128, device=device), Mock(wraps=tuning.tune)
    monkeypatch.setattr(tuning, "tune", tuner)
    assert_same(torch.compile(lambda x: x @ x, backend=backend, **given)(x), x @ x)
    assert tuner.called == tunes


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="this PyTorch has no CUDA")
def test_a_program_may_span_the_host_and_the_gpu():
    def function(x, scale, host):
        steps = torch.arange(4).to(x.device)
        return (x * (scale + 1) + steps + (host * 2).cuda()).cpu() + 1

    check(function, torch.randn(4, device="cuda"), torch.tensor(2.0), torch.randn(4))
