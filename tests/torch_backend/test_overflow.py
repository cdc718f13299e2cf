"""Overflows and zero divisors show as they do in eager mode."""

import pytest
import torch

from fusewright import FusewrightError
from tests.torch_backend.support import check, compiled

GUARDS = {
    "nan_to_num": torch.nan_to_num,
    "isinf": torch.isinf,
    "isfinite": lambda y: torch.isfinite(y * 0.01).all(),
    "scaled": lambda y: torch.nan_to_num(y.float() / 100, posinf=-1),
    "before a ranking": lambda y: torch.nan_to_num(y.softmax(-1)).topk(1).values,
    "after a ranking": lambda y: (y * 0.01).topk(1).values.isinf(),
    "after attention": lambda y: (y.softmax(-1) @ y.new_ones(2, 8)).isnan(),
    "within attention": lambda y: torch.nan_to_num(y.softmax(-1)) @ y.new_ones(2, 8),
    "T5's clamp": lambda y: y.clamp(max=torch.where(y.isinf().any(), 60000, 65504).half()),
}
DIVISIONS = {
    "floor": torch.floor_divide,
    "trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "remainder": torch.remainder,
}


@pytest.mark.parametrize("guard", GUARDS)
def test_a_guard_sees_a_float16_overflow(guard, device):
    x, w = (torch.full(shape, 40.0, device=device).half() for shape in [(2, 64), (64, 2)])
    x[1] = 1
    check(lambda x, w: GUARDS[guard](x @ w), x, w)


def test_a_maximum_before_a_product_is_no_softmax(device):
    def block(x, w):
        pooled = torch.max_pool2d(x, 2)
        return torch.nan_to_num(torch.conv2d(pooled, w), posinf=0) + pooled

    shapes = (1, 64, 8, 8), (64, 64, 1, 1)
    check(block, *(torch.full(shape, 40.0, device=device).half() for shape in shapes))


@pytest.mark.parametrize("division", DIVISIONS)
def test_an_integer_division_by_zero_raises(division):
    divide, a = compiled(DIVISIONS[division]), torch.arange(-5, 6)
    with pytest.raises(FusewrightError, match="divided by zero"):
        divide(a, a)
    assert divide(a, a * 2 + 1).tolist() == DIVISIONS[division](a, a * 2 + 1).tolist()
