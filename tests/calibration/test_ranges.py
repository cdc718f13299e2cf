"""The three methods, and the samples that they read."""

import weakref

import numpy as np
import pytest

import fusewright as fw
from fusewright.errors import InputError
from tests.calibration import qdq
from tests.calibration.qdq import normal, quantized
from tests.models.building import parsed

VALUES = np.random.default_rng(0).laplace(0.5, 1, (20000, 8)).astype(np.float32)


def range_of(values, dtype="int8", **options):
    samples = ({"x": each} for each in np.split(values, [5000, 5001, 5001, 12000]))
    scale, *zero = qdq.scalings(quantized(qdq.dense(), samples, dtype, **options))["x"]
    return (-zero[0] * scale, (255 - zero[0]) * scale) if zero else (-448 * scale, 448 * scale)


def test_max_holds_every_sample_whatever_its_size():
    step = float(np.ptp(VALUES)) / 255
    expected = pytest.approx((VALUES.min(), VALUES.max()), abs=step / 2)
    assert range_of(VALUES, method="max") == expected


@pytest.mark.parametrize("outlier", [0, 500])
def test_a_percentile_is_that_of_all_samples(outlier):
    values = VALUES.copy()
    values[0, 0] = outlier
    expected = pytest.approx(np.percentile(values, [0.05, 99.95]), rel=0.06)
    assert range_of(values, method="percentile", percentile=99.9) == expected


def test_a_percentile_does_not_clip_away_a_sparse_tensor():
    values = np.zeros_like(VALUES)
    values[7, 7] = 3
    assert range_of(values, method="percentile", percentile=99) == pytest.approx((0, 3))


def test_a_percentile_drops_a_lone_value_of_the_other_sign():
    values = abs(VALUES)
    values[7, 7] = -500
    assert range_of(values, method="percentile", percentile=99.9)[0] == 0


def test_mse_is_near_the_least_error_that_any_range_has():
    def error(low, high):
        step = (high - low) / 255
        return np.square(np.rint(VALUES.clip(low, high) / step) * step - VALUES).mean()

    shares = np.linspace(0.6, 1, 9)
    least = min(error(VALUES.min() * a, VALUES.max() * b) for a in shares for b in shares)
    assert error(*range_of(VALUES, method="mse")) < 1.03 * least < error(VALUES.min(), VALUES.max())


def test_mse_clips_little_for_fp8_which_gains_nothing_by_it():
    assert range_of(VALUES, "fp8", method="mse")[1] > 0.9 * abs(VALUES).max()


def test_samples_are_not_kept():
    alive = []

    def samples():
        for seed in range(6):
            assert sum(each() is not None for each in alive) <= 1
            alive.append(weakref.ref(array := normal(32, 8, seed=seed)))
            yield {"x": array}

    quantized(qdq.dense(), samples(), method="mse")
    assert len(alive) == 6


GOOD = {"x": normal(32, 8)}


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([GOOD, {"xx": GOOD["x"]}], {}, "sample 1: the model has no input 'xx'; did you mean 'x'"),
        ([GOOD, {}], {}, "sample 1: missing input: 'x'"),
        ([{"x": normal(8)}], {}, "sample 0: input 'x' must have shape"),
        ([{"x": np.zeros((2, 8))}], {}, "sample 0: input 'x' must be float32, not float64"),
        ([{"x": GOOD["x"] * np.nan}], {}, "sample 0: input 'x' has NaN or infinity"),
        (
            [{"x": abs(GOOD["x"]) * -np.inf}],
            {},
            "sample 0: it makes the tensor 'x' NaN or infinite",
        ),
        ([GOOD["x"]], {}, "sample 0: feeds are a dict by input name"),
        (GOOD, {}, "samples are a list or an iterator of feeds"),
        ([], {}, "there are no samples"),
        ([{"x": normal(0, 8)}], {}, "no sample gives any layer a value"),
        ([GOOD], {"dtype": "int4"}, "dtype is one of 'int8', 'fp8', not 'int4'"),
        ([GOOD], {"method": "entropy"}, "method is one of 'max', 'percentile', 'mse'"),
        ([GOOD], {"percentile": 0.999}, "percentile is from 50 to 100"),
        ([GOOD], {"method": "max", "percentile": 99}, "percentile goes with the method"),
        ([GOOD], {"skip": ["fc1"]}, "no node 'fc1' to skip; did you mean 'fc'"),
        ([GOOD], {"skip": "*"}, "every layer is skipped"),
    ],
)
def test_what_does_not_fit_is_refused(samples, options, message):
    with pytest.raises(InputError, match=message):
        fw.quantize(qdq.dense(), samples, target="cpu", **options)


def test_a_nan_that_the_model_makes_names_the_sample_and_the_layer():
    text = "(float[n,8] x) => (float[n,4] y) { root = Sqrt(x) [fc] y = MatMul(root, w) }"
    samples = iter([{"x": abs(GOOD["x"])}, GOOD])
    with pytest.raises(InputError, match=r"sample 1: .* 'root' NaN .* skip the layer 'fc'"):
        fw.quantize(parsed(text, w=normal(8, 4)), samples, target="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["max", "percentile", "mse"])
def test_a_gpu_finds_the_ranges_that_the_cpu_does(method):
    samples = [{"x": normal(n, 3, 8, 8)} for n in (64, 9, 300)]
    ours, theirs = (
        qdq.scalings(fw.quantize(qdq.residual_network(), samples, method=method, target=target))
        for target in ("cpu", "auto")
    )
    assert [x[0] for x in theirs.values()] == pytest.approx([x[0] for x in ours.values()], 0.05)
