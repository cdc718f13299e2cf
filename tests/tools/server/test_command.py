"""The command, and how its process ends."""

import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from fusewright.errors import InputError
from fusewright.tools.server import addresses
from tests.tools.server.serving import CHAT, ENDLESS, Caller, chunks_of, eventually, finish, running

# Steps wait for a line of input once a reply has some tokens.
PACED = """
import sys
from fusewright.llm.generator import Generator
from fusewright.tools.cli import main

def paced(self, step=Generator.step):
    if any(len(x.request.times) > 1 for x in self._engine.scheduler.running):
        Generator.step = step
        exec(input())
    return step(self)

Generator.step = paced
main()
"""


@pytest.fixture
def command(folder, generator, child_environment):
    """The generator has left its kernels in the cache."""

    @contextmanager
    def run(*options, **variables):
        line = [sys.executable, "-c", PACED, "serve", folder, "--port", "0", "--target", "cpu"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        line += ["--max-sequences", "2", *options]
        with subprocess.Popen(line, env=child_environment | variables, text=True, **pipes) as child:
            try:
                ready = next(each for each in child.stdout if each.startswith("Serving"))
                yield child, Caller(int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", ready)[1]))
            finally:
                child.kill()

    return run


def test_sigterm_lets_replies_finish_and_nothing_is_logged(command):
    key = {"authorization": "Bearer sesame"}
    with command("--served-model-name", "a", FUSEWRIGHT_API_KEY="sesame") as (child, server):
        assert server.call("/v1/models?secret")[0] == 401
        assert server.call(CHAT, {"messages": "secret"}, key)[0] == 400
        body = ENDLESS | {"model": "a", "max_tokens": 20}
        whole = server.begin(CHAT, body, key)
        eventually(lambda: b"replies_running 1" in server.call("/metrics", headers=key)[1])
        queued = server.begin(CHAT, body | {"stream": True, "n": 2}, key).getresponse()
        late, stalled = (server.begin(CHAT, b"{", key | {"content-length": "2"}) for _ in "ab")
        assert server.call("/health")[0] == 200
        child.send_signal(signal.SIGTERM)
        eventually(lambda: not server.is_listening())
        late.send(b"}")
        assert finish(late)[0] == finish(stalled)[0] == 503
        print(file=child.stdin, flush=True)
        assert json.loads(finish(whole)[1])["usage"]["completion_tokens"] == 20
        reasons = [each["choices"][0]["finish_reason"] for each in chunks_of(queued.read())]
        assert reasons.count("length") == 2
        assert (child.wait(120), child.stdout.read()) == (0, "")


def test_a_failed_device_ends_the_process_with_an_error(command):
    with command() as (child, server):
        failure = "from fusewright.errors import *; raise DeviceError('it fell off the bus')"
        print(failure, file=child.stdin, flush=True)
        assert server.refusal(CHAT, ENDLESS)[0] == 500
        assert child.wait(120) == 1
        assert child.stdout.read().endswith("error: the engine has failed: it fell off the bus\n")


def test_a_port_in_use_fails_before_the_model_is_looked_for(fusewright):
    with socket.create_server(("127.0.0.1", 0)) as other:
        status, _, errors = fusewright(f"serve ./absent --port {other.getsockname()[1]}")
    assert status == 1 and "in use" in errors and "--port" in errors


def test_a_port_is_held_but_closed_while_the_model_loads():
    with addresses.reserved("localhost", 0) as held:
        port = held.getsockname()[1]
        assert addresses.is_loopback(held) and not Caller(port).is_listening()
        with pytest.raises(InputError, match="in use"):
            addresses.reserved("127.0.0.1", port)


def test_a_port_can_be_taken_again_at_once(generator):
    with running(generator) as server:
        assert server.call("/health", headers={"connection": "close"})[0] == 200
    addresses.reserved("127.0.0.1", server.port).close()


def test_without_the_extra_it_says_what_to_install(fusewright, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    status, _, errors = fusewright("serve ./absent")
    assert status == 1 and "uvicorn" in errors and 'pip install ".[serve]"' in errors


def test_help_imports_none_of_the_extra(child_environment):
    line = [sys.executable, "-X", "importtime", "-m", "fusewright", "--help"]
    ran = subprocess.run(line, env=child_environment, capture_output=True, text=True, check=True)
    assert "serve" in ran.stdout
    assert not re.search(r"\| +(fastapi|uvicorn|pydantic|prometheus_client)$", ran.stderr, re.M)


def test_the_benchmark_rehearses(folder):
    line = [sys.executable, Path(__file__).parents[3] / "benchmarks" / "serve.py", "speed", folder]
    line += ["--paced", "10000", "--streams", "2", "--tokens", "8", "--target", "cpu"]
    assert subprocess.check_output(line, text=True).count("2 streams:") == 3
