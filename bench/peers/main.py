"""Measures neap beside each peer that is installed. They take turns, and each figure is the median of its turns."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from measures import MEASURES, Figures
from one_run import SCHEDULERS


@dataclass
class Target:
    # Without a peer, `ratio` is the figure itself.
    peer: str | None
    ratio: float
    is_minimum: bool = False
    of: str = "neap"


@dataclass
class Row:
    measure: str
    title: str
    targets: tuple[Target, ...] = ()


HQ = "HyperQueue"
ROWS = {
    "start": Row(
        "latency",
        "submit to start, median, ms",
        (Target(HQ, 1), Target("Slurm", 0.5), Target(HQ, 0.7, of="unconfined")),
    ),
    "slowest start": Row("latency", "submit to start, slowest, ms"),
    "singles": Row(
        "singles",
        "jobs a second, one submit each",
        (Target(HQ, 1, is_minimum=True), Target(HQ, 1.25, is_minimum=True, of="unconfined")),
    ),
    "array": Row(
        "array",
        "jobs a second, one array",
        (Target(HQ, 0.5, is_minimum=True), Target(HQ, 1, is_minimum=True, of="unconfined")),
    ),
    "preemption": Row("preemption", "preempt 8 tasks and start, ms", (Target("Slurm", 0.05),)),
    "list": Row("queue", "list 10,000 pending jobs, ms", (Target(HQ, 0.5),)),
    "squeue": Row("queue", "squeue of them, ms"),
    "coordinator": Row("queue", "coordinator's memory with them, MiB", (Target(HQ, 1),)),
    "nats-server": Row("queue", "nats-server's memory with them, MiB"),
    "agent": Row("queue", "idle agent's memory, MiB", (Target(HQ, 1),)),
    "spare shims": Row("queue", "its spare shims' own memory, MiB"),
    "shim": Row("queue", "a running task's shim's own memory, MiB"),
    "sbatch": Row("sbatch", "sbatch to start, median, ms", (Target("Slurm", 0.1, of="unconfined"),)),
    "step": Row("step", "srun of a step in a job, median, ms", (Target("Slurm", 1, of="unconfined"),)),
    "stream": Row("stream", "a step's output between hosts, MB/s", (Target(None, 100, True, of="unconfined"),)),
}
# Each scheduler's figures for a row, one for each turn.
Results = dict[str, list[float]]


def reason_to_skip(name: str) -> str | None:
    if missing := [program for program in SCHEDULERS[name].programs if not shutil.which(program)]:
        return f"there is no {missing[0]} on PATH"
    return "it needs root" if SCHEDULERS[name].needs_root and os.geteuid() != 0 else None


def takes_turn(name: str, measure: str, turn: int) -> bool:
    """Those that a target names take every turn. Other peers take only the first, since some are slow."""
    targets = [target for row in ROWS.values() if row.measure == measure for target in row.targets]
    is_peer = name not in ("neap", "unconfined")
    return any(name in (target.of, target.peer) for target in targets) or (is_peer and turn == 0)


def run_isolated(name: str, measure: str) -> tuple[str, Figures]:
    """Runs one measure in new namespaces, so that nothing can connect to it and no process outlives it."""
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    unshare += ["--map-root-user"] if os.geteuid() != 0 else []
    words = [*unshare, sys.executable, "-B", str(Path(__file__).absolute().with_name("one_run.py")), name, measure]
    # A machine that boots would empty /tmp.
    with tempfile.TemporaryDirectory(prefix="neap-bench-", dir="/var/tmp") as folder:
        # munged refuses a socket that others cannot reach.
        Path(folder).chmod(0o755)
        variables = {"PATH": os.environ["PATH"], "HOME": folder, "TMPDIR": folder}
        result = json.loads(subprocess.run(words, cwd=folder, env=variables, stdout=subprocess.PIPE, check=True).stdout)
    return result["version"], result["figures"]


def with_range(figures: list[float], places: int) -> str:
    spread = f" ({min(figures):.{places}f} to {max(figures):.{places}f})" if len(figures) > 1 else ""
    return f"{median(figures):.{places}f}{spread}"


def compare(target: Target, results: Results) -> str:
    own = results.get(target.of, [])
    theirs = results.get(target.peer, []) if target.peer else [1.0] * len(own)
    if not (ratios := [one / other for one, other in zip(own, theirs, strict=False)]):
        return f"{target.of} to {target.peer}: NOT RUN"
    is_met = median(ratios) >= target.ratio if target.is_minimum else median(ratios) <= target.ratio
    share = f"{target.of} to {target.peer}: {with_range(ratios, 3)}" if target.peer else target.of
    return f"{share}; at {'least' if target.is_minimum else 'most'} {target.ratio}: {'met' if is_met else 'MISSED'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedulers", nargs="+", choices=SCHEDULERS, default=SCHEDULERS)
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=MEASURES)
    parser.add_argument("--turns", type=int, default=5)
    asked = parser.parse_args()
    skipped = {name: reason_to_skip(name) for name in asked.schedulers}
    notes = {name: f"NOT RUN, since {reason}" for name, reason in skipped.items() if reason}
    results: dict[str, Results] = defaultdict(lambda: defaultdict(list))
    for measure, turn in ((measure, turn) for measure in asked.measures for turn in range(asked.turns)):
        for name in (name for name, reason in skipped.items() if not reason and takes_turn(name, measure, turn)):
            notes[name], figures = run_isolated(name, measure)
            print(f"{measure}, turn {turn + 1}, {name}: {figures}", file=sys.stderr, flush=True)
            for key, figure in figures.items():
                results[key][name].append(figure)
    print(f"\n{os.cpu_count()} cores, and one node with 8 simulated GPUs")
    print(*(f"{name}: {note}" for name, note in notes.items()), sep="\n")
    for row, measured in ((row, results[key]) for key, row in ROWS.items() if key in results):
        print(f"\n{row.title}")
        print(*(f"  {name:12}{with_range(figures, 1)}" for name, figures in measured.items()), sep="\n")
        for target in row.targets:
            print(f"  {compare(target, measured)}")


if __name__ == "__main__":
    main()
