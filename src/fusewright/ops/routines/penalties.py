"""Applies each row's biases, penalties and mask to its logits, with a block for each stretch.

A block counts the tokens of its stretch in the row's history, in shared memory. So no count is kept
between steps, and memory has only the tokens themselves.
"""

from __future__ import annotations

import math

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.graph.nodes import Shape
from fusewright.ops.routines.launch import launch
from fusewright.target.chip import Chip

MOST_BIASES = 1024
TEXT = 2 * MOST_BIASES  # in a history, the biased tokens and their biases' bits come before it
MASK_BITS = 32

_STRETCH, _THREADS = 4096, 256
_LOADS = 4  # that a thread has on their way
_TOKENS = 4  # in a load of the history
_IN_PROMPT, _IN_REPLY = 1, 2  # a mark's lowest bit, and the unit of the count above it


def penalise(logits: b.Proxy, options: b.Proxy, histories: b.Proxy, masks: b.Proxy) -> b.Proxy:
    """The float32 [rows, vocabulary] logits after that. All else is int32, with a row for each.

    A row of `options` has the bits of the repetition, presence and frequency penalties, the number
    of biases, whether its mask counts, and the lengths of the prompt and of the whole text. With a
    repetition penalty of 0 the text is not read. A mask has a bit for each token that may come.
    """
    arguments = [logits, options, histories, masks]
    return launch(penalised_logits, _geometry, arguments, [(DType.F32, logits.shape)])[0]


def _geometry(chip: Chip, shape: Shape) -> tuple[int, int]:
    return shape[0] * lang.cdiv(shape[1], _STRETCH), _THREADS if chip.lanes > 1 else 1


def _array(tensor: lang.Tensor) -> lang.Array:
    assert isinstance(tensor.array, lang.Array)
    return tensor.array


class _Stretch:
    """What a row's history says about the tokens from `first` on."""

    def __init__(self, histories: lang.Tensor, row: lang.Value, first: lang.Value) -> None:
        self._histories, self._row, self._first = histories, row, first
        self.marks = lang.shared_tensor(lang.int32, _STRETCH)
        self.biases = lang.shared_tensor(lang.float32, _STRETCH)
        with lang.loop(lang.thread() * 4, _STRETCH, lang.threads_per_block() * 4) as at:
            for each in (self.marks, self.biases):
                _array(each).store(at, lang.spread(0, each.dtype, 4), alignment=4)
        lang.barrier()

    def read_biases(self, count: lang.Value) -> None:
        with lang.loop(lang.thread(), count, lang.threads_per_block()) as n:
            place = self._histories[self._row, n] - self._first
            with lang.when(place.view(lang.uint32) < _STRETCH):
                self.biases[place] = self._histories[self._row, MOST_BIASES + n].view(lang.float32)

    def read_text(self, prompt: lang.Value, length: lang.Value) -> None:
        start = self._row.to(lang.int64) * self._histories.shape[1] + TEXT
        with lang.loop(lang.thread() * _TOKENS, length, lang.threads_per_block() * _TOKENS) as at:
            tokens = _array(self._histories).load(start + at.to(lang.int64), _TOKENS, alignment=4)
            for n, place in enumerate(tokens - self._first):
                with lang.when((place.view(lang.uint32) < _STRETCH) & (at + n < length)):
                    with lang.when(at + n < prompt):
                        lang.atomic_or(self.marks, place, _IN_PROMPT)
                    with lang.otherwise():
                        lang.atomic_add(self.marks, place, _IN_REPLY)


def penalised_logits(
    logits: lang.Tensor,
    options: lang.Tensor,
    histories: lang.Tensor,
    masks: lang.Tensor,
    out: lang.Tensor,
) -> None:
    lang.manual_barriers()
    vocabulary, threads = logits.shape[1], lang.threads_per_block()
    row, number = divmod(lang.block(), lang.cdiv(vocabulary, _STRETCH))
    first, width = number * _STRETCH, math.gcd(vocabulary, 4 if threads > 1 else 16)
    repetition, presence, frequency = (options[row, n].view(lang.float32) for n in range(3))
    biases, is_masked, prompt, length = (options[row, n] for n in range(3, 7))
    stretch = _Stretch(histories, row, first)
    stretch.read_biases(biases)
    stretch.read_text(prompt, lang.select(repetition > 0, length, 0))
    lang.barrier()
    bits = lang.join([lang.literal(1 << n, lang.int32) for n in range(width)])
    size = lang.minimum(vocabulary - first, _STRETCH)
    for start in range(lang.thread() * width, size, threads * width * _LOADS):
        places = [lang.minimum(start + n * threads * width, size - width) for n in range(_LOADS)]
        offsets = [row * vocabulary + first + at for at in places]
        loaded = [_array(logits).load(at, width, alignment=width) for at in offsets]
        words = [masks[row, (first + at) // MASK_BITS] for at in places]
        for n, at in enumerate(places):
            marks = _array(stretch.marks).load(at, width, alignment=width)
            x = loaded[n] + _array(stretch.biases).load(at, width, alignment=width)
            x = lang.select(marks > 0, lang.select(x < 0, x * repetition, x / repetition), x)
            count = (marks // _IN_REPLY).to(lang.float32)
            x = x - lang.select(count > 0, count * frequency + presence, 0.0)
            allowed = lang.select(is_masked > 0, words[n], -1) >> (at % MASK_BITS)
            x = lang.select((bits & allowed) > 0, x, -math.inf)
            if start + n * threads * width < size:
                _array(out).store(offsets[n], x, alignment=width)
