"""A server on a thread of the test's process, and plain ways to call one."""

import http.client
import json
import socket
import threading
import time
from contextlib import contextmanager

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fusewright.tools.server import addresses
from fusewright.tools.server.driver import BatchDriver
from fusewright.tools.server.listening import DrainingServer
from fusewright.tools.server.settings import ServerSettings

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"messages": HELLO, "ignore_eos": True}


class Caller:
    def __init__(self, port):
        self.port = port

    def openai(self, key="none"):
        url = f"http://127.0.0.1:{self.port}/v1"
        return pytest.importorskip("openai").OpenAI(base_url=url, api_key=key, max_retries=0)

    def begin(self, path, body=None, headers=None, method=None):
        """The connection, with the request sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def call(self, *request, **options):
        return finish(self.begin(*request, **options))

    def refusal(self, *request, **options):
        """The status and the error, which must be in OpenAI's form."""
        status, data, headers = self.call(*request, **options)
        assert headers["content-type"] == "application/json"
        ((key, error),) = json.loads(data).items()
        assert key == "error" and set(error) == {"message", "type", "param", "code"}
        return status, error

    def metrics(self):
        families = text_string_to_metric_families(self.call("/metrics")[1].decode())
        return {
            " ".join([each.name.removeprefix("fusewright_"), *each.labels.values()]): each.value
            for family in families
            for each in family.samples
        }

    def until(self, **values):
        eventually(lambda: values.items() <= self.metrics().items())

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def finish(connection):
    response = connection.getresponse()
    try:
        return response.status, response.read(), response.headers
    finally:
        connection.close()


def chunks_of(data):
    *events, done, rest = data.decode("ascii").split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(each.removeprefix("data: ")) for each in events]


def eventually(is_so):
    """The limit only keeps a failure from being a hang."""
    deadline = time.monotonic() + 120
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def running(generator, **options):
    settings = ServerSettings(["org/tiny"], **options)
    driver = BatchDriver(generator, settings.max_queue)
    server = DrainingServer(driver, settings)
    with addresses.reserved("127.0.0.1", 0) as listener:
        addresses.listen(listener)
        caller = Caller(listener.getsockname()[1])
        caller.driver, caller.server, caller.listener = driver, server, listener
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield caller
        finally:
            server.should_exit = server.force_exit = True
            thread.join()
            driver.close()
