"""Reading the output of a job's tasks."""

from __future__ import annotations

import re
import struct
import time
import uuid
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from ._api import Api
from ._errors import ApiError, OutputLost
from ._status import Status

Stream = Literal["stdout", "stderr"]

FRAME = struct.Struct("<BI")
STREAMS = {1: "stdout", 2: "stderr"}
# A carriage return ends a line too, for progress bars.
LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")
MAX_LINE_BYTES = 1 << 20
POLL_INTERVAL = 0.2
# How long a follower waits for a node that cannot be reached.
NODE_TIMEOUT = 300.0


@dataclass(frozen=True)
class Selection:
    rank: int | None = None
    attempt: int | None = None
    stream: Stream | None = None

    def __post_init__(self) -> None:
        if self.stream not in (None, *STREAMS.values()):
            raise ValueError(f"stream cannot be {self.stream!r}; choose 'stdout' or 'stderr', or leave it out for both")

    def tasks(self, detail: dict[str, Any]) -> list[dict[str, Any]]:
        begun = (task for task in detail["tasks"] if task["state"] != "planned")
        return [
            task for task in begun if self.rank in (None, task["index"]) and self.attempt in (None, task["attempt"])
        ]


class _Task:
    """A place in one task's output. It gives whole lines, so that streams and tasks never mix within one."""

    def __init__(self, api: Api, job: int, task: int, stream: Stream | None, follows: bool) -> None:
        self._api, self._job, self._stream, self._follows = api, job, stream, follows
        # A task waits for a named reader instead of dropping output.
        self._path = f"/v1/tasks/{task}/output?job={job}" + (f"&reader={uuid.uuid4().hex}" if follows else "")
        self._unfinished = dict.fromkeys(STREAMS, b"")
        self._heard_at = time.monotonic()
        self.offset, self.done = 0, False

    def read(self, waits: bool = False) -> list[str]:
        lines = []
        frames, at = self._fetch(waits), 0
        while at < len(frames):
            stream, length = FRAME.unpack_from(frames, at)
            at += FRAME.size + length
            if stream in STREAMS and self._stream in (None, STREAMS[stream]):
                held = self._unfinished[stream] + frames[at - length : at]
                end = max(held.rfind(b"\n"), held.rfind(b"\r")) + 1
                lines += LINE.findall(held, 0, end)
                self._unfinished[stream] = held[end:]
        for stream, rest in self._unfinished.items():
            if rest and (self.done or len(rest) > MAX_LINE_BYTES):
                lines.append(rest)
                self._unfinished[stream] = b""
        return [line.decode(errors="replace") for line in lines]

    def _fetch(self, waits: bool) -> bytes:
        path = f"{self._path}&offset={self.offset}" + ("&wait=true" if waits else "")
        try:
            reply = self._api.get_through_outages(path) if self._follows else self._api.get(path)
        except ApiError as error:
            if error.code not in ("output-gone", "node-unreachable", "node-failed"):
                raise
            is_patient = self._follows and time.monotonic() - self._heard_at < NODE_TIMEOUT
            if is_patient and error.code == "node-unreachable":
                time.sleep(POLL_INTERVAL)
            else:
                # One silent node must not hide the others' output.
                warnings.warn(f"some of job {self._job}'s output cannot be read: {error}", OutputLost, stacklevel=2)
                self.done = True
            return b""
        self._heard_at, self.offset = time.monotonic(), int(reply.headers["neap-next-offset"])
        if dropped := int(reply.headers["neap-dropped"]):
            message = f"about {dropped} bytes of job {self._job}'s output were not kept; `output` keeps all of it"
            warnings.warn(message, OutputLost, stacklevel=2)
        self.done = reply.headers["neap-complete"] == "true" or not (self._follows or reply.body or dropped)
        return reply.body


def written(api: Api, job: int, selection: Selection) -> Iterator[str]:
    """Yields the lines that have been written so far, task by task."""
    detail = api.get(f"/v1/jobs/{job}").json()
    for element in _elements(detail):
        yield from written(api, element, selection)
    for view in selection.tasks(detail):
        task = _Task(api, job, view["id"], selection.stream, follows=False)
        while not task.done:
            yield from task.read()


def follow(api: Api, job: int, selection: Selection) -> Iterator[str]:
    """Yields lines until the job ends. Ranks and replicas take turns, and each one's attempts come in order."""
    begun: set[int] = set()
    reading: dict[tuple[int, int | None], _Task] = {}
    detail = api.get_through_outages(f"/v1/jobs/{job}").json()
    if elements := _elements(detail):
        for element in elements:
            yield from follow(api, element, selection)
        return
    while True:
        for view in selection.tasks(detail):
            place = view["index"], (view.get("replica") or {}).get("rank")
            if view["id"] not in begun and place not in reading:
                begun.add(view["id"])
                reading[place] = _Task(api, job, view["id"], selection.stream, follows=True)
        if not reading and Status.of(detail).finished:
            return
        query = "" if reading else f"?after={detail['revision']}"
        is_idle = len(reading) > 1
        for place, task in list(reading.items()):
            before = task.offset
            # Waiting for one of several would hold up the others.
            yield from task.read(waits=len(reading) == 1)
            is_idle &= task.offset == before
            if task.done:
                del reading[place]
        if is_idle:
            time.sleep(POLL_INTERVAL)
        detail = api.get_through_outages(f"/v1/jobs/{job}{query}").json()


def _elements(detail: dict[str, Any]) -> range:
    """An array's elements have the ids after its own."""
    return range(detail["id"] + 1, detail["id"] + 1 + (detail.get("array") or {}).get("size", 0))
