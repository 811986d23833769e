"""The ways in which a request or a job fails."""

from __future__ import annotations

from ._status import Status


class Error(Exception):
    """The base of this package's errors."""


class ConfigError(Error):
    """A URL, a token or `client.toml` is not valid."""


class Unreachable(Error):
    """No coordinator could be reached, or got to answer."""


class Untrusted(Unreachable):
    """A server could not prove that it is the token's cluster, so it was sent nothing."""


class ApiError(Error):
    """The coordinator refused a request. Match on `code`, since the message is for people."""

    def __init__(self, message: str, code: str | None, http_status: int) -> None:
        # Pickle rebuilds an exception from `args`, and an executor's function may raise this one.
        super().__init__(message, code, http_status)
        self.code, self.http_status = code, http_status

    def __str__(self) -> str:
        return str(self.args[0])


class WaitTimeout(Error, TimeoutError):
    """A wait ran out of time. The job goes on."""


class JobFailed(Error):
    """A job ended without success, or a model does not start."""

    def __init__(self, message: str, status: Status) -> None:
        super().__init__(message, status)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[0])


class JobCancelled(JobFailed):
    """A job was cancelled."""


class RemoteError(Error):
    """The traceback of an exception on a node. It stands in for an exception that pickle cannot carry."""


class OutputLost(UserWarning):
    """A part of a job's output cannot be read."""


def failure_of(status: Status, advice: str) -> JobFailed:
    """Returns the error for a job that has ended without success."""
    if status.state == "cancelled":
        by = f" by {status.cancelled_by}" if status.cancelled_by else ""
        why = f": {status.message}" if status.message and not by else ""
        return JobCancelled(f"job {status.id} was cancelled{by}{why}", status)
    how = f"signal {status.exit_signal}" if status.exit_signal else f"exit code {status.exit_code}"
    return JobFailed(f"job {status.id} {status.state}: {status.message or how}; {advice}", status)
