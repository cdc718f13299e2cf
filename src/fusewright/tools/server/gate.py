"""Decides who may call, and sees that every answer is counted and every error has one form."""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fusewright.tools.server.metrics import ServerMetrics
from fusewright.tools.server.refusals import HttpRefusal, refusal_for
from fusewright.tools.server.settings import ServerSettings

_LINGER_SECONDS = 10
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal")  # public DNS has no such names
_OF_PROXIES = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


class RequestGate:
    def __init__(self, app: ASGIApp, settings: ServerSettings, metrics: ServerMetrics) -> None:
        self._app, self._settings, self._metrics = app, settings, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, status = Headers(scope=scope), None
        is_unread = headers.get("content-length", "0") != "0" or "transfer-encoding" in headers

        async def receiving() -> Message:
            nonlocal is_unread
            message = await receive()
            is_unread = message.get("more_body", False)
            return message

        async def sending(message: Message) -> None:
            nonlocal status
            if status is None:
                status = message["status"]
                route = getattr(scope.get("route"), "name", "none")
                self._metrics.responses.labels(route, status).inc()
            elif is_unread and not message.get("more_body"):
                await send({**message, "more_body": True})
                await _discard_body(receive)
                message = {"type": "http.response.body"}
            await send(message)

        try:
            self._check(scope, headers)
            await self._app(scope, receiving, sending)
        except Exception as error:  # further out, it would be logged with its message
            refusal = refusal_for(error)
            error.__traceback__ = error.__context__ = None  # cycles, which hold the whole body
            if status is None:
                await refusal.response()(scope, receive, sending)

    def _check(self, scope: Scope, headers: Headers) -> None:
        key = self._settings.api_key
        if scope["path"].removeprefix(scope.get("root_path", "")) == "/health":
            return
        if key is not None:  # which no stranger's page has
            _check_key(headers.get("authorization", ""), key)
        else:
            self._check_origin(headers.get("origin"))
            self._check_host(headers, (scope.get("server") or (None, None))[1])

    def _check_origin(self, origin: str | None) -> None:
        """A browser lets any page post to any address, but always says which page it was."""
        if origin is None or {origin, "*"} & {*self._settings.origins}:
            return
        if origin == "null" or origin.lower().startswith(("http:", "https:")):
            raise HttpRefusal(
                403,
                f"web pages of {origin} may not call this server; see --allow-origin",
                "origin_not_allowed",
            )

    def _check_host(self, headers: Headers, own_port: int | None) -> None:
        """A page can point its own name at this machine, and then read as if at home.

        It could add a proxy's header too, but its `Host` would still have this server's port.
        """
        try:
            address = urlsplit(f"//{headers.get('host', '')}")
            name, port = (address.hostname or "").removesuffix("."), address.port or 80
        except ValueError:
            raise HttpRefusal(400, "the Host header is not valid") from None
        is_listed = {name, "*"} & {each.lower() for each in self._settings.hosts}
        is_forwarded = port != own_port and any(each in headers for each in _OF_PROXIES)
        if not (is_listed or is_forwarded or _is_private(name)):
            raise HttpRefusal(
                403,
                f"this server is not known as {name}; see --allow-host, or --api-key",
                "host_not_allowed",
            )


async def _discard_body(receive: Receive) -> None:
    """A client that is cut off while it sends would never read why it was refused."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while (await asyncio.wait_for(receive(), 1)).get("more_body"):
                pass


def _check_key(authorization: str, key: str) -> None:
    scheme, _, given = authorization.partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), key.encode()):
        raise HttpRefusal(
            401,
            "the API key is wrong or missing; send it as `Authorization: Bearer KEY`",
            "invalid_api_key",
            headers={"www-authenticate": "Bearer"},
        )


def _is_private(name: str) -> bool:
    """Whether no stranger can choose where it leads."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return "." not in name or name.endswith(_PRIVATE_DOMAINS)
    return True
