"""The future of one call, which is settled by how its job ends."""

from __future__ import annotations

import concurrent.futures
import threading
from contextlib import suppress
from typing import TypeVar

from ._errors import Error, failure_of
from ._job import Job
from ._payload import Payload
from ._status import Status

T = TypeVar("T")
MAX_QUOTED_CHARACTERS = 2000


class Future(concurrent.futures.Future[T]):
    """Unlike a thread, a job can be stopped, so this future can be cancelled until it is done."""

    def __init__(self, job: Job, payload: Payload) -> None:
        super().__init__()
        self.job, self._payload = job, payload
        self._is_running = False
        # Cancelling and settling race, and whichever takes this first decides. It is never released.
        self._decision = threading.Lock()

    def running(self) -> bool:
        return self._is_running and not self.done()

    def cancel(self) -> bool:
        if not self._decision.acquire(blocking=False):
            return self.cancelled()
        try:
            self._cancel_job()
        finally:
            super().cancel()
            # Without this, `wait` and `as_completed` would not see it.
            self.set_running_or_notify_cancel()
        return True

    def _cancel_job(self) -> None:
        # If the cluster is down, `_update` asks again.
        with suppress(Error):
            self.job.cancel()

    def _update(self, status: Status) -> None:
        self._is_running = status.state in ("starting", "running", "stopping")
        if not status.finished:
            self._payload.touch()
            if self.cancelled() and not status.cancelled_by:
                self._cancel_job()
        elif self._decision.acquire(blocking=False):
            self._settle(status)
        else:
            self._payload.remove()

    def _fail(self, error: BaseException) -> None:
        self._payload.remove()
        if self._decision.acquire(blocking=False):
            self.set_exception(error)

    def _settle(self, status: Status) -> None:
        try:
            try:
                result: T = self._outcome(status)
            finally:
                self._payload.remove()
        except BaseException as error:  # noqa: BLE001 - the future carries it
            self.set_exception(error)
        else:
            self.set_result(result)

    def _outcome(self, status: Status) -> T:
        if status.state == "succeeded":
            result: T = self._payload.result(status.attempt)
            return result
        if status.state == "cancelled":
            raise failure_of(status, "")
        if status.end_reason == "exited" and (raised := self._payload.exception(status.attempt)) is not None:
            raise raised
        raise failure_of(status, self._advice(status))

    def _advice(self, status: Status) -> str:
        if status.end_reason == "launch-failed":
            return "the nodes need this working directory and this Python, or else give `chdir` or `python`"
        said = ""
        # A node that is lost would keep every other future waiting.
        if status.end_reason == "exited":
            with suppress(Error, Warning):
                said = self.job.logs(attempt=status.attempt, stream="stderr")[-MAX_QUOTED_CHARACTERS:].strip()
        if f"can't open file '{self._payload.worker}'" in said:
            return f"its node cannot read {self._payload.folder.parent}, so give a `folder` that the nodes share"
        return f"its standard error ends:\n{said}" if said else f"see `neap show {status.id}`"
