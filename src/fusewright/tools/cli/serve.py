"""The `serve` command. Its libraries are imported only once it runs."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Annotated

import typer

from fusewright.errors import UnsupportedError
from fusewright.llm.ranks import launched
from fusewright.tools.cli.language_models import (
    Adapter,
    CacheBytes,
    Context,
    LanguageModel,
    MaxSequences,
    Target,
    Weights,
    open_generator,
)
from fusewright.tools.server import addresses
from fusewright.tools.server.settings import MAX_BODY_BYTES, MAX_QUEUE, ServerSettings

_LIBRARIES = ("fastapi", "uvicorn", "prometheus_client")


def serve(
    model: LanguageModel,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="FUSEWRIGHT_API_KEY", help="A key that clients must send.")
    ] = None,
    served_model_name: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="What requests call the model, if not MODEL."),
    ] = None,
    max_queue: Annotated[
        int, typer.Option(min=0, help="The most replies that wait for the batch; more get 429.")
    ] = MAX_QUEUE,
    max_body_bytes: Annotated[
        int, typer.Option(min=1, help="The largest request; a larger one gets 413.")
    ] = MAX_BODY_BYTES,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="An origin whose web pages may call the server."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A public name that leads to a loopback server."),
    ] = None,
    weights: Weights = None,
    adapter: Adapter = None,
    context: Context = None,
    cache_bytes: CacheBytes = None,
    max_sequences: MaxSequences = None,
    target: Target = "auto",
) -> None:
    """Serve a language model over HTTP, in OpenAI's protocol."""
    if missing := [name for name in _LIBRARIES if find_spec(name) is None]:
        raise UnsupportedError(
            f'serving needs {", ".join(missing)}, of the extra "serve": '
            'run pip install ".[serve]" in a checkout'
        )
    settings = ServerSettings(
        served_model_name or [model],
        api_key,
        max_queue,
        max_body_bytes,
        allow_origin or (),
        [host, *(allow_host or ())],
    )
    load = partial(
        open_generator,
        model,
        target,
        weights=weights,
        adapter=adapter,
        context=context,
        cache_bytes=cache_bytes,
        max_sequences=max_sequences,
        resident=True,
    )
    if launched.rank():
        load()  # which follows rank 0 to its end
        return
    with addresses.reserved(host, port) as listener:
        if not addresses.is_loopback(listener):  # it is meant to be reached, by whatever name
            settings = replace(settings, hosts=["*"])
        generator = load()
        from fusewright.tools.server import listening

        listening.run(generator, settings, listener)
