"""What the measures need of a scheduler, and the running of its programs."""

import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

GPUS = 8
Words = list[str]


def output(*words: str | Path, must_succeed: bool = True) -> str:
    ended = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300, check=False)
    if must_succeed and ended.returncode != 0:
        raise RuntimeError(f"{words} exited with code {ended.returncode}: {ended.stderr[-500:]}")
    return ended.stdout


def wait_until(holds: Callable[[], object], pause: float = 0.02) -> None:
    deadline = time.monotonic() + 300
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError("gave up waiting")
        time.sleep(pause)


def daemon(name: str, *words: str | Path) -> int:
    """Returns its process id. It ends with the run's process namespace."""
    with Path(f"{name}.log").open("w") as log:
        return subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log).pid


class Scheduler(ABC):
    """One node with 8 pretend GPUs, set up in the current folder. Every job asks for one, unless it is urgent."""

    programs: tuple[str, ...]
    needs_root = False
    # A slow scheduler gets fewer, so that a run takes minutes.
    jobs_for_throughput = 1000
    list_jobs: Words
    # The process ids of the `coordinator`, the `agent`, and whatever else it needs.
    services: dict[str, int]

    @abstractmethod
    def start(self) -> str:
        """Returns its version, once it takes jobs."""

    @abstractmethod
    def submit(self, script: Path, array: int = 0) -> Words: ...

    @abstractmethod
    def wait_for_all(self) -> None: ...

    @abstractmethod
    def count_succeeded(self) -> int: ...

    @abstractmethod
    def count_unfinished(self) -> int: ...

    def submit_for_latency(self, script: Path) -> Words:
        return self.submit(script)

    def enqueue(self, script: Path) -> None:
        output(*self.submit(script))


class Preempting(Scheduler):
    @abstractmethod
    def submit_victim(self, script: Path) -> Words: ...

    @abstractmethod
    def submit_urgent(self, script: Path) -> Words:
        """For every GPU."""

    @abstractmethod
    def cancel_victims(self) -> None: ...
