"""Ranks as processes, under torchrun and with nothing to watch over them."""

import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
import transformers

from tests.llm.ranks import program
from tests.llm.tiny_checkpoints import logits_of

MODELS = "llama", "gpt_oss"  # a dense one, and one with experts
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

# The command, whose steps wait for a file once a reply has begun.
PACED = """
import os, time
from fusewright.llm.generator import Generator
from fusewright.tools.cli import main

def paced(self, step=Generator.step):
    while self.load.running and not os.path.exists(os.environ["GO_ON"]):
        time.sleep(0.01)
    return step(self)

Generator.step = paced
main()
"""


def torchrun(count):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(count)]
    return [*launcher, "--master-addr", "127.0.0.1", "--master-port", free_port()]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture
def started(child_environment):
    with ExitStack() as stack:

        def start(command, **variables):
            child = subprocess.Popen(command, env=child_environment | variables, **PIPES)
            stack.callback(stack.enter_context(child).terminate)
            return child

        yield start


def one_ranks_tokens(model):
    tokens = list(program.PROMPT)
    for _ in range(program.COUNT):
        tokens.append(int(logits_of(model, tokens)[-1].argmax()))
    return tokens[len(program.PROMPT) :]


def test_two_gloo_ranks_give_one_ranks_tokens_and_one_does_not_outlive_the_other(
    checkpoint, started
):
    folders, models = zip(*map(checkpoint, MODELS), strict=True)
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [sys.executable, program.__file__, "cpu", *folders]
    ranks = [started(command, RANK=rank, DYING="1", **group) for rank in "01"]
    outputs = [each.communicate(timeout=300) for each in ranks]
    for output, errors in outputs:
        tokens = [json.loads(line)["tokens"] for line in output.splitlines()]
        assert tokens == [*map(one_ranks_tokens, models)], errors
    assert [each.returncode for each in ranks] == [1, -signal.SIGKILL]
    assert "DeviceError: a rank has died" in outputs[0][1]


@pytest.mark.slow
def test_torchruns_sigterm_lets_a_served_reply_finish(checkpoint, started, tmp_path):
    pytest.importorskip("fastapi")
    from tests.tools.server.serving import COMPLETIONS, Caller, eventually, finish

    (folder, model), script, go_on = checkpoint("gpt_oss"), tmp_path / "paced.py", tmp_path / "go"
    script.write_text(PACED)
    options = ["--port", "0", "--target", "cpu", "--max-sequences", "1", "--context", "32"]
    child = started([*torchrun(2), script, "serve", folder, *options], GO_ON=str(go_on))
    before = [next(child.stderr)]
    while not before[-1].startswith("Serving"):
        before.append(next(child.stderr))
    server = Caller(int(re.search(r":(\d+)/v1", before[-1])[1]))
    body = {"prompt": program.PROMPT, "max_tokens": program.COUNT, "temperature": 0}
    request = server.begin(COMPLETIONS, body | {"ignore_eos": True})
    server.until(replies_running=1)
    child.terminate()
    eventually(lambda: not server.is_listening())
    go_on.touch()
    text = transformers.AutoTokenizer.from_pretrained(folder).decode(one_ranks_tokens(model))
    assert json.loads(finish(request)[1])["choices"][0]["text"] == text
    after = child.stderr.read()
    assert "DeviceError" not in after and "SIGKILL" not in after
    assert sum(line.startswith("Loading the weights") for line in before) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 2])
def test_ranks_on_gpus(checkpoint, started, count):
    """NCCL's steps are replayed with the CUDA graph. Ranks that share a GPU take gloo's."""
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    folders, models = zip(*map(checkpoint, MODELS), strict=True)
    child = started([*torchrun(count), program.__file__, "cuda", *folders])
    output, errors = child.communicate(timeout=300)
    assert child.returncode == 0, errors
    lines = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert sorted(x["tokens"] for x in lines) == sorted([*map(one_ranks_tokens, models)] * count)
    for line in lines:
        assert line["steps"] == ["broadcast", *["all_reduce"] * (4 + (count > 1)), "all_gather"]
        assert (line["host_calls"] == 0) == (count <= torch.cuda.device_count())
