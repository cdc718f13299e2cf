"""The graphs of a generator's plans, which need no device, and the arrays that they share.

A sequence that decodes has a seat: a row of `cursors`, which each step moves on, and one of
`seats`, which only the host changes. So a step needs nothing from the host. Where penalties or
biases apply, it also has a row of `histories`, which the host starts and each step adds to.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.graph.nodes import Graph
from fusewright.llm.sampling import PENALTY_WORDS, WORDS
from fusewright.llm.sizes import Sizes
from fusewright.llm.step import Decoder, Pass, TokenBlocks
from fusewright.ops.routines.draw import draw
from fusewright.ops.routines.logprobs import logprobs
from fusewright.ops.routines.penalties import MASK_BITS, TEXT, penalise

TOKEN, POSITION, CURSOR = range(3)  # a cursor's columns, and their number
# A seat's columns. A prompt's block has the same, then its position, its tokens and their number.
PROMPT, OPTIONS, PENALTIES = 0, 1, 1 + WORDS
MASKED, LOGPROBS, TABLES = (PENALTIES + PENALTY_WORDS + n for n in range(3))
CHUNK = TEXT  # the words of a history that the host sends in one run
EDITS = 256  # of each array, in one run. Those that are not needed go to as many spare words.

_I32 = DType.I32


class StepJob(NamedTuple):
    """What a plan does, and for how many blocks."""

    kind: Literal["prompt", "decode", "penalise", "sample", "greedy", "logprobs", "edit", "history"]
    blocks: int = 0


def jobs(sizes: Sizes) -> Iterator[StepJob]:
    """All that a generator can need. "greedy" is a part of "sample" that is quick to compile."""
    yield from (StepJob("decode", rows) for rows in sizes.batches)
    yield from (StepJob("prompt", blocks) for blocks in sizes.prompts)
    for rows in sizes.batches:
        yield from (StepJob("penalise", rows), StepJob("sample", rows), StepJob("logprobs", rows))
    yield from (StepJob("edit"), StepJob("history"))


def seat_width(sizes: Sizes) -> int:
    return TABLES + len(sizes.pools) * sizes.table


def history_chunks(sizes: Sizes) -> int:
    """Of a seat's history."""
    return -(-(TEXT + sizes.context) // CHUNK)


def mask_shape(decoder: Decoder, rows: int) -> tuple[int, int]:
    return rows, -(-decoder.vocabulary // MASK_BITS)


def state_words(sizes: Sizes) -> dict[str, int]:
    widths = {"cursors": CURSOR, "seats": seat_width(sizes)}
    return {name: sizes.sequences * width + EDITS for name, width in widths.items()}


def graph_of(decoder: Decoder, sizes: Sizes, job: StepJob) -> Graph:
    match job.kind:
        case "prompt":
            return _prompt_graph(decoder, sizes, job.blocks)
        case "decode":
            inputs, made = decoding(decoder, sizes, job.blocks)
            outputs = {**made.shared, "logits": made.logits}  # nodes are placed in this order
            return passes.finished(b.finish(inputs, outputs, made.updates))
        case "edit":
            return _edit_graph(sizes)
        case "history":
            return _history_graph(sizes)
        case "penalise":
            return _penalty_graph(decoder, sizes, job.blocks)
        case "logprobs":
            return _logprob_graph(decoder, sizes, job.blocks)
    return _sample_graph(decoder, sizes, job.blocks, is_greedy=job.kind == "greedy")


def decoding(decoder: Decoder, sizes: Sizes, rows: int) -> tuple[list[b.Proxy], Pass]:
    """The inputs of a decode step for the first seats, and what it makes."""
    inputs, cursors, seats = _seated(sizes, rows)
    tokens, starts = _columns(cursors, TOKEN, 1), b.component(cursors, POSITION)
    lengths = b.minimum(b.component(seats, PROMPT), 1)
    made = decoder.forward(_blocks(sizes, seats, starts, lengths, tokens), sizes)
    return [*inputs, *made.caches], made


def _prompt_graph(decoder: Decoder, sizes: Sizes, count: int) -> Graph:
    """It only fills the caches. A prompt's last token goes through the decode step."""
    width = seat_width(sizes)
    given = b.placeholder("blocks", _I32, [count, width + 2 + sizes.page])
    starts, tokens = b.component(given, width), _columns(given, width + 1, sizes.page)
    lengths = b.component(given, width + 1 + sizes.page)
    made = decoder.forward(_blocks(sizes, given, starts, lengths, tokens), sizes)
    return passes.finished(b.finish([given, *made.caches], made.shared, made.updates))


def _sample_graph(decoder: Decoder, sizes: Sizes, rows: int, *, is_greedy: bool) -> Graph:
    """Leaves the next tokens and positions where the decode step found these."""
    logits = b.placeholder("logits", DType.F32, [rows, decoder.vocabulary])
    state, given = b.state("cursors", _I32, [state_words(sizes)["cursors"]]), _seats(sizes)
    seats = _front(given, rows, seat_width(sizes))
    with b.originating_in("sampling"):
        positions = _columns(_front(state, rows, CURSOR), POSITION, 1)
        options = b.concat([_columns(seats, OPTIONS, WORDS), positions], 1)
        chosen = draw(logits, None if is_greedy else options)
        cursors = b.concat([b.unsqueeze(chosen, 1), positions + 1], 1)
        cursors = b.where(_columns(seats, PROMPT, 1) > 0, cursors, 0)  # an empty seat stays so
        moved = b.update(state, b.reshape(cursors, [-1]), 0, b.constant(0))
    return b.finish([logits, state, given], {}, [moved])


def _penalty_graph(decoder: Decoder, sizes: Sizes, rows: int) -> Graph:
    """Comes before sampling, and first adds the token that was just read to each history."""
    logits = b.placeholder("logits", DType.F32, [rows, decoder.vocabulary])
    masks = b.placeholder("masks", _I32, mask_shape(decoder, rows))
    (inputs, cursors, seats), state = _seated(sizes, rows), _histories(sizes)
    with b.originating_in("sampling"):
        width, positions = state.size // sizes.sequences, b.component(cursors, POSITION)
        places = b.arange(rows, DType.I64, TEXT, width) + positions.cast(DType.I64)
        longer = b.scatter(state, b.component(cursors, TOKEN), 0, places)
        own = _columns(seats, PENALTIES, LOGPROBS - PENALTIES), _columns(seats, PROMPT, 1)
        options = b.concat([*own, b.unsqueeze(positions, 1) + 1], 1)
        made = penalise(logits, options, b.reshape(longer, [-1, width]), masks)
    return b.finish([logits, masks, *inputs, state], {"penalised": made}, [longer])


def _logprob_graph(decoder: Decoder, sizes: Sizes, rows: int) -> Graph:
    """Comes after sampling, and takes the model's own logits."""
    logits = b.placeholder("logits", DType.F32, [rows, decoder.vocabulary])
    inputs, cursors, seats = _seated(sizes, rows)
    with b.originating_in("sampling"):
        options = b.concat([_columns(cursors, TOKEN, 1), _columns(seats, LOGPROBS, 1)], 1)
        return b.finish([logits, *inputs], {"logprobs": logprobs(logits, options)})


def _history_graph(sizes: Sizes) -> Graph:
    """`chunk` has its words, and then its number."""
    state, chunk = _histories(sizes), b.placeholder("chunk", _I32, [CHUNK + 1])
    start = b.component(chunk, CHUNK).cast(DType.I64) * CHUNK
    return b.finish(
        [chunk, state], {}, [b.update(state, b.slice_axis(chunk, 0, 0, CHUNK), 0, start)]
    )


def _edit_graph(sizes: Sizes) -> Graph:
    """`edits` has the places and the values for each array."""
    states = [b.state(name, _I32, [words]) for name, words in state_words(sizes).items()]
    edits = b.placeholder("edits", _I32, [len(states) * 2 * EDITS])
    parts = b.split(edits, 0, len(states) * 2)
    made = [b.scatter(each, parts[2 * n + 1], 0, parts[2 * n]) for n, each in enumerate(states)]
    return b.finish([edits, *states], {}, made)


def _histories(sizes: Sizes) -> b.Proxy:
    return b.state("histories", _I32, [sizes.sequences * history_chunks(sizes) * CHUNK])


def _seated(sizes: Sizes, rows: int) -> tuple[list[b.Proxy], b.Proxy, b.Proxy]:
    """The cursors and the seats as inputs, and the first rows of each."""
    inputs = [b.placeholder(name, _I32, [words]) for name, words in state_words(sizes).items()]
    return inputs, _front(inputs[0], rows, CURSOR), _front(inputs[1], rows, seat_width(sizes))


def _seats(sizes: Sizes) -> b.Proxy:
    return b.placeholder("seats", _I32, [state_words(sizes)["seats"]])


def _blocks(
    sizes: Sizes, seats: b.Proxy, starts: b.Proxy, lengths: b.Proxy, tokens: b.Proxy
) -> TokenBlocks:
    firsts = range(TABLES, seat_width(sizes), sizes.table)
    tables = [_columns(seats, first, sizes.table) for first in firsts]
    return TokenBlocks(tokens, starts, lengths, b.component(seats, PROMPT), tables)


def _front(words: b.Proxy, rows: int, width: int) -> b.Proxy:
    return b.reshape(b.slice_axis(words, 0, 0, rows * width), [rows, width])


def _columns(rows: b.Proxy, first: int, count: int) -> b.Proxy:
    return b.slice_axis(rows, 1, first, first + count)
