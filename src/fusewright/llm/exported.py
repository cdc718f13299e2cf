"""A decoder from ONNX Runtime's model builder, with each past and its present in one buffer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.graph import builder as b
from fusewright.graph.nodes import Node, Shape
from fusewright.llm.sizes import Sizes
from fusewright.llm.step import Pass, TokenBlocks


class ExportedDecoder:
    is_paged, renewal = False, 0

    def __init__(self, folder: Path, config: Mapping[str, Any]) -> None:
        try:
            model, decoder = config["model"], config["model"]["decoder"]
            self.context, self.vocabulary = int(model["context_length"]), int(model["vocab_size"])
            self._heads, self._head = int(decoder["num_key_value_heads"]), int(decoder["head_size"])
            inputs, outputs = decoder["inputs"], decoder["outputs"]
            self._roles = {name: role for role, name in inputs.items()}
            self._logits = outputs["logits"]
            self._presents = {
                inputs[f"past_{kind}_names"] % layer: outputs[f"present_{kind}_names"] % layer
                for layer in range(decoder["num_hidden_layers"])
                for kind in ("key", "value")
            }
            path = folder / decoder["filename"]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ModelError(f"genai_config.json does not describe a decoder: {error!r}") from None
        self._model = OnnxModel(path)
        self._types = {spec.name: spec.dtype for spec in self._model.inputs if not spec.optional}
        self.weight_bytes = self._model.weight_bytes
        if self._logits not in self._model.output_names:
            raise ModelError(f"{path} has no output {self._logits!r}")
        types = (dtype for name, dtype in self._types.items() if name in self._presents)
        size = self._heads * self._head * sum(dtype.bytes for dtype in types)
        self.token_bytes: Mapping[int | None, int] = {None: size}

    def loads(self) -> Sequence[Callable[[], int]]:
        return ()

    def description(self) -> None:
        return None

    def variant(self, prompt: int) -> int:
        return 0

    def forward(self, blocks: TokenBlocks, sizes: Sizes) -> Pass:
        tokens, capacity = b.reshape(blocks.tokens, [-1]), sizes.table * sizes.page
        first = b.position(b.component(blocks.starts, 0), capacity - tokens.size + 1)
        by_role = {
            "input_ids": tokens,
            "position_ids": first + b.positions(tokens.shape, 0),
            "attention_mask": b.positions([capacity], 0) < first + tokens.size,
        }
        given = {}
        for name in self._types.keys() - self._presents.keys():
            if (value := by_role.get(self._roles.get(name, ""))) is None:
                raise UnsupportedError(f"a decoder with the input {name!r} is not supported")
            given[name] = b.unsqueeze(value, 0).cast(self._types[name])
        shapes: dict[str, Shape]
        shapes = dict.fromkeys(self._presents, (1, self._heads, capacity, self._head))
        shapes |= {name: value.shape for name, value in given.items()}
        graph = self._model.graph(shapes, in_place=self._presents)
        fed: dict[Node, Node] = {n: given[n.name].node for n in graph.inputs if n.name in given}
        graph = graph.rewritten(lambda node: fed.get(node, node))
        logits = b.Proxy(graph.outputs[self._logits])
        return Pass(
            b.reshape(b.slice_axis(logits, -2, -1), [1, -1]).widened(),
            [b.Proxy(node) for node in graph.inputs if node.mutable],
            list(map(b.Proxy, graph.effects)),
        )
