"""The measures, which are the same for every scheduler. Each gets a freshly started scheduler."""

import base64
import random
import subprocess
import time
import uuid
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from itertools import pairwise
from pathlib import Path
from statistics import median

from scheduler import GPUS, Command, Preempting, Scheduler, SpeaksSlurm, output, wait_until

PENDING = 10_000
STARTS = 21
# A step prints a file of about 50 MB this many times.
COPIES = 20
Figures = dict[str, float]


def new_script(line: str) -> tuple[Path, Callable[[], Command]]:
    """Returns a script, and a function that reads what it has written to `$OUT`."""
    script = Path(f"{uuid.uuid4().hex[:8]}.sh").absolute()
    written = script.with_suffix(".out")
    written.touch()
    script.write_text(f"#!/bin/sh\n{line.replace('$OUT', str(written))}\n")
    script.chmod(0o755)
    return script, lambda: written.read_text().split()


def time_to_start(scheduler: Scheduler, submit: Callable[[Path], Command]) -> float:
    """From just before the submitting command is spawned to the job's own reading of the clock, in milliseconds."""
    script, read = new_script("date +%s%N >> $OUT")
    words = submit(script)
    # A random delay keeps the samples from lining up with the ticks of a scheduler that polls.
    time.sleep(random.uniform(0.1, scheduler.longest_pause))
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


def shims() -> list[int]:
    return [int(name.parent.name) for name in Path("/proc").glob("[0-9]*/comm") if name.read_text() == "neap-shim\n"]


def latency(scheduler: Scheduler) -> Figures:
    times = []
    for _ in range(STARTS):
        times.append(time_to_start(scheduler, scheduler.submit_for_latency))
        scheduler.wait_for_all()
    return {"start": median(times), "slowest start": max(times)}


def jobs_a_second(scheduler: Scheduler, is_array: bool) -> float:
    count, (script, _) = scheduler.jobs_for_throughput, new_script("true")
    rates: list[float] = []
    began = time.monotonic()
    # The median of three, or of as many as begin within eight seconds.
    while len(rates) < 3 and time.monotonic() - began < 8:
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
    for _ in range(5):
        fill_gpus(scheduler.submit_victim)
        times.append(time_to_start(scheduler, scheduler.submit_urgent))
        scheduler.cancel_victims()
        scheduler.wait_for_all()
    return {"preemption": median(times)}


def time_to_list(words: Command) -> float:
    times = []
    for _ in range(7):
        began = time.monotonic()
        listed = output(*words)
        times.append((time.monotonic() - began) * 1000)
        if listed.count("\n") < PENDING:
            raise RuntimeError(f"{words} left out some jobs")
    return median(times)


def queue(scheduler: Scheduler) -> Figures:
    time.sleep(5)
    figures = {"agent": mebibytes(scheduler.services["agent"])}
    if spares := shims():
        figures["spare shims"] = sum(mebibytes(pid, "Private_Dirty") for pid in spares)
    fill_gpus(scheduler.submit)
    script, _ = new_script("true")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(scheduler.enqueue, [script] * PENDING))
    time.sleep(5)
    figures |= {service: mebibytes(pid) for service, pid in scheduler.services.items() if service != "agent"}
    if shims():
        figures["shim"] = median(mebibytes(pid, "Private_Dirty") for pid in shims())
    if scheduler.count_unfinished() != PENDING + GPUS:
        raise RuntimeError("some jobs are missing")
    figures["list"] = time_to_list(scheduler.list_jobs)
    if isinstance(scheduler, SpeaksSlurm):
        figures["squeue"] = time_to_list(["squeue"])
    return figures


def batch_job(script: Path) -> Command:
    return ["sbatch", "--output=/dev/null", "--gres=gpu:1", str(script)]


def sbatch(scheduler: Scheduler) -> Figures:
    if not isinstance(scheduler, SpeaksSlurm):
        return {}
    times = []
    for _ in range(STARTS):
        times.append(time_to_start(scheduler, batch_job))
        scheduler.wait_for_all()
    return {"sbatch": median(times)}


def step(scheduler: Scheduler) -> Figures:
    """A job's script reads the clock between one `srun true` and the next."""
    if not isinstance(scheduler, SpeaksSlurm):
        return {}
    script, read = new_script("for _ in $(seq 51); do srun true || exit; date +%s%N >> $OUT; done")
    output(*batch_job(script))
    wait_until(read)
    scheduler.wait_for_all()
    if len(clocks := [int(clock) for clock in read()]) != 51:
        raise RuntimeError("a step failed")
    return {"step": median(after - before for before, after in pairwise(clocks)) / 1e6}


def stream(scheduler: Scheduler) -> Figures:
    """From starting `srun` on one host until it has passed on all the lines that its task printed on another."""
    if not isinstance(scheduler, SpeaksSlurm):
        return {}
    lines = base64.encodebytes(random.randbytes(37_000_000))
    Path("lines").write_bytes(lines)
    expected = reduce(lambda checksum, _: zlib.crc32(lines, checksum), range(COPIES), 0)
    rates = []
    for _ in range(3):
        began, size, checksum = time.monotonic(), 0, 0
        words = ["srun", "--quiet", "cat", *["lines"] * COPIES]
        with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, bufsize=0) as srun:
            while srun.stdout and (chunk := srun.stdout.read(1 << 16)):
                size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
        rates.append(size / 1e6 / (time.monotonic() - began))
        if (srun.returncode, size, checksum) != (0, COPIES * len(lines), expected):
            raise RuntimeError(f"srun exited with code {srun.returncode}, and its {size} bytes are not the task's")
    return {"stream": median(rates)}


MEASURES = {each.__name__: each for each in (latency, singles, array, preemption, queue, sbatch, step, stream)}
