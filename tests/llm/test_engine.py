"""Each request's options hold in any batch, and one thread can drive and drop many requests."""

import gc
import json
import random
import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers

from fusewright.errors import InputError
from fusewright.llm import sizes
from fusewright.llm.grammars import Grammars, json_rule
from fusewright.llm.plans import Plans
from fusewright.llm.requests import TextRequest
from fusewright.llm.runner import StepRunner
from fusewright.llm.sampling import Sampling
from fusewright.llm.scheduler import BatchScheduler
from fusewright.runtime.targets import find_target
from fusewright.session.compiler import Compiler
from tests.llm.stepping import engine_of, in_float32, request_for
from tests.llm.test_penalties import penalised
from tests.llm.tiny_checkpoints import END, logits_of

pytestmark = pytest.mark.usefixtures("reused_plans")

PROMPT = [3, 1, 4, 1, 5, 9, 2, 6]
OBJECT = {"type": "object"}


class Ladder:
    """A grammar that needs no library: a token is one above the sum of those before, modulo 3."""

    def __init__(self, fails_after=None):
        self.tokens, self.fails_after = [], fails_after

    def matcher(self):
        return Ladder(self.fails_after)

    def consume_tokens(self, tokens):
        self.tokens += tokens

    def compute_bitmask(self):
        allowed = np.arange(288) % 3 == (sum(self.tokens) + 1) % 3
        return np.packbits(allowed, bitorder="little").tobytes()

    def is_error(self):
        return len(self.tokens) == self.fails_after

    def get_error(self):
        return "too complex"


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def engine(checkpoint, request):
    """It is warm, and can compile nothing more. Its pages do not hold two long texts."""
    with pytest.MonkeyPatch.context() as patch:
        in_float32(patch)
        made = engine_of(checkpoint("llama")[0], request.param, tokens=64, page=4, sequences=3)
    made.runner.warm()
    made.plans.compile = None
    return made


@pytest.fixture
def jobs(engine, monkeypatch):
    run, kinds = engine.runner.run, []
    monkeypatch.setattr(
        engine.runner, "run", lambda job, **x: kinds.append(job.kind) or run(job, **x)
    )
    return kinds


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return transformers.AutoTokenizer.from_pretrained(checkpoint("llama")[0])


@pytest.fixture(scope="module")
def grammars(tokenizer):
    pytest.importorskip("llguidance")
    return Grammars(tokenizer, END + 1, {END})


def finished(engine, *orders):
    engine.wait_for(asked := [request_for(engine, *order) for order in orders])
    return asked


def test_greedy_replies_and_their_logprobs_follow_the_formulas(engine, checkpoint):
    samplings = [
        Sampling(repetition_penalty=4.0, logprobs=3),
        Sampling(presence_penalty=2, frequency_penalty=2, logit_bias={1: 9.5, "7": 20}, logprobs=0),
        Sampling(logit_bias={200: 100}, logprobs=20),
        Sampling(),
    ]
    asked = finished(engine, *((PROMPT, 12, each) for each in samplings))
    assert len({tuple(each.tokens) for each in asked}) == len(asked)
    for request, sampling in zip(asked, samplings, strict=True):
        logits = logits_of(checkpoint("llama")[1], request.tokens[:-1])
        for at in range(len(PROMPT), request.end):
            scores = penalised(logits[at - 1], sampling, request.tokens[:at], len(PROMPT))
            assert request.tokens[at] == scores.argmax()
        assert len(request.logprobs) == (0 if sampling.logprobs is None else 12)
        for at, (token, logprob, top) in enumerate(request.logprobs, len(PROMPT)):
            want = torch.tensor(logits[at - 1]).log_softmax(-1)
            assert token == request.tokens[at] and logprob == pytest.approx(
                want[token].item(), abs=1e-3
            )
            values, tokens = want.topk(sampling.logprobs)
            assert [each for each, _ in top] == tokens.tolist()
            assert [each for _, each in top] == pytest.approx(values.tolist(), abs=1e-3)


def orders(rng, count):
    for _ in range(count):
        options = {
            "temperature": 3.0,
            "min_p": 0.05,
            "repetition_penalty": 1.7,
            "frequency_penalty": 1.0,
            "logit_bias": dict.fromkeys(rng.sample(range(END), 5), 6.0),
            "logprobs": rng.randint(0, 4),
        }
        chosen = dict(rng.sample(sorted(options.items()), rng.randint(0, 4)))
        prompt = rng.choices(range(END), k=rng.randint(1, 25))
        grammar = Ladder() if rng.random() < 0.3 else None
        yield prompt, rng.randint(1, 24), Sampling(seed=rng.getrandbits(64), **chosen), grammar


