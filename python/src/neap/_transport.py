"""One request to one coordinator."""

from __future__ import annotations

import io
import socket
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http.client import HTTPException, HTTPResponse
from typing import Any, cast

from . import _tls
from ._endpoint import Endpoint, parse_urls
from ._errors import ConfigError, Unreachable, Untrusted

CONNECT_TIMEOUT = 5.0
# Longer than the coordinator ever delays a reply.
REPLY_TIMEOUT = 60.0
SILENCE_INTERVAL = 0.5
# After one of these, the request may have arrived.
BROKEN = (OSError, HTTPException)


class Absent(Exception):
    """Nothing accepted the connection, so nothing was sent."""


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    body: bytes = field(default=b"", repr=False)
    key: str | None = None


def send(endpoint: Endpoint, request: Request, token: str | None, on_silence: Callable[[], None]) -> HTTPResponse:
    """Follows a standby's referral to the leader. `on_silence` is called while a reply is awaited, and may raise."""
    reply = _send_once(endpoint, request, token, on_silence)
    leader, leave = reply.getheader("neap-leader"), reply.getheader("neap-pass")
    if not (endpoint.is_socket and leader and leave):
        return reply
    try:
        referred = _send_once(parse_urls(leader, "the leader's url")[-1], request, leave, on_silence)
    except Absent:
        return reply
    except BaseException:
        reply.close()
        raise
    reply.close()
    return referred


def _send_once(endpoint: Endpoint, request: Request, token: str | None, on_silence: Callable[[], None]) -> HTTPResponse:
    head = [f"{request.method} {request.path} HTTP/1.1", "Host: neap", "Connection: close"]
    if token := (token or "").strip():
        if not (token.isascii() and token.isprintable()):
            raise ConfigError("the token has characters that no token has; copy it again, or run `neap login`")
        head.append(f"Authorization: Bearer {token}")
    if request.key:
        head.append(f"Idempotency-Key: {request.key}")
    if request.method != "GET":
        head += ["Content-Type: application/json", f"Content-Length: {len(request.body)}"]
    stream = _connect(endpoint, _tls.pin_in(token))
    reply = HTTPResponse(cast(socket.socket, _Reader(stream, on_silence)), method=request.method)
    try:
        stream.settimeout(REPLY_TIMEOUT)
        try:
            stream.sendall("\r\n".join([*head, "", ""]).encode() + request.body)
        except (BrokenPipeError, ConnectionResetError):
            # A server that refuses a large body says why before it has read all of it.
            pass
        stream.settimeout(SILENCE_INTERVAL)
        reply.begin()
    except BaseException:
        reply.close()
        raise
    return reply


def _connect(endpoint: Endpoint, pin: str | None) -> socket.socket:
    """Opens a connection on which it is safe to send a token that has this pin."""
    if endpoint.scheme == "http" and pin is not None:
        raise Untrusted(f"cannot trust {endpoint}: it has no TLS, and this token is for https://; change the URL")
    try:
        if endpoint.scheme == "https":
            return _tls.connect(endpoint, pin, CONNECT_TIMEOUT)
        if endpoint.scheme == "http":
            return socket.create_connection((endpoint.place, endpoint.port), CONNECT_TIMEOUT)
        with socket.socket(socket.AF_UNIX) as stream:
            stream.settimeout(CONNECT_TIMEOUT)
            stream.connect(endpoint.place)
            return stream.dup()
    except PermissionError as error:
        advice = "it is a personal cluster of another user's, or a folder on its path is closed to you"
        raise Unreachable(f"cannot use {endpoint} ({error.strerror}); {advice}") from None
    except (OSError, UnicodeError) as error:
        # A server that dies during the handshake has not failed a check.
        if isinstance(error, ssl.SSLError) and not isinstance(error, (ssl.SSLEOFError, ssl.SSLZeroReturnError)):
            advice = "use a token from that cluster, whole, and the server's name as `neap init` was given it"
            why = getattr(error, "verify_message", None) or error.strerror
            raise Untrusted(f"cannot trust {endpoint} ({why}); {advice}") from None
        raise Absent(f"{endpoint} ({getattr(error, 'strerror', None) or error})") from None


class _Reader(io.RawIOBase):
    """Reads a socket through short timeouts. The socket's own file cannot be read again after one."""

    def __init__(self, stream: socket.socket, on_silence: Callable[[], None]) -> None:
        self._stream, self._on_silence = stream, on_silence

    def makefile(self, _mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        began = time.monotonic()
        while True:
            try:
                return self._stream.recv_into(buffer)
            except TimeoutError:
                if time.monotonic() - began > REPLY_TIMEOUT:
                    raise
            self._on_silence()

    def close(self) -> None:
        self._stream.close()
        super().close()
