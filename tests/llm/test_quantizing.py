"""`weights=`: what is quantised and how well, and the cache that keeps the result."""

import os
import shutil
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import save_file

from fusewright.core.dtypes import DType
from fusewright.core.system import array_cache, cache
from fusewright.errors import InputError
from fusewright.llm import quantizing
from fusewright.llm.checkpoint.files import list_file
from fusewright.llm.checkpoint.matrices import Dense, stacked
from fusewright.llm.folders import open_decoder
from fusewright.llm.quantizing import GROUP, quantized_matrix
from fusewright.llm.share import Share
from fusewright.target.chips import named_chip
from tests.llm.packed_matrices import weights_of
from tests.llm.stepping import decoded, engine_of
from tests.llm.tiny_checkpoints import edit, logits_of

CHIP = named_chip("sm_90")


def arrays_of(folder, weights="int4", **options):
    matrices = open_decoder(folder, CHIP, weights, **options).matrices
    return [array.tobytes() for matrix in matrices for array in matrix.arrays]


@pytest.fixture
def made(monkeypatch, tmp_path):
    """Has an entry for each matrix that is quantised, with a cache that starts empty."""
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "cache"))
    calls, filled = [], quantizing.filled
    monkeypatch.setattr(quantizing, "filled", lambda *given: calls.append(1) or filled(*given))
    return calls


