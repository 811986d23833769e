"""Following any number of futures with two threads.

One reads the event stream, only to learn which jobs have changed. The other lists those jobs and settles their futures,
so a slow callback never makes the stream fall behind, and a missed event costs only time.
"""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ._api import Abandoned, Api
from ._errors import ApiError, Error, Untrusted
from ._future import Future
from ._status import Status
from ._transport import BROKEN

MAX_IDS = 1000
# Changes gather for this long, so that one request covers many.
GATHER_INTERVAL = 0.05
RETRY_INTERVAL = 0.5
CHECK_ALL_INTERVAL = 60.0


class Watcher:
    """Its threads run only while there are futures."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._condition = threading.Condition()
        self._futures: dict[int, Future[Any]] = {}
        self._changed: set[int] = set()

    def add(self, future: Future[Any]) -> None:
        with self._condition:
            if not self._futures:
                idle = threading.Event()
                for work in (self._listen, self._settle):
                    threading.Thread(target=work, args=[idle], name="neap-executor", daemon=True).start()
            self._futures[future.job.id] = future
            # It may have ended already.
            self._mark([future.job.id])

    def futures(self) -> list[Future[Any]]:
        with self._condition:
            return list(self._futures.values())

    def join(self) -> None:
        """Waits until every job has ended, and its payload is gone."""
        with self._condition:
            self._condition.wait_for(lambda: not self._futures)

    def look_up(self, jobs: list[int]) -> dict[int, Status]:
        found = {}
        for start in range(0, len(jobs), MAX_IDS):
            ids = ",".join(map(str, jobs[start : start + MAX_IDS]))
            found.update({view["id"]: Status.of(view) for view in self._api.get(f"/v1/jobs?all=true&id={ids}").json()})
        return found

    def _mark(self, jobs: Iterable[int]) -> None:
        with self._condition:
            self._changed.update(job for job in jobs if job in self._futures)
            if self._changed:
                self._condition.notify_all()

    def _listen(self, idle: threading.Event) -> None:
        while not idle.is_set():
            with suppress(Error, Abandoned, ValueError, *BROKEN), self._api.stream("/v1/stream", idle.is_set) as lines:
                event = b""
                while (line := lines.readline()) and not idle.is_set():
                    field, _, value = line.strip().partition(b": ")
                    if field == b"event":
                        event = value
                    elif field == b"data" and event in (b"ready", b"job"):
                        # Nothing is replayed, so any job may have changed before `ready`.
                        self._mark(self._futures if event == b"ready" else [json.loads(value)["id"]])
            # Without a stream, this is a poll.
            if not idle.wait(RETRY_INTERVAL):
                self._mark(self._futures)

    def _settle(self, idle: threading.Event) -> None:
        checked_all_at = time.monotonic()
        while not idle.wait(GATHER_INTERVAL):
            with self._condition:
                self._condition.wait_for(lambda: self._changed, CHECK_ALL_INTERVAL)
                if time.monotonic() - checked_all_at >= CHECK_ALL_INTERVAL:
                    checked_all_at = time.monotonic()
                    self._mark(self._futures)
                futures = {job: self._futures[job] for job in sorted(self._changed) if job in self._futures}
                self._changed.clear()
            ended = self._check(futures)
            with self._condition:
                for job in ended:
                    del self._futures[job]
                if not self._futures:
                    idle.set()
                    self._condition.notify_all()

    def _check(self, futures: dict[int, Future[Any]]) -> list[int]:
        """Brings futures up to date, and returns the jobs that need no more watching."""
        try:
            found = self.look_up(list(futures))
        except Error as error:
            is_refusal = isinstance(error, ApiError) and error.http_status < 500 and error.http_status != 429
            if not (is_refusal or isinstance(error, Untrusted)):
                time.sleep(RETRY_INTERVAL)
                self._mark(futures)
                return []
            for future in futures.values():
                future._fail(error)
            return list(futures)
        for job, future in futures.items():
            # A callback that raises SystemExit must not leave the other futures waiting for ever.
            with suppress(SystemExit, KeyboardInterrupt):
                if job in found:
                    future._update(found[job])
                else:
                    future._fail(Error(f"the cluster no longer knows job {job}; submit the call again"))
        return [job for job in futures if job not in found or found[job].finished]
