"""MiniLM's int8 file. End to end one rounding moves it by several percent, so it goes by nodes."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import fusewright as fw
from tests.models import real_models
from tests.support import oracle

pytestmark = pytest.mark.hub

QUERY = "A man is playing a guitar on stage."
SENTENCES = [  # from the nearest to the farthest
    "A musician plays the guitar at a concert.",
    "A woman is playing the violin.",
    "A man is eating pasta.",
    "Interest rates rose sharply last quarter.",
]


@pytest.fixture(scope="module")
def feeds():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_padding(length=16)
    texts = tokenizer.encode_batch([QUERY, *SENTENCES])
    ids, mask = (np.int64([getattr(x, part) for x in texts]) for part in ("ids", "attention_mask"))
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}


def every_value(model, feeds):
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    names = [name for node in model.graph.node for name in node.output]
    del exposed.graph.output[:]
    exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    return oracle.expected(exposed, feeds)


def taken_apart(model, values):
    """A model whose nodes all read the given values, not each other; and its feeds."""
    graph = helper.make_graph(model.graph.node, "apart", [], [], model.graph.initializer)
    constants = {node.output[0] for node in graph.node if node.op_type == "Constant"}
    read = {name for node in graph.node for name in node.input} & values.keys() - constants
    for node in graph.node:
        node.input[:] = [f"given {name}" if name in read else name for name in node.input]
        graph.output.extend(map(helper.make_empty_tensor_value_info, node.output))
    feeds = {}
    for name, x in ((f"given {name}", values[name]) for name in sorted(read)):
        if x.dtype == np.int64 and x.ndim < 2:  # a shape, or a part of one
            graph.initializer.append(numpy_helper.from_array(x, name))
        else:
            code = helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input.append(helper.make_tensor_value_info(name, code, x.shape))
            feeds[name] = x
    return helper.make_model(graph, opset_imports=model.opset_import), feeds


def test_every_operator_matches_onnx_runtime(feeds):
    model = onnx.load(real_models.minilm_int8())
    assert sum(node.op_type == "MatMulInteger" for node in model.graph.node) == 36
    want = every_value(model, feeds)
    apart, given = taken_apart(model, feeds | want)
    assert oracle.mismatch(fw.compile(apart, "cpu").run(given), want) is None


def likeness(hidden, mask):
    """Of each sentence to the query: the cosine between their mean tokens."""
    pooled = (hidden * mask[..., None]).sum(1)
    pooled /= np.linalg.norm(pooled, axis=1, keepdims=True)
    return pooled[1:] @ pooled[0]


def test_it_ranks_sentences_as_the_float_model_does(feeds):
    quantized = fw.compile(real_models.minilm_int8(), "cpu").run(feeds)
    exact = oracle.expected(real_models.minilm(), feeds)
    got, want = (
        likeness(x["last_hidden_state"], feeds["attention_mask"]) for x in (quantized, exact)
    )
    assert np.argsort(-got).tolist() == np.argsort(-want).tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(got, want, atol=0.03)
