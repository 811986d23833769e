"""Measures neap beside each peer that is installed, one after another, and prints a table."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from measures import MEASURES, Figures
from one_run import SCHEDULERS


@dataclass
class Target:
    # Without a peer, `ratio` is the figure itself.
    peer: str | None
    ratio: float
    is_minimum: bool = False


ROWS = {
    "start": ("submit to start, median, ms", Target("HyperQueue", 0.7)),
    "slowest start": ("submit to start, slowest, ms", None),
    "singles": ("jobs a second, one submit each", Target("HyperQueue", 1.25, is_minimum=True)),
    "array": ("jobs a second, one array", Target("HyperQueue", 1, is_minimum=True)),
    "preemption": ("preempt 8 tasks and start, ms", Target("Slurm", 0.05)),
    "list": ("list 10,000 pending jobs, ms", Target("HyperQueue", 0.5)),
    "sbatch": ("sbatch to start, median, ms", Target("Slurm", 0.1)),
    "step": ("srun of a step in a job, median, ms", Target("Slurm", 1)),
    "squeue": ("squeue of 10,000 pending jobs, ms", Target("Slurm", 0.5)),
    "stream": ("a step's output between hosts, MB/s", Target(None, 100, is_minimum=True)),
    "coordinator": ("coordinator's memory with them, MiB", Target("HyperQueue", 1)),
    "nats-server": ("nats-server's memory with them, MiB", None),
    "agent": ("idle agent's memory, MiB", Target("HyperQueue", 1)),
    "shim": ("a shim's memory, MiB", None),
    "shim's own": ("of which no other process shares, MiB", None),
}


def reason_to_skip(name: str) -> str | None:
    if missing := [program for program in SCHEDULERS[name].programs if not shutil.which(program)]:
        return f"there is no {missing[0]} on PATH"
    return "it needs root" if SCHEDULERS[name].needs_root and os.geteuid() != 0 else None


def run_isolated(name: str, measure: str) -> tuple[str, Figures]:
    """Runs one measure in new namespaces, so that nothing can connect to it and no process outlives it."""
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    unshare += ["--map-root-user"] if os.geteuid() != 0 else []
    words = [*unshare, sys.executable, "-B", str(Path(__file__).absolute().with_name("one_run.py")), name, measure]
    with tempfile.TemporaryDirectory(prefix="neap-bench-") as folder:
        # munged refuses a socket that others cannot reach.
        Path(folder).chmod(0o755)
        variables = {"PATH": os.environ["PATH"], "HOME": folder, "TMPDIR": folder}
        result = json.loads(subprocess.run(words, cwd=folder, env=variables, stdout=subprocess.PIPE, check=True).stdout)
    return result["version"], result["figures"]


def compare(row: str, target: Target | None, figures: dict[str, Figures]) -> str:
    if target is None:
        return ""
    own = figures.get("neap", {}).get(row)
    theirs = figures.get(target.peer, {}).get(row) if target.peer else 1
    if own is None or theirs is None:
        return ""
    is_met = own / theirs >= target.ratio if target.is_minimum else own / theirs <= target.ratio
    share = f"{own / theirs:.3f} of {target.peer}'s; " if target.peer else ""
    return f"{share}at {'least' if target.is_minimum else 'most'} {target.ratio}: {'met' if is_met else 'MISSED'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedulers", nargs="+", choices=SCHEDULERS, default=SCHEDULERS)
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=MEASURES)
    asked = parser.parse_args()
    skipped = {name: reason_to_skip(name) for name in asked.schedulers}
    figures: dict[str, Figures] = {name: {} for name, found in skipped.items() if found is None}
    notes = {name: f"NOT RUN, since {found}" for name, found in skipped.items()}
    for measure in asked.measures:
        for name, own in figures.items():
            print(f"measuring {name}: {measure}", file=sys.stderr, flush=True)
            notes[name], measured = run_isolated(name, measure)
            own.update(measured)
    print(f"\n{os.cpu_count()} cores, and one node with 8 simulated GPUs")
    print(*(f"{name}: {note}" for name, note in notes.items()), sep="\n")
    print(f"\n{'':38}", *(f"{name:>10}" for name in figures))
    for row, (title, target) in ROWS.items():
        if any(row in own for own in figures.values()):
            cells = (f"{own[row]:10.1f}" if row in own else f"{'-':>10}" for own in figures.values())
            print(f"{title:38}", *cells, "", compare(row, target, figures))


if __name__ == "__main__":
    main()
