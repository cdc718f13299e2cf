"""A checkpoint's model as a step over a paged KV cache."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial

from fusewright.core.dtypes import Array, DType
from fusewright.graph import builder as b
from fusewright.graph.builder.templates import Template, input_like
from fusewright.llm.blocks.layer import DecoderLayer
from fusewright.llm.blocks.layer_inputs import LAYER_INPUT
from fusewright.llm.blocks.model import LanguageModel
from fusewright.llm.blocks.records import contents, parts_of
from fusewright.llm.blocks.step import LayerStep, Places
from fusewright.llm.checkpoint.matrices import WeightMatrix
from fusewright.llm.checkpoint.rotary import Rotary
from fusewright.llm.sizes import Sizes
from fusewright.llm.step import Pass, TokenBlocks


class Checkpoint:
    """Activations and caches are `dtype`: bfloat16 or float32. Weights stay as they are stored."""

    is_paged = True

    def __init__(self, model: LanguageModel, dtype: DType) -> None:
        self.model, self._dtype = model, dtype
        self.matrices = [*dict.fromkeys(parts_of(model, WeightMatrix))]  # type: ignore[type-abstract]
        self._rotaries = [*dict.fromkeys(parts_of(model, Rotary))]
        self.context = min((each.context for each in self._rotaries), default=model.context)
        self.vocabulary, self.renewal = model.vocabulary, model.renewal
        self.weight_bytes = sum(matrix.bytes for matrix in self.matrices)
        sizes = Counter[int | None]()
        for cache in (each for layer in model.layers for each in layer.caches().values()):
            kind, shape = cache.layout(1, dtype)
            sizes[cache.window] += math.prod(shape) * kind.bytes
        self.token_bytes: Mapping[int | None, int] = dict(sizes)

    def loads(self) -> Sequence[Callable[[], int]]:
        return [partial(_load, matrix) for matrix in self.matrices]

    def description(self) -> tuple[object, Sequence[Array]] | None:
        form, arrays = contents(self.model)
        lenders = [layer.lender for layer in self.model.layers]
        return (type(self), self._dtype, lenders, form), arrays

    def variant(self, prompt: int) -> int:
        return max((each.variant(prompt) for each in self._rotaries), default=0)

    def forward(self, blocks: TokenBlocks, sizes: Sizes) -> Pass:
        model, (count, rows) = self.model, blocks.tokens.shape
        places, tokens = Places(blocks, sizes, self._rotaries), b.reshape(blocks.tokens, [-1])
        x = model.embed(tokens, self._dtype)
        inputs = model.layer_inputs(tokens, x) if model.layer_inputs else None
        state, routes, written = list[b.Proxy](), list[b.Proxy](), list[dict[str, b.Proxy]]()
        templates: dict[Hashable, Template] = {}
        for place, layer in enumerate(model.layers):
            caches = self._caches(layer, place, sizes)
            given = caches if layer.lender is None else written[layer.lender]
            if inputs is not None:
                given = given | {
                    LAYER_INPUT: b.squeeze(b.slice_axis(inputs, 1, place, place + 1), 1)
                }
            x, *made = self._repeated(layer, f"layers.{place}.", places, x, given, templates)
            state += caches.values()
            written.append(dict(zip(caches, made, strict=False)))
            routes += made[len(caches) :]
        with b.originating_in("head"):
            logits = model.logits(b.slice_axis(x, 0, rows - 1, count * rows, rows))
        updates = [cache for each in written for cache in each.values()]
        return Pass(logits, state, updates, places.stored, routes)

    def _caches(self, layer: DecoderLayer, place: int, sizes: Sizes) -> dict[str, b.Proxy]:
        slots = {pool.window: sizes.slots(pool) for pool in sizes.pools}
        return {
            name: b.state(f"cache.{place}.{name}", *cache.layout(slots[cache.window], self._dtype))
            for name, cache in layer.caches().items()
        }

    def _repeated(
        self,
        layer: DecoderLayer,
        prefix: str,
        places: Places,
        x: b.Proxy,
        given: dict[str, b.Proxy],
        templates: dict[Hashable, Template],
    ) -> list[b.Proxy]:
        """As `_layer`, but layers of one form are built once."""
        (form, arrays), tensors = contents(layer), [x, *given.values()]
        if form not in templates:
            stand_ins = [input_like(each.node) for each in tensors]
            first, *others = map(b.Proxy, stand_ins)
            made = self._layer(layer, places, first, dict(zip(given, others, strict=True)))
            templates[form] = Template(stand_ins, made, places.tensors, arrays)
        return templates[form].copy(prefix, tensors, arrays)

    def _layer(
        self, layer: DecoderLayer, places: Places, x: b.Proxy, given: dict[str, b.Proxy]
    ) -> list[b.Proxy]:
        """Its result, its updated caches, and the experts that it chose, if it has any."""
        step = LayerStep(places, self.model.share, dict(given))
        return [layer(x, step), *(step.tensors[name] for name in layer.caches()), *step.routes]


def _load(matrix: WeightMatrix) -> int:
    return sum(array.nbytes for array in matrix.arrays)