@pytest.mark.parametrize(
    ("weights", "bits", "finer", "error"),
    [
        ("int4", 4, {"embed": 8}, 0.2),
        ("int8", 8, {}, 0.02),
        ("mixed", 5, dict.fromkeys(("embed", "k_proj", "v_proj", "down_proj"), 6), 0.08),
    ],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_quantised_weights_are_small_and_stay_close(
    checkpoint, device, weights, bits, finer, error
):
    """Its embedding is also its head, and is held once."""
    folder, model = checkpoint("llama")
    engine = engine_of(folder, device, weights=weights)
    assert engine.plans.decoder.weight_bytes == sum(
        weight.numel() * (next((n for part, n in finer.items() if part in name), bits) + 0.5) / 8
        for name, weight in model.named_parameters()
        if weight.ndim == 2
    )
    assert sum(load() for load in engine.plans.decoder.loads()) == engine.plans.decoder.weight_bytes
    ((_, (got,)),) = decoded(engine, [[218]], 1)
    (want,) = logits_of(model, [218])
    assert 0 < np.linalg.norm(got - want) < error * np.linalg.norm(want)


@pytest.mark.parametrize("bits", [4, 5, 6])
def test_the_chosen_scales_beat_plain_rounding_over_several_slabs(bits):
    values = np.random.default_rng(0).standard_normal((18000, GROUP)).astype(DType.BF16.numpy)
    values[5] = 0
    exact, got = values.astype(np.float32), weights_of(quantized_matrix(Dense(values), bits))
    steps = np.abs(exact).max(-1, keepdims=True) / (2 ** (bits - 1) - 1) + 1e-30
    plain = np.rint(exact / steps) * steps
    assert not got[5].any()
    for rows in (slice(None), slice(-100, None)):
        ratio = np.linalg.norm((got - exact)[rows]) / np.linalg.norm((plain - exact)[rows])
        assert ratio < (0.9 if bits == 4 else 0.96)


def test_experts_are_quantised_without_holding_their_floats(tmp_path):
    values = np.random.default_rng(0).standard_normal((3000, 1024), np.float32)
    save_file({"a": values, "b": values[::-1].copy()}, tmp_path / "floats")
    each = [Dense(tensor) for tensor in list_file(tmp_path / "floats").values()]
    alone, together = quantized_matrix(each[1], 4), quantized_matrix(stacked(each * 2), 4)
    want = alone.arrays
    tracemalloc.start()
    got, (_, peak) = together.arrays, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak - together.bytes < values.nbytes
    assert not any(array.ctypes.data % 64 for array in got)
    assert all(np.array_equal(ours[3], theirs) for ours, theirs in zip(got, want, strict=True))


def test_only_floats_are_quantised_and_no_router(checkpoint):
    folder = checkpoint("gpt_oss")[0]
    before, after = (open_decoder(folder, CHIP, each).model for each in (None, "int4"))
    assert (after.embedding.matrix.encoding.bits, after.head.matrix.encoding.bits) == (4, 8)
    ours, theirs = (model.layers[0].feed_forward.block for model in (after, before))
    assert ours.router.scores.matrix.form is Dense
    assert ours.experts.down.matrix.form == theirs.experts.down.matrix.form


def test_an_unknown_recipe_is_refused(checkpoint):
    with pytest.raises(InputError, match="int4, int8 or mixed"):
        open_decoder(checkpoint("llama")[0], CHIP, "int3")


def test_the_result_is_made_once_for_each_recipe_and_rank(copied, made):
    ways = [{}, {"weights": "mixed"}, {"share": Share(0, 2)}, {"share": Share(1, 2)}]
    first = [arrays_of(copied, **each) for each in ways]
    assert made and len({tuple(each) for each in first}) == len(ways)
    made.clear()
    assert [arrays_of(copied, **each) for each in ways] == first and not made


def test_adapters_share_the_result_unless_they_bring_whole_matrices(copied, made, tmp_path):
    def arrays_with(name, tensors):
        (folder := tmp_path / name).mkdir()
        edit(folder / "adapter_config.json", peft_type="LORA")
        save_file(tensors, folder / "adapter_model.safetensors")
        return set(arrays_of(copied, adapter=folder))

    plain, module = set(arrays_of(copied)), "base_model.model.model.layers.0.self_attn.q_proj"
    ones = np.ones((128, 128), np.float32)
    made.clear()
    assert plain < arrays_with("factors", {f"{module}.lora_{x}.weight": ones for x in "AB"})
    assert not made
    first, second = (arrays_with(f"whole{n}", {f"{module}.weight": n * ones}) for n in (1, 2))
    assert plain != first != second


def test_a_changed_checkpoint_takes_the_place_of_its_old_result(copied, made):
    first, entries = arrays_of(copied), sorted(cache.folder("weights").iterdir())
    for shard in copied.glob("*.safetensors"):
        before, data = shard.stat(), shard.read_bytes()
        shard.write_bytes(data[:-2000] + bytes(2000))
        os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    second = arrays_of(copied)
    assert sorted(cache.folder("weights").iterdir()) == entries
    shutil.rmtree(cache.folder("weights"))
    assert first != second == arrays_of(copied)


def test_a_damaged_entry_is_made_again(copied, made):
    want, entries = (
        arrays_of(copied),
        sorted(cache.folder("weights").iterdir(), key=os.path.getsize),
    )
    torn, flipped, empty, other, swapped = entries[:5]
    assert other.stat().st_size == swapped.stat().st_size
    torn.write_bytes(torn.read_bytes()[:-1])
    flipped.write_bytes((data := flipped.read_bytes())[:-1] + bytes([data[-1] ^ 1]))
    empty.write_bytes(b"")
    shutil.copy(other, swapped)
    made.clear()
    assert arrays_of(copied) == arrays_of(copied) == want and len(made) == 4


@pytest.mark.parametrize("obstacle", ["off", "a full disk", "a small limit"])
def test_a_cache_that_cannot_hold_the_result_only_costs_time(copied, made, monkeypatch, obstacle):
    want = arrays_of(copied)
    shutil.rmtree(folder := cache.folder("weights"))
    if obstacle == "off":
        monkeypatch.setenv("FUSEWRIGHT_CACHE", os.devnull)
    elif obstacle == "a full disk":
        monkeypatch.setattr(array_cache, "_SPARED_BYTES", shutil.disk_usage(copied).total)
    else:
        monkeypatch.setitem(cache.MOST_BYTES, "weights", sum(map(len, want)))
    assert arrays_of(copied) == want and not list(folder.glob("*"))
