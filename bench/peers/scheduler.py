"""The interface that the measures use, and helpers that run a scheduler's programs."""

import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

GPUS = 8
# The two ends of the link to a second host.
NEAR, FAR = "10.0.0.1", "10.0.0.2"
Command = list[str]


def output(*words: str | Path, must_succeed: bool = True) -> str:
    ended = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300, check=False)
    if must_succeed and ended.returncode != 0:
        raise RuntimeError(f"{words} exited with code {ended.returncode}: {ended.stderr[-500:]}")
    return ended.stdout


def wait_until(condition: Callable[[], object], pause: float = 0.02) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("gave up waiting")
        time.sleep(pause)


def daemon(name: str, *words: str | Path) -> int:
    """Starts a service and returns its process id. It ends with the run's process namespace."""
    with Path(f"{name}.log").open("w") as log:
        return subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log).pid


def add_host() -> Command:
    """Makes a network namespace at the address `FAR`, and returns the words that run a command in it."""
    holder = daemon("host", "unshare", "--net", "sleep", "infinity")
    wait_until(lambda: Path(f"/proc/{holder}/comm").read_text() == "sleep\n")
    enter = ["nsenter", "--net", f"--target={holder}"]
    output("ip", "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", str(holder))
    for place, address in (([], NEAR), (enter, FAR)):
        output(*place, "ip", "address", "add", f"{address}/24", "dev", "cable")
        for link in ("cable", "lo"):
            output(*place, "ip", "link", "set", link, "up")
    return enter


class Scheduler(ABC):
    """One node with 8 simulated GPUs, set up in the current folder. Every job asks for one, unless it is urgent."""

    programs: tuple[str, ...]
    needs_root = False
    # A slow scheduler gets fewer, so that a run takes minutes.
    jobs_for_throughput = 1000
    # The longest pause before a timed start. It covers the tick of a scheduler that polls.
    longest_pause = 0.2
    list_jobs: Command
    # The process ids of the `coordinator`, the `agent`, and whatever else it needs.
    services: dict[str, int]

    @abstractmethod
    def start(self) -> str:
        """Starts the scheduler, waits until it accepts jobs, and returns its version."""

    @abstractmethod
    def submit(self, script: Path, array: int = 0) -> Command: ...

    @abstractmethod
    def wait_for_all(self) -> None: ...

    @abstractmethod
    def count_succeeded(self) -> int: ...

    @abstractmethod
    def count_unfinished(self) -> int: ...

    def stop(self) -> None:
        """Removes whatever does not end with the run's namespaces."""

    def submit_for_latency(self, script: Path) -> Command:
        return self.submit(script)

    def enqueue(self, script: Path) -> None:
        output(*self.submit(script))


class Preempting(Scheduler):
    @abstractmethod
    def submit_victim(self, script: Path) -> Command: ...

    @abstractmethod
    def submit_urgent(self, script: Path) -> Command:
        """The command that submits a job which needs every GPU."""

    @abstractmethod
    def cancel_victims(self) -> None: ...


class SpeaksSlurm(Scheduler):
    """Once it has started, `sbatch`, `srun` and `squeue` on PATH are its own."""

    @abstractmethod
    def start_apart(self, enter: Command) -> str:
        """Like `start`, with the node on the host that `add_host` made."""
