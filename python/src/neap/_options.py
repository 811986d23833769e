"""The options of jobs, which are named like the flags of `neap submit` and `neap serve`."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from os import PathLike
from typing import Literal, Protocol, TypeAlias, TypedDict


class HasId(Protocol):
    @property
    def id(self) -> int: ...


#: Like "16G", or a number of bytes.
Size: TypeAlias = str | int
#: Like "90s", "1h30m" or "6:00:00".
Duration: TypeAlias = str | timedelta
Word: TypeAlias = str | PathLike[str]
#: A job, an id, an element like "7_3", or an unfinished model's name.
JobName: TypeAlias = HasId | int | str
Jobs: TypeAlias = JobName | Sequence[JobName]


class CommonOptions(TypedDict, total=False):
    gpus: int
    gpu_memory: Size
    gpu_model: str
    mig: str
    cores: int
    memory: Size
    nodes: int
    constraint: str
    grace: Duration
    comment: str
    #: Any of "start", "end", "fail", "preempt" and "idle", or "all" or "none".
    notify: Sequence[str]
    notify_to: Sequence[str]
    bank: str
    queue: str
    nice: int
    image: str
    mount: Sequence[str]
    image_workdir: str
    #: A variable whose value is `None` keeps yours under `clean_env`.
    env: Mapping[str, Word | None]
    clean_env: bool
    chdir: Word
    output: Word
    error: Word


class CallOptions(CommonOptions, total=False):
    """The options of an executor's jobs."""

    name: str
    max_nodes: int
    exclusive: bool
    on_nodes: Sequence[str]
    exclude_nodes: Sequence[str]
    time: Duration
    preemptible: bool
    requeue: bool
    requeue_at_limit: bool
    run_once: bool
    retries: int
    signal: str
    signal_to: Literal["handlers", "command", "steps", "all"]
    begin: str | datetime | timedelta
    singleton: bool
    paused: bool
    after: Jobs
    after_any: Jobs
    after_failure: Jobs
    after_start: Jobs
    processes: int
    processes_per_node: int
    processes_per_gpu: int
    cores_per_process: int
    gpus_per_process: int
    total_gpus: int
    cores_per_gpu: int
    memory_per_core: Size
    memory_per_gpu: Size
    all_memory: bool
    run_on: Literal["each", "first", "none"]
    truncate: bool
    input: Word


class SubmitOptions(CallOptions, total=False):
    """The options of `submit`."""

    user: str
    array: str
    after_each: Jobs


class RangeOptions(TypedDict, total=False):
    """The options of `Model.scale`."""

    min_gpu: int
    max_gpu: int
    min_replicas: int
    max_replicas: int


class ServingOptions(TypedDict, total=False):
    ready: str
    startup_limit: Duration
    unready_limit: Duration
    drain: Duration
    max_wait: Duration
    public: bool
    expose: Sequence[str]
    target_concurrency: int
    cooldown: Duration
    spread: bool
    share: Sequence[str]
    caller_limit: Sequence[str]
    no_hand_over: bool


class ServeOptions(CommonOptions, RangeOptions, ServingOptions, total=False):
    """The options of `serve`."""

    user: str
