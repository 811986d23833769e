"""A handle on one job."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from typing import Literal, overload

from . import _output
from ._api import Abandoned, Api
from ._errors import ApiError, WaitTimeout, failure_of
from ._status import Status

# However short a timeout is, the first look at the job gets this long.
FIRST_LOOK = 1.0


class Job:
    """A job or an array. It goes on whatever becomes of this object."""

    def __init__(self, api: Api, id: int, name: str) -> None:
        self._api, self.id, self.name = api, id, name

    def __repr__(self) -> str:
        return f"<neap.{type(self).__name__} {self.id} {self.name!r}>"

    def status(self) -> Status:
        """Asks how the job is now."""
        return Status.of(self._api.get(f"/v1/jobs/{self.id}").json())

    def wait(self, timeout: float | None = None, *, check: bool = False) -> Status:
        """Waits for the job to end, through any outage, and raises `WaitTimeout` after `timeout` seconds.

        With `check`, a job that does not succeed raises `JobFailed`.
        """
        status = self._until(lambda status: status.finished, timeout, "has not ended")
        if check and status.state != "succeeded":
            raise failure_of(status, f"see `neap logs {self.id}`")
        return status

    def cancel(self) -> Status:
        """Asks the job to stop, and does not wait for that. A job that has ended stays as it is."""
        try:
            return Status.of(self._api.post(f"/v1/jobs/{self.id}/cancel"))
        except ApiError as error:
            if error.http_status == 409 and (status := self.status()).finished:
                return status
            raise

    @overload
    def logs(
        self,
        *,
        follow: Literal[False] = False,
        rank: int | None = None,
        attempt: int | None = None,
        stream: _output.Stream | None = None,
    ) -> str: ...

    @overload
    def logs(
        self,
        *,
        follow: Literal[True],
        rank: int | None = None,
        attempt: int | None = None,
        stream: _output.Stream | None = None,
    ) -> Iterator[str]: ...

    def logs(
        self,
        *,
        follow: bool = False,
        rank: int | None = None,
        attempt: int | None = None,
        stream: _output.Stream | None = None,
    ) -> str | Iterator[str]:
        """Returns the output so far. With `follow`, it yields each line as it comes, until the job ends."""
        selection = _output.Selection(rank, attempt, stream)
        if follow:
            return _output.follow(self._api, self.id, selection)
        return "".join(_output.written(self._api, self.id, selection))

    def _until(self, is_met: Callable[[Status], bool], timeout: float | None, unmet: str) -> Status:
        if not (timeout is None or isinstance(timeout, (int, float))):
            raise TypeError(f"timeout cannot be {timeout!r}; give a number of seconds")
        began = time.monotonic()
        deadline = math.inf if timeout is None else began + timeout
        path, why = f"/v1/jobs/{self.id}", "the coordinator does not answer"
        try:
            reply = self._api.get_through_outages(path, max(deadline, began + FIRST_LOOK))
            while not is_met(status := Status.of(reply.json())):
                why = f"it is {status.state}"
                if time.monotonic() >= deadline:
                    raise Abandoned
                reply = self._api.get_through_outages(f"{path}?after={status.raw['revision']}", deadline)
        except Abandoned as error:
            message = f"job {self.id} {unmet} after {timeout} s: {str(error) or why}. Wait again, or cancel it"
            raise WaitTimeout(message) from None
        return status
