"""The steps on GPUs that are not here: their code, their results, and what the driver is asked."""

import functools
import importlib
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import fusewright as fw
from fusewright.core.dtypes import DType
from fusewright.llm import sizes
from fusewright.llm.checkpoint.decoder import Checkpoint
from fusewright.llm.checkpoint.store import TensorStore
from fusewright.llm.families import read_family
from fusewright.llm.graphs import StepJob
from fusewright.llm.plans import Plans
from fusewright.runtime.cuda import driver
from fusewright.runtime.targets import find_target
from fusewright.session.compiler import Compiler
from fusewright.target.amd.chips import ARCHITECTURES
from tests.llm.stepping import check, engine_of, untied
from tests.llm.tiny_checkpoints import END, WINDOW, edit
from tests.support import amd_code
from tests.support.sweeps import sweep

PROMPT = np.random.default_rng(0).integers(END, size=60).tolist()
STEPS = [StepJob("decode", 1), StepJob("decode", 8), StepJob("decode", 64), StepJob("prompt", 32)]


def at_real_widths(model, **changes):
    """Compiles the steps of a model of the benchmarks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
        shapes = importlib.import_module("generate_checkpoints")
    config, tensors = getattr(shapes, model) | changes, {}
    for shard in shapes.shards(config):
        for name, (shape, block) in shard.items():
            tensors[name] = np.zeros(shape, block.dtype)  # which take no memory
            tensors[name].reshape(-1)[:4096] = block[: min(tensors[name].size, 4096)]
    decoder = Checkpoint(read_family(config, TensorStore(tensors, config)), DType.BF16)

    @functools.cache
    def compiled(chip, job):
        target = find_target(chip)
        model = sizes.tuning_for(target.chip), decoder.token_bytes, decoder.context
        return Plans(decoder, sizes.by_default(*model, 512, 1 << 34), Compiler(target)).compile(job)

    return compiled


@pytest.fixture(scope="module")
def gpt_oss_20b():
    """A layer of each kind, and one more since a prompt step leaves most of the last out."""
    return at_real_widths("GPT_OSS", num_hidden_layers=3)


def launches_of_a_layer(compiled):
    names = [each.kernel.name for each in compiled.plan.launches]
    *_, before, last = (n for n, name in enumerate(names) if name.startswith("attention"))
    return last - before


def name_of(job):
    return f"{job.kind} {job.blocks}"


@pytest.mark.parametrize(
    ("chip", "job"),
    sweep(
        [*product(ARCHITECTURES, [*STEPS, StepJob("decode", 4), StepJob("sample", 64)])],
        quick=[("gfx1100", STEPS[0]), ("gfx942", STEPS[1])],
    ),
    ids=lambda each: name_of(each) if isinstance(each, StepJob) else each,
)
def test_no_kernel_spills_on_an_amd_chip(gpt_oss_20b, chip, job):
    used = {k.name: amd_code.resources(c.binary) for k, c in gpt_oss_20b(chip, job).code.items()}
    assert not {name: each for name, each in used.items() if each.spills or each.scratch}


@pytest.mark.parametrize("job", STEPS, ids=name_of)
def test_attention_over_pages_is_one_launch_with_no_temporary(gpt_oss_20b, job):
    compiled = gpt_oss_20b("sm_90", job)
    names = [each.kernel.name for each in compiled.plan.launches]
    assert sum(name.startswith("attention") for name in names) == (2 if job.kind == "prompt" else 3)
    assert compiled.arena.bytes < (1 << 28 if job.kind == "prompt" else 1 << 25)


@pytest.mark.parametrize("job", STEPS, ids=name_of)
def test_pages_keep_tma(gpt_oss_20b, job):
    for kernel, code in gpt_oss_20b("sm_90", job).code.items():
        assert not kernel.name.startswith("attention") or "cp.async.bulk.tensor" in code.assembly


def test_decoding_attention_knows_its_first_pages_before_its_wait_ends(gpt_oss_20b):
    for kernel, code in gpt_oss_20b("sm_90", StepJob("decode", 1)).code.items():
        if kernel.name.startswith("attention"):
            start = code.assembly.partition("griddepcontrol.wait")[2].partition("wgmma")[0]
            assert code.assembly.index("launch_dependents") < code.assembly.index("cp.async.bulk")
            assert "cp.async.bulk.tensor" in start and "ld.global" not in start


@pytest.mark.parametrize(("sequences", "launches"), [(1, 7), (8, 11), (64, 12)])
def test_a_decoding_layer_has_few_launches(gpt_oss_20b, sequences, launches):
    assert launches_of_a_layer(gpt_oss_20b("sm_90", StepJob("decode", sequences))) <= launches


@pytest.mark.parametrize(("sequences", "launches"), [(1, 6), (8, 8)])
def test_the_norms_of_queries_and_keys_share_a_launch(sequences, launches):
    compiled = at_real_widths("QWEN3", num_hidden_layers=2, vocab_size=4096)
    assert launches_of_a_layer(compiled("sm_90", StepJob("decode", sequences))) <= launches


def test_a_residual_that_norms_add_to_is_stored_so_that_layers_repeat():
    def kernels(layers):
        compiled = at_real_widths("GEMMA3", num_hidden_layers=layers, vocab_size=4096)
        return {each.kernel for each in compiled("sm_90", StepJob("decode", 1)).plan.launches}

    assert len(kernels(3)) == len(kernels(5))


def test_sampling_is_five_launches(gpt_oss_20b):
    assert len(gpt_oss_20b("sm_90", StepJob("sample", 64)).plan.launches) <= 5


@pytest.mark.parametrize("chip", sweep(ARCHITECTURES, quick=["gfx950", "gfx1201"]))
def test_the_steps_are_right_in_the_simulator(checkpoint, chip):
    folder, model = checkpoint("gpt_oss")
    prompts = [untied(model, PROMPT, length) for length in (WINDOW + 6, 3)]
    engine = engine_of(folder, chip, simulate=True, sequences=2, prompts=(2,))
    check(engine, model, prompts, 3, DType.BF16.numpy)


def test_a_gpu_s_own_pages_are_right_in_the_simulator(checkpoint, tmp_path):
    """One text goes on into a new page, and another shares its first page."""
    folder, model = checkpoint("gpt_oss")
    folder = shutil.copytree(folder, tmp_path / "copy")
    edit(folder / "config.json", max_position_embeddings=1024)
    text = untied(model, np.random.default_rng(1).integers(END, size=150).tolist(), 127)
    engine = engine_of(folder, "sm_90", simulate=True, tokens=1024, sequences=2, prompts=(4,))
    check(engine, model, [text, text[:64] + untied(model, PROMPT, 20)], 3, DType.BF16.numpy)


def test_a_gpu_is_kept_ahead_and_told_nothing_in_a_steady_step(checkpoint, monkeypatch):
    api = pytest.importorskip("tests.runtime.stand_in_driver").StandInDriver()
    monkeypatch.setattr(driver, "first_gpu", functools.cache(lambda: driver.CudaGpu(api)))
    load = Plans._load

    def announced(plans, job, compiled):
        api.kernels |= {code.binary: kernel for kernel, code in compiled.code.items()}
        load(plans, job, compiled)

    monkeypatch.setattr(Plans, "_load", announced)
    folder, options = checkpoint("llama")[0], {"chat": False, "max_tokens": 8}
    reply = fw.Generator(folder, "cuda", max_sequences=1).stream("ab", **options)
    text, before = next(reply), api.calls.copy()
    text += next(reply) + next(reply)
    asked = api.calls - before
    assert len(api.queue) > api.done and asked.pop("cuGraphLaunch") >= 4
    assert asked.pop("_copy") == asked["cuEventRecord"] <= 6  # the tokens, on their way back
    assert set(asked) <= {"cuEventRecord", "cuEventSynchronize", "cuStreamIsCapturing"}
    want = "".join(fw.Generator(folder, "cpu", max_sequences=1).stream("ab", **options))
    assert text + "".join(reply) == want
