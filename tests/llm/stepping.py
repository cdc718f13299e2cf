"""Runs a decoder on tokens, with no text, and looks at its logits."""

from collections import defaultdict

import numpy as np

from fusewright.llm import sizes
from fusewright.llm.engine import Engine
from fusewright.llm.folders import open_decoder
from fusewright.llm.plans import Plans
from fusewright.llm.requests import Request
from fusewright.llm.sampling import Sampling
from fusewright.runtime.targets import find_target
from fusewright.session.compiler import Compiler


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


def request_for(engine, prompt, count, sampling=None):
    variant = engine.plans.decoder.variant(len(prompt))
    request = Request(prompt, count, sampling or Sampling(), (), variant)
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
