"""Sending requests: finding the leader among the coordinators, and retrying until one answers."""

from __future__ import annotations

import json
import math
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPMessage, HTTPResponse
from typing import Any, NoReturn, TypeVar

from . import _credential
from ._discovery import SYSTEM_SOCKET, Config
from ._endpoint import Endpoint
from ._errors import ApiError, Error, Unreachable, Untrusted
from ._transport import BROKEN, Absent, Request, send

# How long a request is retried. It outlasts a takeover, even one that waits for NATS to elect a leader.
FAILOVER_TIMEOUT = 20.0
RETRY_INTERVAL = 0.1
# The age at which a login node's token is replaced. The rest of its life allows for a difference between clocks.
RENEW_AFTER = 30.0

T = TypeVar("T")


class Abandoned(Exception):
    """The caller no longer wants the reply."""


class _TakenOver(ConnectionError):
    def __init__(self, leader: int) -> None:
        super().__init__("another has taken over")
        self.leader = leader


@dataclass(frozen=True)
class Reply:
    headers: HTTPMessage
    body: bytes

    def json(self) -> Any:
        try:
            return json.loads(self.body)
        except ValueError:
            raise Error("cannot read the server's answer; check that the URL names a neap coordinator") from None


def _never() -> bool:
    return False


def _read(response: HTTPResponse) -> Reply:
    with response:
        return Reply(response.headers, response.read())


class Api:
    """Threads may share one, since each request has a connection of its own."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._leader = 0
        self._token, self._token_time = config.token, time.time()
        self._renewal = threading.Lock()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a job or a client holds your token, so it cannot be pickled; pass `job.id` to `neap.job`")

    def get(self, path: str) -> Reply:
        return self._with_failover(Request("GET", path), _read, _never)

    def post(self, path: str, body: object = None) -> Any:
        """Every try carries the same idempotency key, so the change is made once."""
        request = Request("POST", path, json.dumps(body).encode(), uuid.uuid4().hex)
        return self._with_failover(request, _read, _never).json()

    def stream(self, path: str, gives_up: Callable[[], bool]) -> HTTPResponse:
        return self._with_failover(Request("GET", path), lambda response: response, gives_up)

    def get_through_outages(self, path: str, deadline: float = math.inf) -> Reply:
        """Retries for as long as the cluster is down. At the deadline it raises `Abandoned`, with the last failure."""
        while True:
            try:
                return self._with_failover(Request("GET", path), _read, lambda: time.monotonic() >= deadline)
            except Untrusted:
                raise
            except (Unreachable, ApiError) as error:
                if isinstance(error, ApiError) and error.http_status not in (429, 503):
                    raise
                time.sleep(2 * RETRY_INTERVAL)
                if time.monotonic() >= deadline:
                    raise Abandoned(str(error)) from None

    def _with_failover(self, request: Request, take: Callable[[HTTPResponse], T], gives_up: Callable[[], bool]) -> T:
        """Tries the endpoints in turn. It gives up after one pass if no coordinator is there at all."""
        endpoints, began, at = self.config.endpoints, time.monotonic(), self._leader
        # The last failure of a coordinator that accepted the connection.
        problem: Error | None = None
        untrusted: Error | None = None
        absent: list[str] = []
        caution = ""
        may_have_acted = "" if request.method == "GET" else ". Look in `neap jobs` first: the change may have been made"
        while True:
            for _ in endpoints:
                following = (at + 1) % len(endpoints)
                try:
                    response = send(
                        endpoints[at], request, self._fresh_token(), partial(self._on_silence, at, gives_up)
                    )
                    if 200 <= response.status < 300:
                        self._leader = at
                        return take(response)
                    message, code = _read_failure(response)
                    if response.status != 503:
                        advice = self._token_advice() if response.status == 401 else ""
                        raise ApiError(message + advice + caution, code, response.status)
                    problem = ApiError(message, code, response.status)
                    caution = caution if response.getheader("retry-after") else may_have_acted
                except Untrusted as error:
                    untrusted = Untrusted(f"{error}{self._token_advice()}")
                except Absent as error:
                    absent.append(str(error))
                except BROKEN as error:
                    problem, caution = Unreachable(f"{endpoints[at]} did not answer ({error})"), may_have_acted
                    following = error.leader if isinstance(error, _TakenOver) else following
                at = following
            if problem is None:
                raise untrusted or Unreachable(f"no coordinator at {' or '.join(absent)}; {_advice(endpoints[0])}")
            if gives_up() or time.monotonic() - began > FAILOVER_TIMEOUT:
                if isinstance(problem, ApiError):
                    raise ApiError(f"{problem}{caution}", problem.code, problem.http_status)
                raise Unreachable(f"{problem}{caution}")
            time.sleep(RETRY_INTERVAL)

    def _on_silence(self, waited_for: int, gives_up: Callable[[], bool]) -> None:
        """Ends a wait once another coordinator leads. A frozen or isolated one accepts a request and never answers."""
        if gives_up():
            raise Abandoned
        for at in range(len(self.config.endpoints)):
            if at != waited_for and self._leads(at):
                raise _TakenOver(at)

    def _leads(self, at: int) -> bool:
        def give_up() -> None:
            raise TimeoutError

        try:
            reply = _read(send(self.config.endpoints[at], Request("GET", "/v1/status"), self._fresh_token(), give_up))
            return bool(reply.json().get("leading"))
        except (Error, Absent, *BROKEN):
            return False

    def _fresh_token(self) -> str | None:
        with self._renewal:
            if self.config.login_node and not 0 <= time.time() - self._token_time < RENEW_AFTER:
                # While the service restarts, the last token still holds.
                with suppress(Unreachable):
                    self._token = _credential.of_login_node(self.config.login_node).token
                    self._token_time = time.time()
            return self._token

    def _token_advice(self) -> str:
        if self.config.token_file:
            return f". The token is from {self.config.token_file}; delete that, or `neap login` again"
        if self.config.login_node:
            return ". The token is from this login node; ask an administrator whether it is still trusted"
        return ""


def _read_failure(response: HTTPResponse) -> tuple[str, str | None]:
    with suppress(Error):
        match _read(response).json():
            case {"error": str(message), "code": str(code)}:
                return message, code
            case {"error": str(message)}:
                return message, None
    return f"the server answered {response.status} {response.reason}; is it neap?", None


def _advice(absent: Endpoint) -> str:
    if not absent.is_socket:
        return "check that it runs, and the URL's host and port, which is usually 7410"
    if absent.place == SYSTEM_SOCKET:
        return "on a server, see `systemctl status neap-coordinator`"
    return "start a personal cluster with `neap up`, `neap login` to a shared one, or check NEAP_URL"