@pytest.mark.parametrize("lookahead", [0, 2])
def test_no_change_of_seat_loss_of_pages_or_torn_step_changes_a_reply(
    engine, lookahead, monkeypatch
):
    rng, seats, run = random.Random(lookahead), set(), engine.runner.run
    monkeypatch.setattr(engine.plans.compiler.device, "lookahead", lookahead)
    given = list(orders(rng, 40))
    want = [finished(engine, order)[0] for order in given]
    engine.scheduler, asked, tears = BatchScheduler(engine.plans.sizes), [], 0

    def torn(job, **feeds):
        made = run(job, **feeds)
        if rng.random() < 0.005:
            raise KeyboardInterrupt
        return made

    monkeypatch.setattr(engine.runner, "run", torn)
    while len(asked) < len(given) or not all(each.is_over for each in asked):
        if len(asked) < len(given) and rng.random() < 0.12:
            asked.append(request_for(engine, *given[len(asked)]))
            engine.submit(asked[-1])
        try:
            engine.advance()
        except KeyboardInterrupt:
            tears += 1
        seats |= {(each, seat.number) for each, seat in engine.runner._seats.items()}
    for request, alone in zip(asked, want, strict=True):
        assert request.tokens == alone.tokens
        for ours, theirs in zip(request.logprobs, alone.logprobs, strict=True):
            assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-3)
        if request.constraint:
            reply = request.tokens[request.prompt :]
            assert all(x % 3 == (sum(reply[:n]) + 1) % 3 for n, x in enumerate(reply))
    assert tears and len(seats) > len({each for each, _ in seats}) > len(asked)


def test_only_the_options_that_a_batch_uses_cost_it_a_plan(engine, jobs):
    for sampling, more in [
        (Sampling(1.0, 5, 0.9, min_p=0.1, ignore_eos=True, logit_bias={}), set()),
        (Sampling(logprobs=0), {"logprobs"}),
        (Sampling(presence_penalty=1), {"history", "penalise"}),
    ]:
        while engine.advance():
            pass
        jobs.clear()
        finished(engine, ([1], 9, sampling))
        assert set(jobs) == {"edit", "decode", "sample"} | more and jobs.count("history") <= 2


def test_a_mask_is_made_while_the_model_runs(engine, jobs, monkeypatch):
    monkeypatch.setattr(Ladder, "is_error", lambda _: jobs.append("mask"))
    finished(engine, ([1], 2, Sampling(), Ladder()))
    assert [x for x in jobs if x != "edit"] == ["decode", "mask", "penalise", "sample"] * 2


def test_a_stop_token_may_be_ignored_and_a_caller_may_end_a_reply(engine):
    orders = [
        (PROMPT, 5, Sampling(logit_bias={END: 100}, ignore_eos=x), None, {END}) for x in (0, 1)
    ]
    assert [each.tokens[len(PROMPT) :] for each in finished(engine, *orders)] == [[END], [END] * 5]
    cut = request_for(engine, PROMPT, 20)
    cut.until = lambda: len(cut.tokens) == len(PROMPT) + 3
    engine.wait_for([cut, other := request_for(engine, PROMPT, 20)])
    assert cut.is_cut and cut.tokens == other.tokens[: len(PROMPT) + 3]


def test_a_failure_ends_its_own_request_alone(engine):
    faulty = request_for(engine, PROMPT, 9)
    faulty.until = lambda: 1 / 0
    engine.submit(faulty)
    failed, other = finished(engine, (PROMPT, 9, Sampling(), Ladder(4)), (PROMPT, 9))
    assert isinstance(failed.error, InputError) and len(failed.tokens) == len(PROMPT) + 4
    assert isinstance(faulty.error, ZeroDivisionError)
    assert other.error is None and other.tokens == finished(engine, (PROMPT, 9))[0].tokens


def test_a_dropped_request_frees_its_pages_and_its_place_with_no_step(engine):
    while engine.advance():
        pass
    asked = [request_for(engine, [n], 9) for n in range(7)]
    for each in asked:
        engine.submit(each)
    assert engine.load == (0, 7, 0, 16)
    engine.advance()
    assert engine.load == (3, 4, 3, 16)
    engine.drop(asked[5])
    assert engine.load == (3, 3, 3, 16) and asked[5] not in engine.scheduler
    for each in asked:
        engine.drop(each)
    assert engine.load == (0, 0, 0, 16)


