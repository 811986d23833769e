"""A handle on one inference job."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from . import _submission
from ._errors import Error, JobFailed, failure_of
from ._job import Job
from ._options import RangeOptions
from ._status import Status

if TYPE_CHECKING:
    from typing_extensions import Unpack

# A wait gives up on a model that has no ready replica, when one has failed this many starts.
MAX_FAILED_STARTS = 3


class Model(Job):
    """A served model. It runs until it is cancelled."""

    @property
    def endpoint(self) -> str | None:
        """Asks where a gateway serves the model. It is `None` without a gateway, and once the model has ended."""
        return self.status().endpoint

    def wait_ready(self, timeout: float | None = None, *, replicas: int | None = None) -> str:
        """Waits until `replicas` are ready, and returns the endpoint. The default is the minimum, and at least one."""
        status = self._until(lambda status: _is_ready(status, replicas), timeout, "is not ready")
        if status.endpoint is None:
            raise Error(f"no gateway is running, so {self.name} has no endpoint; start `neap gateway`")
        return status.endpoint

    def scale(self, **bounds: Unpack[RangeOptions]) -> Status:
        """Changes the model's range. The minimum can change only while the model is not placed."""
        body = _submission.fields(bounds, RangeOptions)
        if not body:
            raise TypeError("there is nothing to change; give min_gpu, max_gpu, min_replicas or max_replicas")
        return Status.of(self._api.post(f"/v1/jobs/{self.id}/scale", body["range"]))


def _is_ready(status: Status, replicas: int | None) -> bool:
    name, request = status.name, status.raw["request"]
    if status.finished:
        raise failure_of(status, f"see `neap logs {status.id}`")
    if status.state == "paused":
        raise Error(f"{name} has been paused; `neap resume {name}` goes on")
    if replicas is not None and replicas > request["max_replicas"]:
        raise ValueError(f"{name} has at most {request['max_replicas']} replicas; scale it before waiting for more")
    if status.ready_replicas == 0 and _keeps_failing(status):
        problem = status.message or "its replicas keep ending"
        advice = f"It keeps trying; see `neap logs {name}`, then update or cancel it"
        raise JobFailed(f"{name} is not starting: {problem}. {advice}", status)
    return status.ready_replicas >= (max(request["min_replicas"] or 0, 1) if replicas is None else replicas)


def _keeps_failing(status: Status) -> bool:
    leaders = [task for task in status.raw["tasks"] if not (task.get("replica") or {}).get("rank")]
    ends = Counter(task["index"] for task in leaders if task["state"] == "ended")
    return any(task["state"] == "planned" and ends[task["index"]] >= MAX_FAILED_STARTS for task in leaders)
