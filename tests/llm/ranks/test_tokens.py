"""Several ranks compute what one does, and each holds only its part."""

import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright.llm.folders import open_decoder
from fusewright.llm.share import Share
from fusewright.target.chips import host_cpu
from tests.llm.ranks.threaded import SMALL, results
from tests.llm.tiny_checkpoints import logits_of

PROMPT = list(range(5, 257, 20))  # from every rank's part of the embedding


@pytest.mark.parametrize(("name", "count"), [("gpt_oss", 2), ("llama", 3)])
def test_ranks_give_transformers_logprobs(checkpoint, name, count):
    """The Llama's third rank shares a KV head, and has a part of another size of all else."""
    folder, model = checkpoint(name)

    def program(_):
        generator = fw.Generator(folder, "cpu", **SMALL)
        return generator.generate([PROMPT], max_tokens=8, logprobs=20, ignore_eos=True)[0]

    first, *others = results(count, program)
    assert all((x.tokens, x.logprobs) == (first.tokens, first.logprobs) for x in others)
    want = torch.tensor(logits_of(model, PROMPT + first.tokens[:-1])[-8:]).log_softmax(-1).numpy()
    assert first.tokens == want.argmax(-1).tolist()
    for row, step in zip(want, first.logprobs, strict=True):
        got = {each.token: each.logprob for each in step.top}
        np.testing.assert_allclose([*got.values()], row[[*got]], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "granite_moe"])
def test_a_rank_loads_only_its_part(checkpoint, name):
    whole, *halves = (
        open_decoder(checkpoint(name)[0], host_cpu(), share=share)
        for share in (None, Share(0, 2, True), Share(1, 2, True))
    )
    for half in halves:
        assert sum(load() for load in half.loads()) < 0.52 * whole.weight_bytes
        assert {pool: 2 * size for pool, size in half.token_bytes.items()} == whole.token_bytes


@pytest.mark.parametrize(("vocabulary", "count"), [(257, 3), (151936, 8), (50257, 6), (1152, 3)])
def test_the_ranks_tokens_make_up_the_vocabulary(vocabulary, count):
    parts = [Share(rank, count).tokens(vocabulary) for rank in range(count)]
    assert [token for part in parts for token in part] == list(range(vocabulary))
    assert len({len(part) for part in parts[:-1]}) == 1 and 0 < len(parts[-1]) <= len(parts[0])
