"""The private folder that carries one call to its job, and the outcome back."""

from __future__ import annotations

import json
import marshal
import os
import pickle
import shutil
import stat
import sys
import tempfile
import time
from contextlib import suppress
from importlib import resources
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle  # type: ignore[import-untyped, import-not-found, unused-ignore]

from ._errors import Error, RemoteError

PREFIX = "neap-call-"
# A program touches the folders of its calls as it waits, so one this old was left by a program that was killed.
STALE_AFTER = 7 * 24 * 3600


def prepare(parent: Path) -> None:
    """Makes the folder that holds payloads, and removes the user's stale ones from it."""
    try:
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = parent.stat()
    except OSError as error:
        raise Error(f"cannot make {parent} ({error.strerror}); give a `folder` that you and the nodes share") from None
    # Loading a pickle runs code, so nobody else may be able to put a folder in a payload's place.
    is_open = found.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not found.st_mode & stat.S_ISVTX
    if is_open or found.st_uid not in (0, os.geteuid()):
        raise Error(f"other users could replace what is in {parent}; give a `folder` of your own, with mode 700")
    for path in parent.glob(f"{PREFIX}*"):
        with suppress(OSError):
            if (found := path.lstat()).st_uid == os.geteuid() and time.time() - found.st_mtime > STALE_AFTER:
                shutil.rmtree(path)


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        # cloudpickle may drop the name of a function's file, and a traceback then shows neither that nor its lines.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class Payload:
    def __init__(self, parent: Path, call: object) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
        self.worker = self.folder / "worker.py"
        caller = {
            "version": "{}.{}".format(*sys.version_info),
            "python": sys.executable,
            "path": [os.path.abspath(entry) for entry in sys.path],
        }
        try:
            with open(self.worker, "xb", opener=_private) as file:
                file.write(resources.files("neap").joinpath("_worker.py").read_bytes())
            with open(self.folder / "call", "xb", opener=_private) as file:
                file.write(json.dumps(caller).encode() + b"\n")
                _Pickler(file).dump(call)
        except BaseException:
            self.remove()
            raise

    def result(self, attempt: int) -> Any:
        """Returns what rank 0 returned."""
        path = self.folder / f"returned-{attempt}-0"
        if path.name not in self._names():
            advice = "the function must not end its process, and the nodes must share that folder"
            raise Error(f"the job succeeded, but left no result in {self.folder.parent}; {advice}")
        with path.open("rb") as file:
            file.readline()
            return pickle.load(file)

    def exception(self, attempt: int) -> BaseException | None:
        """Returns what a rank raised, if one did, with its traceback as the cause."""
        raised = [self.folder / name for name in self._names() if name.startswith(f"raised-{attempt}-")]
        if not raised:
            return None
        # The other ranks may have failed only because the first did.
        with min(raised, key=os.path.getmtime).open("rb") as file:
            remote, error = RemoteError(f"on the node:\n{json.loads(file.readline()).rstrip()}"), None
            with suppress(Exception):
                error = pickle.load(file)
        if not isinstance(error, BaseException):
            return remote
        error.__cause__ = remote
        return error

    def touch(self) -> None:
        with suppress(OSError):
            os.utime(self.folder)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _names(self) -> list[str]:
        # Opening the folder makes NFS look again for what another host has written.
        return os.listdir(self.folder)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
