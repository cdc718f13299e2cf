"""int4 products by the number of tokens, beside Humming, which is vLLM's kernels for them.

Humming is `pip install humming-kernels`. Of an expert layer it does the two products alone, for
the experts that our router chose: routing, sorting, SwiGLU and the sum are only on our side.
"""

import functools

import numpy as np
import torch
from gpu_bench import Load
from gpu_experts import SPELLINGS, Sizes, build, dequantized
from weights import WeightFolder, WindowBuilder

from tests.models.workloads import GROUP, int4_matmul

TOKENS, ROWS = (1, 4, 16, 32, 64, 256, 2048), (1, 8, 32, 128, 2048)
_LAYERS, _PRODUCTS = 6, 8
_TIE = 2**-9  # logits this close may swap when rounded, and either expert is right


def _humming(rows, columns, experts=None):
    from humming.layer import HummingLayer

    layer = HummingLayer(
        shape_n=rows,
        shape_k=columns,
        num_experts=experts,
        torch_dtype=torch.half,
        weight_config={"dtype": "uint4", "group_size": GROUP},
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
    ).cuda()
    shape = (experts, rows, columns) if experts else (rows, columns)
    layer.load_from_unquantized(_normal(*shape) * columns**-0.5)
    layer.transform()
    return layer


def _normal(*shape):
    return torch.randn(*shape, device="cuda", dtype=torch.half)


def _routed(layer, chosen, x, top, experts):
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    tuning = get_heuristics_config(layer.humming_config, chosen.numel(), gemm_type="indexed")
    *_, order, ids, padded = generate_moe_tensors(
        chosen, experts, "indexed", tuning["block_shape"][0]
    )
    how = {"compute_config": {"gemm_type": "indexed"}, "tuning_config": tuning, "top_k": top}
    return lambda: layer(x, sorted_ids=order, expert_ids=ids, num_tokens_padded=padded, **how)


def _layer(x, top, router, router_bias, w1, s1, b1, w2, s2, b2):
    """In float32. It also gives the chosen experts, and which tokens are near a tie."""
    best, chosen = (x.float() @ router.float() + router_bias).topk(top + 1)
    shares, result = best[:, :top].softmax(-1), x.float()
    for expert in chosen[:, :top].unique():
        token, place = torch.where(chosen[:, :top] == expert)
        both = x[token].float() @ dequantized(w1[expert], s1[expert]).T + b1[expert]
        gate, up = both[:, 0::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
        hidden = gate * torch.sigmoid(1.702 * gate) * (up + 1)
        out = hidden @ dequantized(w2[expert], s2[expert]).T + b2[expert]
        result[token] += shares[token, place, None] * out
    return (
        result.half(),
        chosen[:, :top].int(),
        best[:, -2] - best[:, -1] <= _TIE * best[:, -2].abs(),
    )


def _layer_by_layer(layers, x, top, got):
    """What each layer makes of our input to it, as a chain amplifies rounding."""
    want = []
    for weights, given, ours in zip(layers, [x, *got[:-1]], got, strict=True):
        theirs, _, is_tie = _layer(given, top, *weights)
        if is_tie.sum() > max(len(x) // 8, 1):
            raise AssertionError("so many routers are near a tie that too little is checked")
        want.append(torch.where(is_tie[:, None], ours, theirs))
    return want


def experts(bench):
    sizes = Sizes(8, 2, 128) if bench.rehearsal else Sizes(32, 4, 2880)
    folder, width, top = WeightFolder(), sizes.width, sizes.top
    layers = [[*map(bench.tensor, each)] for each in build(folder, "qmoe", sizes, _LAYERS)[2]]

    @functools.cache
    def peers():
        return [[_humming(n * width, width, sizes.experts) for n in (2, 1)] for _ in layers]

    for tokens in TOKENS[:2] if bench.rehearsal else TOKENS:
        feeds = build(folder, "qmoe", sizes, _LAYERS, tokens)[1]
        x = given = bench.tensor(feeds["x"])
        routes = []
        for weights in layers:
            given, chosen, _ = _layer(given, top, *weights)
            routes.append(chosen)
        used = np.mean([len(each.unique()) for each in routes])
        bench.begin(f"int4 expert layer, {tokens} tokens, {used:.1f} experts, each of {_LAYERS}")
        load = Load(_LAYERS, int(used / top * sizes.bytes), 6 * tokens * top * width**2)
        with bench.attempt("Humming"):
            calls = [
                _routed(layer, chosen, _normal(tokens * top // k, width), k, sizes.experts)
                for pair, chosen in zip([] if bench.rehearsal else peers(), routes, strict=False)
                for layer, k in zip(pair, (top, 1), strict=True)
            ]
            _time_calls(bench, "Humming's two products", calls, load)
        want = functools.partial(_layer_by_layer, layers, x, top)
        for spelling in SPELLINGS:
            path, _, _ = build(folder, spelling, sizes, _LAYERS, tokens)
            bench.time_ours(f"fusewright, {spelling}", path, feeds, want, load)


def _time_calls(bench, name, calls, load):
    if calls:
        bench.time_peer(name, lambda: [call() for call in calls], None, load)


def dense_model(folder, tokens, rows, columns, count=_PRODUCTS):
    """Each product has its own input, so none shares a launch with another."""
    b = WindowBuilder(np.float16, folder)
    results = {
        f"y{n}": int4_matmul(b, b.input(f"x{n}", tokens, columns), rows, columns)
        for n in range(count)
    }
    model, feeds = b.finish_several(results, (tokens, rows))
    return folder.save(model), feeds, b.drawn


def dense(bench):
    (rows, columns), folder = (48, 128) if bench.rehearsal else (14336, 4096), WeightFolder()
    peers = functools.cache(lambda: [_humming(rows, columns) for _ in range(_PRODUCTS)])
    for tokens in ROWS[:2] if bench.rehearsal else ROWS:
        bench.begin(f"int4 product {tokens}x{rows}x{columns}, each of {_PRODUCTS}")
        load = Load(_PRODUCTS, rows * columns * 9 // 16, 2 * tokens * rows * columns)
        if not bench.rehearsal:
            with bench.attempt("Humming"):
                from humming.tune import get_heuristics_config

                x, tuning = (
                    _normal(tokens, columns),
                    get_heuristics_config(peers()[0].humming_config, tokens),
                )
                calls = [functools.partial(each, x, tuning_config=tuning) for each in peers()]
                _time_calls(bench, "Humming", calls, load)
        path, feeds, drawn = dense_model(folder, tokens, rows, columns)
        weights = zip(feeds.values(), drawn[0::3], drawn[1::3], strict=True)
        want = [
            bench.tensor(x).float() @ dequantized(*(bench.tensor(each[0]) for each in parts)).T
            for x, *parts in weights
        ]
        bench.time_ours("fusewright", path, feeds, want, load)
