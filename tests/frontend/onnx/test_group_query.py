"""GroupQueryAttention, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import fusewright as fw
from fusewright.errors import InputError, ModelError, UnsupportedError
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.graph import builder as b
from fusewright.graph.reference import evaluate
from tests.support import oracle
from tests.support.graph_runner import check, configs, executable
from tests.support.onnx_runner import import_graph, one_node, run

HEADS, SHARED, WIDTH = 4, 2, 32
RNG = np.random.default_rng(0)
CACHES = {"x3": "y1", "x4": "y2"}


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def step(tokens, totals, rows, packed=False, pairs=0, extra=None, borrows=False, **attributes):
    """`totals` are each batch entry's tokens after the step, and `rows` those of the past."""
    batch = len(totals)
    qkv = [normal(batch, tokens, heads * WIDTH) for heads in (HEADS, SHARED, SHARED)]
    if borrows:
        qkv[1:] = (each[:, :0] for each in qkv[1:])
    inputs = dict(enumerate([np.concatenate(qkv, -1)] if packed else qkv))
    if rows is not None:
        inputs |= {place: normal(batch, SHARED, rows, WIDTH) for place in (3, 4)}
    inputs |= {5: np.array(totals, np.int32) - 1, 6: np.array(max(*totals, tokens), np.int32)}
    if pairs:
        angles = normal(64, pairs)
        inputs |= {7: np.cos(angles), 8: np.sin(angles)}
    inputs |= extra or {}
    listed = [inputs.get(place) for place in range(max(inputs) + 1)]
    attributes |= {"num_heads": HEADS, "kv_num_heads": SHARED, "do_rotary": int(pairs > 0)}
    options = {"outputs": 3, "fed": 6, "domain": "com.microsoft"}
    return one_node("GroupQueryAttention", *listed, **options, **attributes)


def specified(outputs, valid, resident):
    """Without the results for padding, and the caches' unused rows."""
    return {
        f"{name}[{entry}]": x[entry, :count] if name == "y0" else x[entry, :, :rows]
        for name, x in outputs.items()
        for entry, (count, rows) in enumerate(zip(valid, resident, strict=True))
    }


def assert_same(case, valid=None, resident=None):
    totals = case[1]["x5"] + 1
    spans = valid or totals, resident or totals
    got, want = run(*case), oracle.expected(*case)
    assert {name: x.shape for name, x in got.items()} == {name: x.shape for name, x in want.items()}
    assert oracle.mismatch(specified(got, *spans), specified(want, *spans)) is None


STEPS = {
    "no past": (6, [6], None),
    "first prompt": (6, [6], 0),
    "padded prompts": (6, [6, 2, 5], 0),
    "prompt into capacity": (6, [4, 6], 16),
    "later prompt": (3, [10], 7),
    "later prompt in capacity": (3, [10], 16),
    "token": (1, [9], 8),
    "ragged tokens": (1, [9, 3, 1], 8),
    "ragged tokens in capacity": (1, [2, 16], 16),
}
FEATURES = {
    "plain": {},
    "packed halves": {"packed": True, "pairs": 16, "local_window_size": 4, "scale": 0.3},
    "partly interleaved": {"pairs": 8, "rotary_interleaved": 1, "softcap": 1.5},
    "sinks": {"extra": {11: normal(HEADS)}, "local_window_size": 1},
    "smooth": {"smooth_softmax": 1},
}


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("sizes", STEPS)
def test_steps(sizes, feature):
    assert_same(step(*STEPS[sizes], **FEATURES[feature]))


@pytest.mark.parametrize("sizes", STEPS)
@pytest.mark.parametrize("shared", [False, True])
def test_bias_and_position_ids(sizes, shared):
    tokens, totals, rows = STEPS[sizes]
    outer = (1, 1) if shared else (len(totals), HEADS)
    extra = {9: RNG.integers(0, 50, (len(totals), tokens))}
    extra[10] = normal(*outer, tokens, max(*totals, tokens))
    assert_same(step(tokens, totals, rows, pairs=16, softcap=2.0, extra=extra))


@pytest.mark.parametrize("short", [0, 1])
def test_padded_chunks(short):
    counts = [3, 1, 0]
    options = {"sliding_window_cache": short, "local_window_size": 5, "pairs": 16}
    case = step(3, [9, 4, 6], 5 if short else 12, extra={16: np.int32(counts)}, **options)
    assert_same(case, valid=counts, resident=[5, 4, 5] if short else None)


