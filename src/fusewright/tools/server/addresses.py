"""Takes a port before the model is loaded. It needs none of the extra's libraries."""

from __future__ import annotations

import ipaddress
import socket

from fusewright.errors import InputError
from fusewright.tools.server.settings import PATIENCE_SECONDS


def reserved(host: str, port: int) -> socket.socket:
    """Connections are refused until it listens."""
    made = None
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0])  # IPv4 first
        made = socket.socket(family, kind, protocol)
        try:
            made.bind(address)
        except OSError:  # perhaps by the connections of a server that has just ended
            made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            made.bind(address)
    except (OSError, UnicodeError) as error:
        if made:
            made.close()
        reason = getattr(error, "strerror", None) or "not a host's name"
        raise InputError(
            f"cannot listen on {host!r}, port {port}: {reason}; see --host and --port"
        ) from None
    return made


def listen(listener: socket.socket) -> None:
    """Connections inherit these options."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux ends those whose reader has stopped
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, PATIENCE_SECONDS * 1000)
    listener.listen(socket.SOMAXCONN)


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
