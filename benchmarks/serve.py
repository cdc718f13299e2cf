"""Starts `fusewright serve` on the loopback address, and measures it from another process.

    python benchmarks/serve.py speed MODEL [--streams 64] [--tokens 512] [--paced 10000]
    python benchmarks/serve.py clients MODEL    # a chat, and 32 clients together and then alone
    python benchmarks/serve.py soak MODEL [--requests 2000]

Further options go to the server. With `--paced`, a clock stands in for the device and gives that
many tokens/s, so what is left is the host's work: the scheduler, text and HTTP.
"""

import argparse
import asyncio
import http.client
import itertools
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import checkout

TOPICS = ("rain", "tea", "Mars", "bees", "chess", "salt", "owls", "Rome")
ASKS = ("What is {}?", "Write a poem about {}.", "Give three facts on {}.", "Why study {}?")
QUESTIONS = [ask.format(topic) for topic in TOPICS for ask in ASKS]


def paced_server(seconds, line):
    """Each step takes that long, two are queued ahead as on a GPU, and the tokens are prose."""
    from fusewright.llm.runner import StepRunner
    from fusewright.tools.cli import main, serve

    def opened(*given, real=serve.open_generator, **options):
        generator = real(*given, **options)
        type(generator._compiler.device).lookahead = 2
        prose.extend(
            generator._text.encode((checkout.ROOT / "README.md").read_text("utf-8"), chat=False)
        )
        return generator

    def decode(self, rows, settle):
        due[0] = ready = max(due[0], time.perf_counter()) + seconds
        made = [(prose[each.cached % len(prose)], None) for each in rows]
        return lambda: time.sleep(max(ready - time.perf_counter(), 0)) or made

    prose, due = [], [0.0]
    serve.open_generator, StepRunner.decode = opened, decode
    StepRunner.warm = StepRunner.read = lambda *_: None
    sys.argv = ["fusewright", *line]
    main()


@contextmanager
def served(model, options, step_seconds):
    program = [__file__, "child", str(step_seconds)] if step_seconds else ["-m", "fusewright"]
    line = [sys.executable, *program, "serve", model, "--port", "0", *options]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as child:
        try:
            for said in child.stderr:
                print(said, end="", file=sys.stderr, flush=True)
                if found := re.search(r"http://127\.0\.0\.1:(\d+)/v1", said):
                    yield int(found[1])
                    return
            sys.exit("the server did not start")
        finally:
            child.terminate()
            print(child.stderr.read(), end="", file=sys.stderr)


def metrics(port):
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        lines = connection.getresponse().read().decode().splitlines()
    pairs = (each.rsplit(" ", 1) for each in lines if not each.startswith("#"))
    return {name.removeprefix("fusewright_"): float(value) for name, value in pairs}


async def post(port, question, leaves=False, **options):
    """The raw response. A plain socket leaves the cores to the server."""
    body = json.dumps({"messages": [{"role": "user", "content": question}], **options})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"Host: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
    writer.write(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    if not leaves:
        data = await reader.read()
        assert data.startswith(b"HTTP/1.1 200") and b'"finish_reason":"' in data, data[-500:]
    elif options["stream"]:
        data = await reader.readuntil(b"data: ")
    else:
        data = await asyncio.sleep(0.5)
    writer.close()
    return data


async def speed(port, options):
    asked = {"stream": True, "ignore_eos": True, "max_tokens": options.tokens, "temperature": 0.7}
    for _ in range(3):
        before, start = metrics(port), time.perf_counter()
        questions = itertools.islice(itertools.cycle(QUESTIONS), options.streams)
        answers = await asyncio.gather(*(post(port, each, **asked) for each in questions))
        seconds, after = time.perf_counter() - start, metrics(port)
        tokens, busy = (
            after[name] - before[name]
            for name in ("generation_tokens_total", "process_cpu_seconds_total")
        )
        chunks = sum(each.count(b"data: {") - 2 for each in answers)
        print(
            f"{options.streams} streams: {tokens / seconds:,.0f} tokens/s, {tokens / chunks:.2f} "
            f"tokens a chunk, {busy / tokens * 1e6:.0f} us of the server's CPU a token",
            flush=True,
        )


async def soak(port, options):
    """Every prompt is new, so the prefix cache fills. A tenth of the clients leave midway."""

    async def client(numbers):
        for number in numbers:
            leaves = number % 10 == 0
            asked = {"stream": number % 3 > 0, "seed": number, "temperature": 0.8}
            asked |= {"ignore_eos": leaves, "max_tokens": None if leaves else 4}
            asked |= {"logprobs": number % 7 == 0, "stop": "?!" if number % 4 else None}
            await post(port, f"{number}. {QUESTIONS[number % 32]}", leaves, **asked)

    for done in range(0, options.requests, 200):
        numbers = iter(range(done, done + 200))
        await asyncio.gather(*(client(numbers) for _ in range(16)))
        while (found := metrics(port))["replies_running"] + found["replies_waiting"]:
            await asyncio.sleep(0.1)
        dropped = found['replies_total{finish_reason="dropped"}']
        print(
            f"{done + 200:5} requests, {dropped:3.0f} dropped: "
            f"{found['process_resident_memory_bytes'] / 2**20:.1f} MiB resident, "
            f"{found['kv_cache_pages_held']:.0f} pages held, {found['process_open_fds']:.0f} files",
            flush=True,
        )


async def clients(port, options):
    from openai import OpenAI

    client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")

    def reply(messages, **more):
        stream = client.chat.completions.create(
            model=options.model, messages=messages, stream=True, max_tokens=32, **more
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in stream)

    def answer(number):
        message = {"role": "user", "content": QUESTIONS[number]}
        return reply([message], seed=number, temperature=number % 2)

    history = []
    for line in ("My name is Ada. Say hello.", "What is the capital of Peru?", "What is my name?"):
        history.append({"role": "user", "content": line})
        history.append({"role": "assistant", "content": reply(history)})
        print(f"> {line}\n{history[-1]['content']}", flush=True)
    with ThreadPoolExecutor(32) as pool:
        together = list(pool.map(answer, range(32)))
    same = sum(answer(number) == each for number, each in enumerate(together))
    print(f"{same} of 32 clients, half of them sampling, got the reply that they get alone")


def main():
    jobs = {each.__name__: each for each in (speed, clients, soak)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--paced", type=float, metavar="TOKENS_PER_SECOND")
    parser.add_argument("--requests", type=int, default=2000)
    options, rest = parser.parse_known_args()
    if options.job == "speed":
        rest += ["--max-sequences", str(options.streams)]
    with served(options.model, rest, options.paced and options.streams / options.paced) as port:
        asyncio.run(jobs[options.job](port, options))


if __name__ == "__main__":
    if sys.argv[1:2] == ["child"]:
        paced_server(float(sys.argv[2]), sys.argv[3:])
    else:
        main()