@pytest.mark.parametrize("capacity", [4, 6])
@pytest.mark.parametrize(
    ("tokens", "totals"),
    [(3, [3]), (11, [11, 11]), (3, [5]), (9, [20]), (1, [7, 2, 12]), (1, [5]), (2, [8])],
)
def test_short_cache(tokens, totals, capacity):
    extra = {10: normal(1, HEADS, tokens, max(totals)), 11: normal(HEADS)}
    options = {"sliding_window_cache": 1, "local_window_size": 4, "pairs": 16}
    gap = capacity - 3
    resident = [total - gap * max(-(-(total - capacity) // gap), 0) for total in totals]
    assert_same(step(tokens, totals, capacity, extra=extra, **options), resident=resident)


def test_unused_rows_of_a_cache_may_hold_anything():
    model, feeds = step(1, [3], 8)
    feeds["x3"][:, :, 2:] = feeds["x4"][:, :, 2:] = np.nan
    assert_same((model, feeds))


def test_padding_may_hold_anything():
    model, feeds = step(6, [6, 2], 0)
    feeds["x1"][1, 2:] = feeds["x2"][1, 2:] = np.nan
    assert_same((model, feeds))


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize(
    "sizes", [(1, [5], 5), (1, [9, 3], 16), (6, [6], 6), (6, [6, 2], 16), (3, [10], 16)], ids=str
)
def test_a_borrowed_cache(sizes, feature):
    model, feeds = step(*sizes, borrows=True, **FEATURES[feature] | {"packed": False})
    for entry, total in enumerate(sizes[1]):
        feeds["x3"][entry, :, total:] = feeds["x4"][entry, :, total:] = np.nan
    assert_same((model, feeds))


def test_a_borrowed_cache_must_hold_the_step(target):
    model, feeds = step(3, [9], 8, borrows=True)
    with pytest.raises(InputError, match="out of range"):
        fw.compile(model, **target).run(feeds)


SHARING = """<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
g (float[1, s, 128] q, float[1, s, 64] k, float[1, 2, p, 32] x3, float[1, 2, p, 32] x4,
   int32[1] last, int32 total)
=> (float[1, s, 128] y0, float[1, 2, t, 32] y1, float[1, 2, t, 32] y2)
<int64[1] zero = {0}, int64[1] one = {1}> {
    v = Neg(k)
    a, y1, y2 = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>
        (q, k, v, x3, x4, last, total)
    none = Slice(k, zero, zero, one)
    y0, b, c = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>
        (a, none, none, y1, y2, last, total)
}"""


def test_a_layer_borrows_from_another_by_copy_and_in_place():
    model, total = onnx.parser.parse_model(SHARING), 0
    program, expected = fw.compile(model, "cpu"), oracle.loaded(model)
    caches = {name: np.zeros((1, SHARED, 0, WIDTH), np.float32) for name in CACHES}
    states = {name: np.zeros((1, SHARED, 16, WIDTH), np.float32) for name in CACHES}
    for tokens in (5, 1):
        total += tokens
        feeds = {"q": normal(1, tokens, 128), "k": normal(1, tokens, 64)}
        feeds |= {"last": np.int32([total - 1]), "total": np.array(total, np.int32)}
        want = expected(feeds | caches)
        assert oracle.mismatch(program.run(feeds | caches), want) is None
        shapes = {name: each.shape for name, each in (feeds | states).items()}
        graph = OnnxModel(model).graph(shapes, in_place=CACHES)
        got = fw.Program(executable(graph, {"target": "cpu"})).run(feeds | states)
        assert oracle.mismatch(got, {"y0": want["y0"]}) is None
        caches = {past: want[present] for past, present in CACHES.items()}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("attributes", "epsilons"),
    [
        ({}, (1e-6, 1e-6)),
        ({"qk_norm_epsilon": 0.5}, (0.5, 0.5)),
        ({"qk_norm_epsilon": 0.5, "k_norm_epsilon": 2.0}, (0.5, 2)),
        ({"q_norm_epsilon": 2.0}, (2, 1e-6)),
    ],
)
def test_norms_of_queries_and_keys_come_before_the_rotation(attributes, epsilons, packed):
    """ONNX Runtime has them only on a GPU, so it is given their results."""
    weights = {14: normal(WIDTH), 15: normal(WIDTH)}
    model, feeds = step(3, [10], 7, packed, pairs=16, extra=weights, **attributes)
    plain = onnx.ModelProto.FromString(model.SerializeToString())
    del plain.graph.node[0].input[9:]
    normed = {name: each.copy() for name, each in feeds.items()}
    heads = normed["x0"].reshape(3, -1, WIDTH)
    keys = heads[:, HEADS : HEADS + SHARED] if packed else normed["x1"].reshape(3, -1, WIDTH)
    for x, weight, epsilon in zip(
        (heads[:, :HEADS], keys), weights.values(), epsilons, strict=True
    ):
        x *= weight / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)
    assert oracle.mismatch(run(model, feeds), oracle.expected(plain, normed)) is None


@pytest.mark.parametrize(("short", "capacity"), [(0, 24), (1, 4), (1, 6)])
def test_state_gives_the_same_results_step_after_step(short, capacity):
    caches = {name: np.zeros((1, SHARED, capacity, WIDTH), np.float32) for name in CACHES}
    states, total = dict(caches), 0
    for tokens in (3, 1, 1, 1, 1, 9, 1, 2, 1):
        total += tokens
        options = {"sliding_window_cache": short, "local_window_size": 4}
        model, feeds = step(tokens, [total], capacity, **options)
        want = oracle.expected(model, feeds | caches)
        graph = OnnxModel(model).graph({}, in_place=CACHES)
        assert list(graph.outputs) == ["y0"]
        shown = dict(zip(CACHES, graph.effects, strict=True)) | graph.outputs
        inputs = [b.Proxy(node) for node in graph.inputs]
        states = evaluate(
            b.finish(inputs, {n: b.Proxy(x) for n, x in shown.items()}), feeds | states
        )
        assert oracle.mismatch({"y0": states.pop("y0")}, {"y0": want["y0"]}) is None
        caches = {past: want[present] for past, present in CACHES.items()}


def test_only_a_continued_cache_is_updated_in_place():
    model = OnnxModel(step(1, [3], 8)[0])
    with pytest.raises(UnsupportedError, match="'y2' cannot be updated in place"):
        model.graph({}, in_place={"x3": "y2", "x4": "y1"})
    with pytest.raises(InputError, match="no output 'z'"):
        model.graph({}, in_place={"x3": "z", "x4": "y2"})


@pytest.mark.each_once
@pytest.mark.parametrize(
    "case",
    [
        step(20, [20, 13], 40, packed=True, pairs=8, softcap=3.0, extra={11: normal(HEADS)}),
        step(1, [30, 7], 40, pairs=16, local_window_size=9, rotary_interleaved=1),
        step(20, [45], 18, local_window_size=18, sliding_window_cache=1),
        step(20, [33], 40, pairs=16, borrows=True),
        step(1, [30, 7], 40, pairs=16, extra={14: normal(WIDTH), 15: normal(WIDTH)}),
    ],
    ids=["prompts", "tokens", "short cache", "borrowed cache", "norms"],
)
def test_compiled_with_attention_as_one_kernel(case, target):
    graph = import_graph(*case)
    check(graph, case[1], target)
    assert sum("Attention" in type(each).__name__ for each in configs(graph)) == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"causal": 0}, UnsupportedError, "causal=0"),
        ({"qk_output": 1}, UnsupportedError, "qk_output=1"),
        ({"k_quant_type": "PER_TENSOR"}, UnsupportedError, "k_quant_type"),
        ({"extra": {14: normal(WIDTH)}}, ModelError, "input 15 is missing"),
        ({"extra": {14: normal(1), 15: normal(1)}}, ModelError, r"must have shape \[32\]"),
        ({"borrows": True, "sliding_window_cache": 1}, UnsupportedError, "sliding_window_cache=1"),
        ({"local_window_size": 0}, ModelError, "local_window_size must be positive"),
        ({"sliding_window_cache": 1, "local_window_size": 9}, ModelError, "to hold it"),
        ({"pairs": 24}, ModelError, "do not fit"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        run(*step(1, [9], 8, **options))
