"""The routes, as an ASGI application that uvicorn or Ray Serve can run."""

from __future__ import annotations

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException

from fusewright.tools.server.bodies import ChatBody, CompletionBody
from fusewright.tools.server.driver import BatchDriver
from fusewright.tools.server.exchange import Exchanges
from fusewright.tools.server.gate import RequestGate
from fusewright.tools.server.refusals import HttpRefusal, json_response
from fusewright.tools.server.settings import ServerSettings


def application(driver: BatchDriver, settings: ServerSettings) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    exchanges, created = Exchanges(driver, settings), int(time.time())

    def described(name: str) -> dict[str, Any]:
        facts = {"created": created, "owned_by": "fusewright"}
        return {"id": name, "object": "model", **facts, "max_model_len": driver.generator.context}

    @app.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return exchanges.response(ChatBody)

    @app.post("/v1/completions")
    async def completions() -> Response:
        return exchanges.response(CompletionBody)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [*map(described, settings.names)]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(described(exchanges.known(name)))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        driver.check_health()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(driver.metrics.registry), media_type=kind)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        return HttpRefusal(error.status_code, message, headers=error.headers).response()

    app.add_middleware(RequestGate, settings, driver.metrics)
    if settings.origins:  # outermost, since a preflight has no key and errors need its headers
        app.add_middleware(
            CORSMiddleware, settings.origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app
