"""Errors in OpenAI's form, and a log of failures that holds nothing from a request."""

from __future__ import annotations

import json
import logging
import traceback
from collections.abc import Mapping
from typing import Any

from fastapi import Response

LOG = logging.getLogger("fusewright.server")

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# ASCII only, since some clients also end a stream's lines at U+2028 and the like.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode


class HttpRefusal(Exception):
    """Its message goes to the client alone."""

    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status, self.headers = status, headers
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, self.headers)


def invalid(param: str, reason: str, code: str = "invalid_value") -> HttpRefusal:
    return HttpRefusal(400, f"{param} {reason}", code, param)


def unsupported(param: str, detail: str = "") -> HttpRefusal:
    return invalid(param, f"is not supported{detail}", "unsupported_parameter")


def json_response(
    body: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def refusal_for(error: Exception) -> HttpRefusal:
    """A failure is logged with its type and its place. Its message may quote a prompt."""
    if isinstance(error, HttpRefusal):
        return error
    kind = type(error).__name__
    LOG.error("%s, at:\n%s", kind, "".join(traceback.format_tb(error.__traceback__)).rstrip())
    return HttpRefusal(500, f"the server failed with {kind}; its log says where", "internal_error")
