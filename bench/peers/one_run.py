"""Takes one measure of one scheduler, and prints it as JSON. `main.py` runs this in namespaces of its own."""

import json
import os
import sys
from pathlib import Path

from hyperqueue import HyperQueue
from measures import MEASURES
from neap import Neap, Unconfined
from nomad import Nomad
from scheduler import Scheduler, SpeaksSlurm, add_host, output
from slurm import Slurm

SCHEDULERS: dict[str, type[Scheduler]] = {
    "neap": Neap,
    "unconfined": Unconfined,
    "HyperQueue": HyperQueue,
    "Slurm": Slurm,
    "Nomad": Nomad,
}


def main(name: str, measure: str) -> None:
    # HyperQueue listens on every address.
    if os.getpid() != 1 or len(output("ip", "-oneline", "link", "show", "up").splitlines()) > 0:
        sys.exit("This needs process and network namespaces of its own; run main.py.")
    if worker := os.fork():
        # PID 1 must reap every orphan.
        while (ended := os.wait())[0] != worker:
            pass
        sys.exit(ended[1] != 0)
    output("ip", "link", "set", "lo", "up")
    scheduler = SCHEDULERS[name]()
    try:
        if measure == "stream" and isinstance(scheduler, SpeaksSlurm):
            version = scheduler.start_apart(add_host())
        else:
            version = scheduler.start()
        print(json.dumps({"version": version, "figures": MEASURES[measure](scheduler)}))
    except Exception:
        for log in Path().glob("*.log"):
            print(f"The end of {log}:\n{log.read_text()[-1500:]}", file=sys.stderr)
        raise
    finally:
        scheduler.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
