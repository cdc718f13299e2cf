"""Results that are exact in eager mode are exact here, and lie in memory as they do there."""

import math

import pytest
import torch

from tests.torch_backend.support import check, compiled

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def assert_identical(function, device, *arguments, **options):
    """To eager mode on the CPU. The signs of zeros count."""
    got = compiled(function, fullgraph=True, **options)(*(each.to(device) for each in arguments))
    for place, (value, right) in enumerate(zip(got, function(*arguments), strict=True)):
        assert (value.dtype, repr(value.tolist())) == (right.dtype, repr(right.tolist())), place


def test_casts_to_float8_overflow_as_the_installed_pytorch_s_do(device):
    def function(x):
        made = [x.to(dtype) for dtype in FLOAT8] + [(x.float() * 2).to(FLOAT8[0])]
        made.append(torch.empty_like(x, dtype=FLOAT8[0]).copy_(x))
        return [each.float() for each in made]

    numbers = [1.5, 1.0625 + 2**-40, 241, 249, 464, 465, -1e3, 61441, math.inf, -math.inf, math.nan]
    assert_identical(function, device, torch.tensor(numbers, dtype=torch.float64))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8])
def test_integer_powers_are_exact_and_wrap(dtype, device):
    def function(x, y):
        return x[:, None] ** y, x**41, 31**y, (-1) ** y

    x = torch.tensor([0, 1, -1, 2, 3, -7, 2**53 + 1, 6**20 + 5]).to(dtype)
    y = torch.tensor([0, 1, 12, 39, 63, 64, -1, -2, 7**22, 5**27]).to(dtype)
    assert_identical(function, device, x, y)


@pytest.mark.parametrize(
    ("dtype", "twos", "tens"),
    [
        (torch.float64, range(-1074, 1024), range(-307, 309)),
        (torch.float32, range(-149, 128), range(-37, 39)),
        (torch.float16, range(-24, 16), range(5)),
    ],
)
def test_exact_powers_and_their_logarithms(dtype, twos, tens, device):
    def tensor(numbers):
        return torch.tensor([*numbers], dtype=torch.float64).to(dtype).to(device)

    n, two = tensor(twos), tensor(2.0**n for n in twos)
    k, ten = tensor(tens), tensor(float(f"1e{k}") for k in tens)
    got = compiled(lambda: (two.log2(), ten.log10(), n.exp2(), 10**k))()
    assert all(map(torch.equal, got[:3], (n, k, two)))
    is_exact = (k >= 0) & (k <= (22 if dtype is torch.float64 else 10))
    assert torch.equal(got[3][is_exact], ten[is_exact])


def test_logarithms_of_what_has_none(device):
    x = torch.tensor([0, -0.0, -1, -1e-40, 1, math.inf, -math.inf, math.nan])
    assert_identical(lambda x: (x.log2(), x.log10()), device, x)


def test_ranges_of_integers_truncate_their_arguments(device):
    def function(x):
        ranges = [
            torch.arange(*limits, dtype=dtype, device=x.device)
            for limits in [(0, 5, 1.5), (-2.5, 3, 1.7), (5, 0, -1.5)]
            for dtype in (torch.int64, torch.int32)
        ]
        ends = [(0.5, 9.7, 11), (100, 0, 8), (3.5, 4, 1)]
        spaced = [torch.linspace(*each, dtype=torch.int64, device=x.device) for each in ends]
        return [each + x for each in ranges + spaced]

    assert_identical(function, device, torch.tensor(0))


def test_zeros_have_eager_s_signs_and_remainders_its_divisors(device):
    def function(x):
        y = x[2:, None]
        return x.sign(), x[:2].asinh(), x // y, x % y, (x.half() + 9).fmod(0.1)

    assert_identical(function, device, torch.tensor([0, -0.0, 3, -0.5, -6]))


def test_a_product_times_zero_is_not_read():
    x = torch.tensor([[math.nan, 1], [2, 3]])
    assert_identical(lambda x: [torch.addmm(x[1], x, x, alpha=0)], "cpu", x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_gaps_between_elements_are_kept(dynamic, device):
    def function(x):
        rows = x.shape[0]
        filled = torch.empty_strided((rows, 3), (8, 1), device=x.device)
        filled[:] = x * 3
        changed = x.new_empty_strided(x.shape, (2, 3 * rows)).zero_()
        changed += x
        changed.t().relu_()
        return filled, changed[1:], changed[0], filled.as_strided((2, 3), (16, 1)) + 1

    check(function, torch.randn(4, 3, device=device), dynamic=dynamic)


def test_a_log_sum_exp_keeps_infinities_and_takes_any_input(device):
    def function(x):
        whole = x[0].nan_to_num(0, 0, 0).long()
        return (
            *(x.logsumexp(1), x.logsumexp((0, 1), keepdim=True), x[0, 0].logsumexp(0)),
            *(x[:, :0].logsumexp(1), whole[:1].logsumexp(0), x.half().logsumexp(1)),
        )

    inf = math.inf
    x = torch.tensor([[3, -inf], [-inf, -inf], [inf, 1], [math.nan, 0], [1e4, -1e4]])
    assert_identical(function, device, x)