def test_a_request_may_be_dropped_in_the_middle_of_a_step(engine):
    first, second = (request_for(engine, [n], 9) for n in range(2))
    first.until = lambda: engine.drop(second) or False
    engine.submit(first), engine.submit(second)
    while not second.is_dropped:
        engine.advance()
    assert engine.load.running == 1
    engine.wait_for([first])
    assert first.tokens == finished(engine, ([0], 9))[0].tokens


def test_an_engine_at_rest_keeps_no_request(engine):
    rng, alive = random.Random(0), weakref.WeakSet()
    for order in orders(rng, 60):
        alive.add(request := request_for(engine, *order))
        engine.submit(request)
    del request
    while engine.advance():
        if rng.random() < 0.1 and (some := list(alive)):
            engine.drop(rng.choice(some))
        some = None
    gc.collect()
    assert not alive and engine.load == (0, 0, 0, 16)


def test_replies_follow_a_schema_and_then_stop(engine, grammars, tokenizer):
    properties = {
        "é": {"enum": ["x", "日本"]},
        "n": {"type": "integer", "minimum": 3, "maximum": 12},
    }
    schema = {"properties": properties, "required": ["é", "n"], "additionalProperties": False}
    grammar = grammars.compile(f'start: /[a-z]{{3}}/ "|" {json_rule(schema | OBJECT)}')
    spaces = dict.fromkeys(tokenizer.encode(" \n\r\t"), -100)
    samplings = [Sampling(9.0, seed=n, logit_bias=spaces, ignore_eos=n % 2) for n in range(8)]
    asked = finished(engine, *(([1], 60, each, grammar, {END}) for each in samplings))
    texts = {tokenizer.decode(each.tokens[1:-1]) for each in asked}
    assert all(each.stopped for each in asked) and len(texts) == len(asked)
    for text in texts:
        made = json.loads(text[4:])
        assert made.keys() == {"é", "n"} and made["é"] in ("x", "日本") and 3 <= made["n"] <= 12


def test_a_model_cannot_fill_its_json_with_spaces(engine, grammars, tokenizer):
    (space,), (end,) = tokenizer.encode(" "), tokenizer.encode("}")
    sampling = Sampling(logit_bias={space: 100, end: 50})
    grammar = grammars.compile(f"start: {json_rule(OBJECT)}")
    (request,) = finished(engine, ([1], 60, sampling, grammar, {END}))
    assert request.stopped and json.loads(tokenizer.decode(request.tokens[1:-1])) == {}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ("{}", "must be a JSON schema"),
        ({"const": {1, 2}}, "is not JSON"),
        ({"type": "text"}, "Invalid type: text"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)"}, "look-ahead"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "#"}, "no text can follow it"),
        ({"enum": [*range(10_000)]}, "more than 10,000 values"),
    ],
)
def test_a_schema_that_cannot_be_followed_is_refused_with_the_cause(grammars, schema, cause):
    with pytest.raises(InputError, match=f"^json_schema .*{cause}"):
        grammars.compile(f"start: {json_rule(schema)}")


def test_a_long_chain_of_references_does_not_overflow_the_stack(grammars):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(4900)}
    schema = {"$defs": links | {"d4900": {"type": "null"}}, "$ref": "#/$defs/d0"}
    assert grammars.compile(f"start: {json_rule(schema)}").matcher().compute_ff_bytes() == b"null"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_history_of_several_chunks_reaches_its_own_seat(device):
    """With no model: each token of the text, and no other, is penalised."""
    decoder = SimpleNamespace(vocabulary=5000, description=lambda: None)
    chosen = sizes.holding(sizes.Tuning(16, 2, (1,), 1), {}, 4200, 4200)
    runner = StepRunner(Plans(decoder, chosen, Compiler(find_target(device))))
    texts = [[*range(4200, 0, -1)][:-1], [*range(2048)]]
    for number, text in enumerate(texts):
        request = TextRequest(text, 1, Sampling(repetition_penalty=2))
        runner._take(Mock(request=request, cached=len(text)), number)
    runner._send_edits()
    got = np.asarray(runner._penalised(np.ones((2, 5000), np.float32), None))
    assert [np.flatnonzero(row == 0.5).tolist() for row in got] == [sorted(x) for x in texts]
