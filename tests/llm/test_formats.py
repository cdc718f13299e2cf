"""Quantised checkpoints, against what their formats' own libraries dequantise them to."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.errors import ModelError, UnsupportedError
from fusewright.llm.checkpoint.files import list_tensors
from fusewright.llm.checkpoint.formats import fields, with_side_files
from fusewright.llm.checkpoint.matrices import Dense
from fusewright.llm.checkpoint.packed import PackedMatrix
from fusewright.llm.checkpoint.store import TensorStore
from fusewright.llm.families import outline, read_family
from tests.llm.packed_matrices import weights_of
from tests.llm.stepping import decoded, engine_of

FOLDER = Path(__file__).parent / "quantized"
NAMES = sorted(each.parent.name for each in FOLDER.glob("*/config.json"))
UP = "model.layers.0.mlp.up_proj"


def opened(name):
    """Its config, and its tensors."""
    config = json.loads((FOLDER / name / "config.json").read_text())
    tensors = {key: np.asarray(each) for key, each in list_tensors(FOLDER / name).items()}
    return with_side_files(FOLDER / name, config), tensors


def up_of(config, tensors):
    return TensorStore(tensors, config).matrix(f"{UP}.weight", 256, 64)


def error_of(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.parametrize("name", NAMES)
def test_every_matrix_stays_packed_and_has_its_librarys_weights(name):
    """Most libraries round what they dequantise to 16 bits."""
    (config, tensors), expected = opened(name), np.load(FOLDER / name / "expected.npz")
    store = TensorStore(tensors, config)
    keys = [each for each in expected if ":" in each]
    assert len(keys) >= 4
    for key in keys:
        tensor, columns = key.split(":")
        matrix = store.matrix(tensor, len(expected[key]), int(columns))
        assert matrix.bytes == sum(each.nbytes for each in matrix.arrays)
        assert matrix.bytes < 1.2 * np.prod(matrix.shape)
        got = weights_of(matrix) @ expected["probe"][: int(columns)]
        assert error_of(got, expected[key]) < (4e-3 if "compressed" in name else 1e-3), key
    read_family(config, store)  # which has no use for the scales of activations


def check_logits(name, target, tolerance, simulate=False):
    expected = np.load(FOLDER / name / "expected.npz")
    engine = engine_of(FOLDER / name, target, simulate)
    lengths = [1] if simulate else [1, len(expected["prompt"])]
    for length in lengths:
        ((_, logits),) = decoded(engine, [expected["prompt"][:length].tolist()], 1)
        assert error_of(logits[0], expected["logits"][length - 1]) < tolerance


@pytest.mark.parametrize("name", ["awq", "gptq_experts", "compressed_ints", "modelopt_nvfp4"])
def test_a_checkpoint_gives_the_logits_of_its_weights(name):
    check_logits(name, "cpu", 3e-3)


@pytest.mark.parametrize("name", ["gptq_act_order", "compressed_floats"])
def test_so_it_does_in_the_simulator(name):
    check_logits(name, "sm_90", 4e-2, simulate=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_so_it_does_on_a_gpu(name):
    check_logits(name, "cuda", 4e-2)


def test_symmetric_codes_need_no_table_of_zero_points_but_are_not_taken_on_trust():
    config, tensors = opened("gptq_experts")
    name = "model.layers.0.self_attn.q_proj"
    assert TensorStore(tensors, config).matrix(f"{name}.weight", 64, 64).sorted.encoding.zero == 8
    config, tensors = opened("gptq_v2_dynamic")
    want = weights_of(up_of(config, tensors))
    config["quantization_config"]["sym"] = True
    np.testing.assert_array_equal(weights_of(up_of(config, tensors)), want)


@pytest.mark.parametrize("bits", [4, 8])
def test_compressed_tensors_activation_order_and_unpacked_zero_points_of_older_versions(bits):
    rng, half = np.random.default_rng(0), 1 << bits - 1
    codes, zeros = (rng.integers(-half, half, (256, n), np.int8) for n in (64, 4))
    scales, groups = rng.random((256, 4), np.float32), rng.permutation(64).astype(np.int32) // 16
    unsigned = codes.view(np.uint8) + np.uint8(half)
    packed = (unsigned[:, ::2] | unsigned[:, 1::2] << 4).view(np.int32)
    own = {"_packed": packed} if bits == 4 else {"": codes}
    own |= {"_scale": scales, "_zero_point": zeros, "_g_idx": groups}
    weights = {"num_bits": bits, "group_size": 16, "symmetric": False, "actorder": "group"}
    options = {"format": "pack-quantized", "config_groups": {"a": {"weights": weights}}}
    tensors = {f"{UP}.weight{ending}": each for ending, each in own.items()}
    want = (codes.astype(np.float64) - zeros[:, groups]) * scales[:, groups]
    got = weights_of(up_of({"compression_config": options}, tensors))
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("method", "ending", "stored", "block"),
    [
        ("fbgemm_fp8", "_scale", (3, 40, 1), (1, 100)),
        ("fp8", "_scale", (3,), (40, 100)),
        ("fp8", "_scale_inv", (3, 2, 4), (32, 32)),
    ],
)
def test_fp8_experts_that_are_stacked_and_end_within_a_block(method, ending, stored, block):
    rng, name = np.random.default_rng(0), "model.experts.down_proj"
    codes = rng.standard_normal((3, 40, 100)).astype(DType.F8E4M3.numpy)
    scales = rng.random(stored, np.float32)
    options = {"quant_method": method, "weight_block_size": [32, 32]}
    config = {"text_config": {"quantization_config": options}}
    matrix = TensorStore({name: codes, name + ending: scales}, config).matrix(name, 3, 40, 100)
    spread = np.kron(np.reshape(scales, (*stored, 1, 1)[:3]), np.ones(block))[:, :40, :100]
    np.testing.assert_array_equal(weights_of(matrix), codes.astype(np.float64) * spread)


def test_words_are_rearranged_across_slabs():
    rng = np.random.default_rng(0)
    words, order = rng.integers(0, 1 << 32, (1096, 3), np.uint32), rng.permutation(1096)
    codes = fields.unpacked(words, 4).reshape(1096, 3, 8)[..., fields.AWQ_ORDER].reshape(1096, -1).T
    rows = fields.from_awq(words)
    np.testing.assert_array_equal(fields.unpacked(rows, 4), codes)
    moved = fields.transposed(fields.reordered(fields.transposed(rows), 4, order))
    np.testing.assert_array_equal(fields.unpacked(moved, 4), codes[:, order])


def _scheme(**weights):
    return {"config_groups": {"a": {"weights": weights}}}


_TRANSFORM = {"config_groups": {"a": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported, only awq"),
        ("awq", {"version": "GEMV"}, "awq with version = 'GEMV'"),
        ("awq", {"backend": "llm-awq"}, "backend = 'llm-awq'"),
        ("awq", {"bits": 8}, "bits = 8 is not supported, only 4"),
        ("gptq_experts", {"bits": 3}, "gptq with bits = 3"),
        ("gptq_experts", {"dynamic": {"mlp": {"bits": 3}}}, "bits = 3"),
        ("gptq_experts", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("gptq_experts", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq_experts", {"pack_dtype": "int16"}, "'int16'"),
        ("gptq_experts", {"rotation": "hadamard"}, "'hadamard'"),
        ("compressed_ints", _scheme(num_bits=4) | {"format": "marlin-24"}, "'marlin-24'"),
        ("compressed_ints", _scheme(num_bits=3), "num_bits = 3"),
        ("compressed_ints", _scheme(type="codebook"), "'codebook'"),
        ("compressed_ints", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("compressed_ints", {"transform_config": _TRANSFORM}, "location = 'input'"),
        ("fp8_blocks", {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ("fp8_blocks", {"expert_dtype": "fp4"}, "'fp4'"),
        ("modelopt_fp8", {"quant_algo": "NVFP4_AWQ"}, "'NVFP4_AWQ'"),
    ],
)
def test_a_variant_is_refused_by_name_from_the_config_alone(name, changes, named):
    config, _ = opened(name)
    config["quantization_config"] |= changes
    with pytest.raises(UnsupportedError, match=named):
        outline(config)


@pytest.mark.parametrize(
    ("name", "options", "changes", "error", "named"),
    [
        ("awq", None, {}, UnsupportedError, "qweight is not supported: it is of no format"),
        ("modelopt_fp8", None, {}, UnsupportedError, "weight_scale is not supported"),
        ("awq", {"group_size": 16}, {}, ModelError, r"scales is \[2, 256\], but .* \[4, 256\]"),
        ("awq", {"group_size": "x"}, {}, ModelError, "malformed option"),
        ("awq", {}, {"qzeros": None}, ModelError, "no tensor .*qzeros"),
        ("gptq_v2_dynamic", {"dynamic": None}, {}, ModelError, r"qweight is \[16, 256\]"),
        ("gptq_v2_dynamic", {}, {"g_idx": np.arange(64)}, UnsupportedError, "groups of 64"),
        ("modelopt_fp8", {}, {"weight_scale": None}, ModelError, "no tensor .*weight_scale"),
        ("modelopt_fp8", {}, {"pre_quant_scale": np.ones(64)}, UnsupportedError, "pre_quant"),
        ("compressed_ints", {}, {"weight_shape": np.array([256, 60])}, ModelError, r"\[256, 60\]"),
    ],
)
def test_tensors_that_its_config_does_not_explain_are_named(name, options, changes, error, named):
    config, tensors = opened(name)
    config["quantization_config"] = options is not None and config["quantization_config"] | options
    tensors |= {f"{UP}.{ending}": each for ending, each in changes.items()}
    tensors = {key: each for key, each in tensors.items() if each is not None}
    with pytest.raises(error, match=named):
        store = TensorStore(tensors, config)
        store.matrix(f"{UP}.weight", 256, 64)
        read_family(config, store)


def test_options_may_be_in_a_file_of_their_own_but_a_stale_one_does_not_count(tmp_path):
    config, tensors = opened("awq")
    older = {"w_bit": 4, "q_group_size": 32, "version": "GEMM", "zero_point": True}
    (tmp_path / "quant_config.json").write_text(json.dumps(older))
    assert isinstance(up_of(with_side_files(tmp_path, {}), tensors), PackedMatrix)
    shutil.copy(FOLDER / "modelopt_nvfp4" / "hf_quant_config.json", tmp_path)
    assert isinstance(up_of(with_side_files(tmp_path, config), tensors), PackedMatrix)
    floats = {f"{UP}.weight": np.zeros((256, 64), np.float32)}
    assert isinstance(up_of(with_side_files(tmp_path, {}), floats), Dense)
