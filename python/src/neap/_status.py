"""A job as it was at one moment."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, Literal

State = Literal["held", "queued", "starting", "running", "stopping", "paused", "succeeded", "failed", "cancelled"]


@dataclass(frozen=True)
class Status:
    """The most used fields of the API's `JobView`. `raw` has all of them."""

    id: int
    name: str
    state: State
    holds: list[str]
    #: The GPUs in use now. A share of one GPU is a fraction.
    gpus: float
    nodes: list[str]
    replicas: int
    #: 0 until the job first starts.
    attempt: int
    exit_code: int | None
    exit_signal: int | None
    end_reason: str | None
    cancelled_by: str | None
    message: str | None
    endpoint: str | None
    raw: dict[str, Any] = field(repr=False)

    @classmethod
    def of(cls, view: dict[str, Any]) -> Status:
        known: dict[str, Any] = {each.name: view.get(each.name) for each in fields(cls)}
        return cls(**{**known, "raw": view})

    @property
    def finished(self) -> bool:
        return self.state in ("succeeded", "failed", "cancelled")

    @property
    def ready_replicas(self) -> int:
        return int((self.raw.get("serving") or {}).get("ready_replicas", 0))
