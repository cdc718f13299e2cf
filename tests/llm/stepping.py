"""Runs a decoder on tokens, with no text, and looks at its logits."""

from collections import defaultdict

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.llm import sizes
from fusewright.llm.engine import Engine
from fusewright.llm.folders import open_decoder
from fusewright.llm.plans import Plans
from fusewright.llm.requests import TextRequest
from fusewright.llm.sampling import Sampling
from fusewright.runtime.targets import find_target
from fusewright.session.compiler import Compiler
from fusewright.tools.tolerance import mismatch
from tests.llm.tiny_checkpoints import greedy, logits_of, router_margins


def engine_of(folder, target="cpu", simulate=False, weights=None, tokens=128, **changes):
    """With one size of prompt step, since each takes a while to compile."""
    found = find_target(target, simulate=simulate)
    decoder = open_decoder(folder, found.chip, weights)
    tuning = sizes.tuning_for(found.chip)._replace(**{"sequences": 1, "prompts": (1,)} | changes)
    if decoder.is_paged:
        chosen = sizes.holding(tuning, decoder.token_bytes, decoder.context, tokens)
    else:
        chosen = sizes.unpaged(tuning, min(tokens, decoder.context), decoder.context)
    return Engine(Plans(decoder, chosen, Compiler(found)))


def in_float32(patch):
    """On a GPU too, where rounding to 16 bits would let a batch change a reply."""
    patch.setattr("fusewright.llm.folders.activation_type", lambda chip: DType.F32)


def request_for(engine, prompt, count, sampling=None, grammar=None, stops=()):
    variant = engine.plans.decoder.variant(len(prompt))
    request = TextRequest(prompt, count, sampling or Sampling(), stops, variant, grammar)
    request.wanted = request.end
    return request


def decoded(engine, prompts, count):
    """For each prompt of one batch, its greedy tokens and the logits that each was chosen from."""
    runner, seen = engine.runner, defaultdict(list)
    run = runner.run

    def watched(job, **feeds):
        outputs = run(job, **feeds)
        if job.kind == "decode":
            for each, seat in runner._seats.items():
                seen[each.request].append(np.asarray(outputs["logits"])[seat.number])
        return outputs

    requests, runner.run = [request_for(engine, each, count) for each in prompts], watched
    try:
        engine.wait_for(requests)
    finally:
        del runner.run
    results = [(each.tokens[each.prompt :], np.stack(seen[each])) for each in requests]
    assert all(tokens == np.argmax(logits, -1).tolist() for tokens, logits in results)
    return results


def check(engine, model, prompts, count, dtype=np.float32):
    for prompt, (tokens, got) in zip(prompts, decoded(engine, prompts, count), strict=True):
        want = logits_of(model, prompt + tokens[:-1])[-count:]
        for ours, theirs in zip(got.astype(dtype), want.astype(dtype), strict=True):
            problem = mismatch({"logits": ours}, {"logits": theirs})
            assert problem is None, f"after {len(prompt)} tokens, {problem}"


def untied(model, tokens, length):
    """A prompt with no near tie between experts, which rounding may rightly settle either way."""
    for prompt in (tokens[at:][:length] for at in range(20)):
        if router_margins(model, prompt + greedy(model, prompt, 2))[-3:].min() > 0.05:
            return prompt
    raise AssertionError("every prompt has a near tie")
