"""Installs neap on booted machines by its guide, and checks the result. `make test-systemd` runs it."""

import argparse
import signal
import subprocess
import sys
import time
from pathlib import Path

import guide
import one_server
import other_ways
import researcher
import slurm_lab
import squeeze
import strangers
from machines import BOOT, Failure, lab

NOT_ALLOWED = 77
SCENARIOS = {
    "one-server": one_server.OneServer,
    "strangers": strangers.Strangers,
    "researcher": researcher.Researcher,
    "slurm-lab": slurm_lab.SlurmLab,
    "three-servers": other_ways.ThreeServers,
    "no-package": other_ways.NoPackage,
}
# These scenarios run only when named, since they need large downloads.
ON_REQUEST = {"squeeze": squeeze.Squeeze}


def passes(check):
    started = time.monotonic()
    try:
        check()
    except Failure as failure:
        print(f"FAILED  {check.__name__.replace('_', ' ')}\n{failure}", flush=True)
        return False
    print(f"ok      {check.__name__.replace('_', ' ')} ({time.monotonic() - started:.1f} s)", flush=True)
    return True


def play(kind, files):
    """A scenario's checks run in order and build on each other, so it ends at the first failure."""
    with lab(kind.HOSTS, files, kind.FOLDERS) as machines:
        if all(passes(check) for check in kind(machines, files).checks()):
            return True
        for name, machine in machines.items():
            print(f"--- The log of {name}\n{machine.attempt('journalctl -q -n 30 -u neap-*').stdout}", flush=True)
        if files.hold:
            print("The machines are up, for `scripts/boot-systemd run`. Ctrl-C stops them.", flush=True)
            signal.pause()
        return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("binary", "package", "nats_server", "nvml"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", choices=SCENARIOS | ON_REQUEST, help="one scenario")
    parser.add_argument("--hold", action="store_true", help="keep the machines after a failure")
    files = parser.parse_args()
    if code := subprocess.run([BOOT, "check"], check=False).returncode:
        return 0 if code == NOT_ALLOWED else code
    # Exit normally on SIGTERM, so that the machines are stopped.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    results = []
    for name in [files.only] if files.only else SCENARIOS:
        print(f"== {name}", flush=True)
        results.append(play((SCENARIOS | ON_REQUEST)[name], files))
    if all(results) and not files.only and (missed := guide.sections_not_followed()):
        print(f"FAILED  no scenario follows the guide's {missed}")
        return 1
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
