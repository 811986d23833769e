"""Submitting and finding jobs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING
from urllib.parse import quote

from . import _submission, _values
from ._api import Api
from ._discovery import discover
from ._errors import Error
from ._job import Job
from ._model import Model
from ._options import JobName, ServeOptions, SubmitOptions, Word

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Client:
    """One cluster. Without arguments, it is the one that the `neap` command would use. Threads may share a client."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._api = Api(discover(url, token))

    def __repr__(self) -> str:
        return f"<neap.Client {self.url}>"

    @property
    def url(self) -> str:
        """The coordinators, as `NEAP_URL` would name them."""
        return ",".join(map(str, self._api.config.endpoints))

    def submit(self, command: Sequence[Word] = (), **options: Unpack[SubmitOptions]) -> Job:
        """Submits a training job, which inherits this process's directory, environment and umask."""
        view = self._api.post("/v1/jobs", _submission.build(command, options, SubmitOptions))
        return Job(self._api, view["id"], view["name"])

    def serve(self, name: str, command: Sequence[Word] = (), **options: Unpack[ServeOptions]) -> Model:
        """Submits an inference job. Each replica runs the command, which must listen on `$PORT`."""
        if not isinstance(name, str):
            raise TypeError(f"the model's name cannot be {name!r}; give a name, and then the command")
        body = {**_submission.build(command, options, ServeOptions), "kind": "inference", "name": name}
        view = self._api.post("/v1/jobs", body)
        return Model(self._api, view["id"], view["name"])

    def job(self, name: JobName) -> Job:
        """Finds a job by its id, as an element like "7_3", or by an unfinished model's name."""
        view = self._api.get(f"/v1/jobs/{quote(str(_values.job_name('the job', name)), safe='')}").json()
        return (Model if view["kind"] == "inference" else Job)(self._api, view["id"], view["name"])

    def model(self, name: JobName) -> Model:
        """Finds an inference job by its name or its id."""
        found = self.job(name)
        if not isinstance(found, Model):
            raise Error(f"job {found.id} is a training job; find it with `job`")
        return found


def submit(command: Sequence[Word] = (), **options: Unpack[SubmitOptions]) -> Job:
    """Submits a training job to the cluster that the `neap` command would use."""
    return Client().submit(command, **options)


def serve(name: str, command: Sequence[Word] = (), **options: Unpack[ServeOptions]) -> Model:
    """Serves a model on the cluster that the `neap` command would use."""
    return Client().serve(name, command, **options)


def job(name: JobName) -> Job:
    """Finds a job on the cluster that the `neap` command would use."""
    return Client().job(name)


def model(name: JobName) -> Model:
    """Finds an inference job on the cluster that the `neap` command would use."""
    return Client().model(name)
