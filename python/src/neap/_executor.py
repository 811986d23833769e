"""A `concurrent.futures.Executor` that runs each call as a job."""

from __future__ import annotations

import atexit
import concurrent.futures
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from . import _payload, _submission
from ._client import Client
from ._discovery import user_folder
from ._errors import Error
from ._future import Future
from ._options import CallOptions, Word
from ._watcher import Watcher

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = ParamSpec("P")
T = TypeVar("T")

# A watcher's threads keep it here while it has futures, even if its executor has been dropped.
_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


class Executor(concurrent.futures.Executor):
    """Runs each call as a job that has these options.

    Calls and results travel through `folder`, which the nodes must share. `python` is the interpreter on the nodes.
    """

    def __init__(
        self,
        *,
        client: Client | None = None,
        folder: Word | None = None,
        python: Word | None = None,
        **options: Unpack[CallOptions],
    ) -> None:
        if "max_workers" in options:
            raise TypeError("leave out max_workers; the cluster's room and your limits decide how many calls run")
        _submission.fields(options, CallOptions)
        if options.get("run_on") == "none":
            raise ValueError("with run_on='none', no node would run the call; choose 'each' or 'first'")
        self._client, self._python, self._options = client or Client(), python or sys.executable, options
        self._folder = Path(folder or user_folder("XDG_CACHE_HOME", ".cache") / "calls").expanduser().resolve()
        _payload.prepare(self._folder)
        self._watcher = Watcher(self._client._api)
        _watchers.add(self._watcher)
        self._is_shut, self._submitting = False, threading.Lock()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Returns once the cluster has accepted the job, and raises if it has not."""
        if not callable(fn):
            raise TypeError(f"{fn!r} cannot be called; give a function, or run a command with `neap.submit`")
        options: CallOptions = {**self._options, "name": self._options.get("name") or _name_of(fn)}
        with self._submitting:
            if self._is_shut:
                raise RuntimeError("cannot schedule new futures after shutdown; make another executor")
            payload = _payload.Payload(self._folder, (fn, args, kwargs))
            try:
                future = Future[T](self._client.submit([self._python, payload.worker], **options), payload)
            except BaseException:
                payload.remove()
                raise
            self._watcher.add(future)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """`cancel_futures` cancels the calls that are not running, as with the standard executors."""
        with self._submitting:
            self._is_shut = True
        if cancel_futures:
            futures = self._watcher.futures()
            is_waiting = {future.job.id: not future.running() for future in futures}
            with suppress(Error):
                for job, status in self._watcher.look_up(list(is_waiting)).items():
                    is_waiting[job] = status.state in ("held", "queued", "paused")
            # The last go first, so that none starts in the place of one that was just cancelled.
            for future in reversed(futures):
                if is_waiting[future.job.id]:
                    future.cancel()
        if wait:
            _wait_for(self._watcher)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            _abandon(self._watcher)
        self.shutdown(wait=not isinstance(error, KeyboardInterrupt))


def _name_of(function: object) -> str:
    name = getattr(getattr(function, "func", function), "__name__", "")
    return re.sub(r"\W", "", str(name), flags=re.ASCII)[:60] or "call"


def _wait_for(watcher: Watcher) -> None:
    try:
        watcher.join()
    except KeyboardInterrupt:
        _abandon(watcher)
        raise


def _abandon(watcher: Watcher) -> None:
    """After Ctrl-C nobody will read the results, so the jobs must not keep their GPUs."""
    for future in reversed(watcher.futures()):
        future.cancel()
        future._payload.remove()


@atexit.register
def _finish() -> None:
    """A program waits for its calls before it exits, as with the standard executors, unless Ctrl-C ended it."""
    watchers = list(_watchers)
    if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        with suppress(KeyboardInterrupt):
            for watcher in watchers:
                watcher.join()
    for watcher in watchers:
        _abandon(watcher)


# A child has none of the threads, and the calls are its parent's.
os.register_at_fork(after_in_child=_watchers.clear)
