"""Asking the shim of this process's task, or a login node's service, for a credential."""

from __future__ import annotations

import json
import os
import socket
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ._errors import Unreachable

# A login node may have to ask a directory server for the user's name.
TIMEOUT = 30
MAX_ANSWER_BYTES = 64 << 10
MAX_ANCESTORS = 256
PEER = struct.Struct("iII")


@dataclass(frozen=True)
class Credential:
    urls: list[str]
    #: The path of a coordinator's socket on its own host.
    socket: str | None
    token: str | None = field(repr=False)


def of_job() -> Credential | None:
    """Returns `None` outside a job."""
    if sys.platform != "linux":
        return None
    for name, shim in _names():
        with socket.socket(socket.AF_UNIX) as stream:
            # Anyone can listen on an abstract name, so the listener is checked before it is believed or waited for.
            stream.setblocking(False)
            try:
                stream.connect(f"\0{name}")
                pid, uid, _ = PEER.unpack(stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, PEER.size))
                is_shim = pid == shim if shim else uid in (0, os.geteuid())
                # A refusal means that the variable was inherited from another job.
                if is_shim and isinstance(answer := _read_answer(stream), Credential):
                    return answer
            except TimeoutError:
                # Going on would send the job's requests to whatever other cluster its user knows.
                raise Unreachable("this job's shim does not answer; tell an administrator") from None
            except (OSError, ValueError):
                continue
    return None


def of_login_node(path: str) -> Credential:
    try:
        with socket.socket(socket.AF_UNIX) as stream:
            stream.connect(path)
            answer = _read_answer(stream)
    except (OSError, ValueError) as error:
        advice = "see `systemctl status neap-login-node`, or use `neap login`"
        raise Unreachable(f"this login node does not answer at {path} ({error}); {advice}") from None
    if isinstance(answer, str):
        raise Unreachable(answer)
    return answer


def _names() -> Iterator[tuple[str, int | None]]:
    """Yields the sockets that a shim may have, each with the process that must be listening, if that is known."""
    if name := os.environ.get("NEAP_TASK_SOCKET"):
        yield name, None
    # The shim leads the session, unless a process has made another. Then it is an ancestor.
    if leader := os.getsid(0):
        yield f"neap-shim/{leader}", leader
    pid = os.getppid()
    for _ in range(MAX_ANCESTORS):
        if not pid:
            return
        yield f"neap-shim/{pid}", pid
        pid = _parent_of(pid)


def _parent_of(pid: int) -> int:
    try:
        # The process's name comes first, and may have spaces and brackets.
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    except (OSError, ValueError, IndexError):
        return 0


def _read_answer(stream: socket.socket) -> Credential | str:
    """Returns a credential, or why there is none."""
    stream.settimeout(TIMEOUT)
    with stream.makefile("rb") as reader:
        answer = json.loads(reader.read(MAX_ANSWER_BYTES))
    match answer:
        case {"Ok": {"urls": list(urls)} as given}:
            return Credential(urls, given.get("socket"), given.get("token"))
        case {"Err": str(why)}:
            return why
    raise ValueError("its answer is not a credential")
