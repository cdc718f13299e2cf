"""Resampling and transposed operators with seeded options, as generated code, by ONNX Runtime."""

import random

import numpy as np
import pytest

import fusewright as fw
from tests.support import oracle
from tests.support.onnx_runner import one_node


def normal(rng, *shape):
    return np.random.default_rng(rng.getrandbits(32)).standard_normal(shape, np.float32)


def integers(rng, count, low, high):
    return [rng.randint(low, high) for _ in range(count)]


def resize(rng):
    x, mode = normal(rng, 2, 3, *integers(rng, 2, 2, 9)), rng.choice(["nearest", "linear", "cubic"])
    ways = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    options = {"mode": mode, "coordinate_transformation_mode": rng.choice(ways)}
    if mode == "nearest":
        options["nearest_mode"] = rng.choice(["floor", "ceil", "round_prefer_floor"])
    elif mode == "cubic":
        options |= {
            "cubic_coeff_a": rng.choice([-0.5, -0.75]),
            "exclude_outside": rng.randint(0, 1),
        }
    if options["coordinate_transformation_mode"] == "align_corners" or rng.random() < 0.5:
        # ONNX Runtime's rounding can decide a tie, and does so least with powers of two.
        corners = options["coordinate_transformation_mode"] == "align_corners"
        sizes = [rng.choice([2, 4, 8, 16]) + corners for _ in "hw"]
        return one_node("Resize", x, None, None, np.int64([2, 3, *sizes]), **options)
    scales = [rng.choice([0.5, 2, 4] if mode == "nearest" else [0.6, 1.5, 3]) for _ in "hw"]
    return one_node("Resize", x, None, np.float32([1, 1, *scales]), **options)


def old_resize(rng):
    op, opset = rng.choice([("Upsample", 9), ("Resize", 10)])
    x, scales = (
        normal(rng, 1, 2, 3, 5),
        np.float32([1, 1, rng.choice([2, 4]), rng.choice([1, 2.5])]),
    )
    return one_node(op, x, scales, opset=opset, mode=rng.choice(["nearest", "linear"]))


def transposed_convolution(rng):
    rank, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2, 4])
    strides = integers(rng, rank, 1, 3)
    options = {"strides": strides, "dilations": integers(rng, rank, 1, 2), "group": groups}
    options["pads"] = integers(rng, 2 * rank, 0, 1)
    options["output_padding"] = [rng.randrange(each) for each in strides]
    x, w = (
        normal(rng, 2, 4, *integers(rng, rank, 3, 6)),
        normal(rng, 4, 3, *integers(rng, rank, 1, 4)),
    )
    return one_node("ConvTranspose", x, w, normal(rng, 3 * groups), **options)


def pool(rng):
    op, rank = rng.choice(["MaxPool", "AveragePool", "LpPool"]), rng.choice([1, 2, 3])
    options = {"kernel_shape": integers(rng, rank, 2, 3), "strides": integers(rng, rank, 1, 2)}
    options |= {"pads": integers(rng, 2 * rank, 0, 1), "ceil_mode": rng.randint(0, 1)}
    if op == "MaxPool":
        options |= {"outputs": 2, "dilations": integers(rng, rank, 1, 2)}
    return one_node(op, normal(rng, 2, 3, *integers(rng, rank, 5, 8)), **options)


def grid_sample(rng):
    options = {
        "mode": rng.choice(["linear", "nearest", "cubic"]),
        "padding_mode": rng.choice(["zeros", "border", "reflection"]),
        "align_corners": rng.randint(0, 1),
    }
    return one_node(
        "GridSample", normal(rng, 2, 3, 5, 7), normal(rng, 2, 4, 6, 2), fed=2, **options
    )


def roi_align(rng):
    corners = np.sort(abs(normal(rng, 3, 2, 2)) * 8, 1).reshape(3, 4)
    options = {"output_height": 2, "output_width": 3, "sampling_ratio": rng.randint(0, 2)}
    options["coordinate_transformation_mode"] = rng.choice(["half_pixel", "output_half_pixel"])
    inputs = normal(rng, 2, 3, 9, 8), corners, np.int64([1, 0, 1])
    return one_node("RoiAlign", *inputs, fed=3, spatial_scale=rng.choice([0.5, 1.0]), **options)


def fourier(rng):
    x = normal(rng, 2, rng.choice([7, 16, 60, 400]), rng.randint(1, 2))
    one_sided = x.shape[-1] == 1 and rng.random() < 0.5
    return one_node("DFT", x, opset=17, onesided=int(one_sided), inverse=int(not one_sided))


def short_time_fourier(rng):
    length, signal = rng.choice([16, 20, 64]), normal(rng, 2, 200, 1)
    return one_node("STFT", signal, np.int64(rng.randint(3, 9)), normal(rng, length), opset=17)


def determinant(rng):
    size = rng.choice([1, 3, 4, 5, 9])
    return one_node("Det", normal(rng, 3, size, size))


FAMILIES = [
    *(resize, old_resize, transposed_convolution, pool, grid_sample, roi_align),
    *(fourier, short_time_fourier, determinant),
]


@pytest.mark.each_once
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_seeded_options(family, target):
    for seed in range(2 if target.get("simulate") else 6):
        model, feeds = family(random.Random(seed))
        got = fw.compile(model, **target).run(feeds)
        assert oracle.mismatch(got, oracle.expected(model, feeds)) is None, seed


def test_a_steady_signal_s_faint_bins_keep_their_phase(target):
    window = np.hanning(21)[:20].astype(np.float32)
    signal = np.full((1, 60, 1), 0.0717, np.float32)
    model, feeds = one_node("STFT", signal, np.int64(5), window, opset=17)
    got = fw.compile(model, **target).run(feeds)["y0"][0, 0] @ [1, 1j]
    np.testing.assert_allclose(got, np.fft.rfft(signal[0, :20, 0] * window.astype("f8")), rtol=1e-5)
