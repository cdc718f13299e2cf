"""What quantising costs: the bytes of the weights, and the KL divergence from the stored model.

Every model follows the same text through the CPU's decode step, in several pieces at once.
The divergence of its next token's distribution is averaged over all positions.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import checkout  # noqa: F401
import numpy as np
from generate_small import SMOLLM2

from fusewright.llm.folders import open_text
from fusewright.llm.locations import find_model
from fusewright.llm.quantizing import WEIGHTS
from tests.llm.stepping import engine_of, request_for


def logprobs(engine, pieces):
    """For each position, those of all pieces. A step is handed the text's own next token."""
    requests = [request_for(engine, piece[:1], len(piece) - 1) for piece in pieces.tolist()]
    runner, run, seen = engine.runner, engine.runner.run, []

    def following(job, **feeds):
        outputs = run(job, **feeds)
        if job.kind != "decode":
            return outputs
        seats = {each.request: seat.number for each, seat in runner._seats.items()}
        logits, rows = np.asarray(outputs["logits"]), [seats[each] for each in requests]
        shifted = logits[rows] - logits[rows].max(-1, keepdims=True)
        seen.append(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))
        forced = np.zeros_like(logits)
        forced[rows, pieces[:, len(seen)]] = 1
        return outputs | {"logits": forced}

    runner.run = following
    engine.wait_for(requests)
    assert [each.tokens for each in requests] == pieces.tolist()
    return seen


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", nargs="*", help=f"{', '.join(WEIGHTS)}, or a quantised model")
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--text", type=Path, help="in place of Python's language reference")
    parser.add_argument("--pieces", type=int, default=4)
    parser.add_argument("--length", type=int, default=512, help="of a piece, in tokens")
    arguments = parser.parse_args()
    source, count, length = find_model(arguments.model), arguments.pieces, arguments.length
    text = arguments.text.read_text() if arguments.text else "".join(topics.values())
    tokens = open_text(source).encode(text, chat=False)
    starts = np.linspace(0, len(tokens) - length - 1, count, dtype=int)
    pieces, reference = np.array([tokens[at : at + length + 1] for at in starts]), None
    for name in [None, *(arguments.others or WEIGHTS)]:
        path, weights = (source, name) if name in (None, *WEIGHTS) else (find_model(name), None)
        engine = engine_of(path, weights=weights, tokens=2 * count * length, sequences=count)
        made = logprobs(engine, pieces)
        reference = reference or made
        pairs = zip(reference, made, strict=True)
        divergence = np.mean([(np.exp(p) * (p - q)).sum(-1) for p, q in pairs])
        size = engine.plans.decoder.weight_bytes / 1e6
        print(f"{name or 'as stored':40}{size:9.1f} MB   KL {divergence:.4f}", flush=True)


if __name__ == "__main__":
    main()
