"""The measures, which are the same for every scheduler. Each gets a freshly started scheduler."""

import random
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from scheduler import GPUS, Command, Preempting, Scheduler, output, wait_until

PENDING = 10_000
Figures = dict[str, float]


def new_script(line: str) -> tuple[Path, Callable[[], Command]]:
    """Returns a script, and a function that reads what it has written to `$OUT`."""
    script = Path(f"{uuid.uuid4().hex[:8]}.sh").absolute()
    written = script.with_suffix(".out")
    written.touch()
    script.write_text(f"#!/bin/sh\n{line.replace('$OUT', str(written))}\n")
    script.chmod(0o755)
    return script, lambda: written.read_text().split()


def time_to_start(submit: Callable[[Path], Command]) -> float:
    """From just before the submitting command is spawned to the job's own reading of the clock, in milliseconds."""
    script, read = new_script("date +%s%N >> $OUT")
    words = submit(script)
    # A random delay keeps the samples from lining up with the ticks of a scheduler that polls.
    time.sleep(random.uniform(0.1, 1.1))
    began = time.time_ns()
    output(*words)
    wait_until(read)
    return (int(read()[0]) - began) / 1e6


def fill_gpus(submit: Callable[[Path], Command]) -> None:
    script, read = new_script("echo started >> $OUT; exec sleep 3600")
    for _ in range(GPUS):
        output(*submit(script))
    wait_until(lambda: len(read()) == GPUS)


def mebibytes(pid: int, key: str = "Rss") -> float:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{key}:")) / 1024


def latency(scheduler: Scheduler) -> Figures:
    times = []
    for _ in range(30):
        times.append(time_to_start(scheduler.submit_for_latency))
        scheduler.wait_for_all()
    return {"start": median(times), "slowest start": max(times)}


def jobs_a_second(scheduler: Scheduler, is_array: bool) -> float:
    count, (script, _) = scheduler.jobs_for_throughput, new_script("true")
    rates: list[float] = []
    began = time.monotonic()
    # The median of five, or of as many as begin within half a minute.
    while len(rates) < 5 and time.monotonic() - began < 30:
        submits = [scheduler.submit(script, count)] if is_array else [scheduler.submit(script) for _ in range(count)]
        round_began = time.monotonic()
        for words in submits:
            output(*words)
        scheduler.wait_for_all()
        rates.append(count / (time.monotonic() - round_began))
    if (succeeded := scheduler.count_succeeded()) != count * len(rates):
        raise RuntimeError(f"{succeeded} of {count * len(rates)} jobs succeeded")
    return median(rates)


def singles(scheduler: Scheduler) -> Figures:
    return {"singles": jobs_a_second(scheduler, is_array=False)}


def array(scheduler: Scheduler) -> Figures:
    return {"array": jobs_a_second(scheduler, is_array=True)}


def preemption(scheduler: Scheduler) -> Figures:
    if not isinstance(scheduler, Preempting):
        return {}
    times = []
    for _ in range(10):
        fill_gpus(scheduler.submit_victim)
        times.append(time_to_start(scheduler.submit_urgent))
        scheduler.cancel_victims()
        scheduler.wait_for_all()
    return {"preemption": median(times)}


def queue(scheduler: Scheduler) -> Figures:
    time.sleep(5)
    figures = {"agent": mebibytes(scheduler.services["agent"])}
    fill_gpus(scheduler.submit)
    script, _ = new_script("true")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(scheduler.enqueue, [script] * PENDING))
    time.sleep(5)
    figures |= {service: mebibytes(pid) for service, pid in scheduler.services.items() if service != "agent"}
    shims = [int(name.parent.name) for name in Path("/proc").glob("[0-9]*/comm") if name.read_text() == "neap-shim\n"]
    if shims:
        figures["shim"] = median(mebibytes(pid) for pid in shims)
        figures["shim's own"] = median(mebibytes(pid, "Private_Dirty") for pid in shims)
    times = []
    for _ in range(7):
        began = time.monotonic()
        listed = output(*scheduler.list_jobs)
        times.append((time.monotonic() - began) * 1000)
    if listed.count("\n") < PENDING or scheduler.count_unfinished() != PENDING + GPUS:
        raise RuntimeError("some jobs are missing")
    return figures | {"list": median(times)}


MEASURES = {each.__name__: each for each in (latency, singles, array, preemption, queue)}
