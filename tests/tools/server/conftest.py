import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import fusewright as fw
from fusewright.llm.requests import TextRequest

pytest.importorskip("fastapi")

TEMPLATE = (
    "{% for t in tools or [] %}[tool]{{ t.function.name }}{% endfor %}"
    "{% if reasoning_effort %}[{{ reasoning_effort }}]{% endif %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    import torch
    import transformers

    from tests.llm.tiny_checkpoints import END, write_tokenizer

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    sizes |= {"vocab_size": END + 1, "num_hidden_layers": 1, "max_position_embeddings": 256}
    config = transformers.LlamaConfig(**sizes, eos_token_id=END, initializer_range=0.2)
    torch.manual_seed(0)
    made = tmp_path_factory.mktemp("served")
    transformers.LlamaForCausalLM(config).save_pretrained(made)
    write_tokenizer(made, TEMPLATE)
    return made


@pytest.fixture(scope="package")
def generator(folder):
    made = fw.Generator(folder, "cpu", max_sequences=2, resident=True)
    made._engine.plans.compile = None  # no request may need it
    return made


@pytest.fixture
def start(generator):
    """Starts a server with some settings. The tests take turns, so they can share a generator."""
    from tests.tools.server.serving import running

    with ExitStack() as servers:
        yield lambda **settings: servers.enter_context(running(generator, **settings))


@pytest.fixture
def server(start):
    return start()


@pytest.fixture
def client(server):
    with server.openai() as made:
        yield made


@pytest.fixture
def script(generator, monkeypatch):
    """Gives what has the model write a text, and then end."""

    def dictate(text):
        tokens, add = generator._text.encode(f"{text}<end>", chat=False), TextRequest.add

        def dictated(request, token, time, scores=None):
            place = min(len(request.tokens) - request.prompt, len(tokens) - 1)
            add(request, tokens[place], time, scores and scores._replace(token=tokens[place]))

        monkeypatch.setattr(TextRequest, "add", dictated)

    return dictate


@pytest.fixture
def pace(generator, monkeypatch):
    """Steps wait while any reply has that many `tokens`."""
    pace, step = SimpleNamespace(tokens=3), generator.step

    def paced():
        scheduler = generator._engine.scheduler
        going = [each.request for each in scheduler.running.copy()]
        if any(len(x.tokens) - x.prompt >= pace.tokens and not x.is_over for x in going):
            time.sleep(0.005)
            return True
        return step()

    monkeypatch.setattr(generator, "step", paced)
    return pace
