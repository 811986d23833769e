"""Submit jobs, serve models and run Python functions on a neap cluster."""

from ._client import Client, job, model, serve, submit
from ._errors import (
    ApiError,
    ConfigError,
    Error,
    JobCancelled,
    JobFailed,
    OutputLost,
    RemoteError,
    Unreachable,
    Untrusted,
    WaitTimeout,
)
from ._executor import Executor
from ._future import Future
from ._job import Job
from ._model import Model
from ._options import CallOptions, RangeOptions, ServeOptions, SubmitOptions
from ._status import Status

__all__ = [
    "ApiError",
    "CallOptions",
    "Client",
    "ConfigError",
    "Error",
    "Executor",
    "Future",
    "Job",
    "JobCancelled",
    "JobFailed",
    "Model",
    "OutputLost",
    "RangeOptions",
    "RemoteError",
    "ServeOptions",
    "Status",
    "SubmitOptions",
    "Unreachable",
    "Untrusted",
    "WaitTimeout",
    "job",
    "model",
    "serve",
    "submit",
]

# Tracebacks then show the names that a program can catch.
for _name in __all__:
    if isinstance(_found := globals()[_name], type) and issubclass(_found, Exception):
        _found.__module__ = __name__
