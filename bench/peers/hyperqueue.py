"""HyperQueue with its journal, which it does not sync before it answers. It keeps no output here."""

import json
import os
from pathlib import Path

from scheduler import GPUS, Command, Scheduler, daemon, output, wait_until


class HyperQueue(Scheduler):
    programs = ("hq",)

    def start(self) -> str:
        os.environ["HQ_SERVER_DIR"] = str(Path("server").absolute())
        server = daemon("server", "hq", "server", "start", "--host", "127.0.0.1", "--journal", "journal")
        wait_until(lambda: "pid" in output("hq", "--output-mode", "json", "server", "info", must_succeed=False))
        resources = ["--cpus", "64", "--detect-resources", "none", "--resource", f"gpus/nvidia=range(0-{GPUS - 1})"]
        self.services = {"coordinator": server, "agent": daemon("worker", "hq", "worker", "start", *resources)}
        wait_until(lambda: "RUNNING" in output("hq", "worker", "list"))
        self.list_jobs = ["hq", "job", "list"]
        return output("hq", "--version").strip()

    def submit(self, script: Path, array: int = 0) -> Command:
        flags = ["--stdout", "none", "--stderr", "none", "--resource", "gpus/nvidia=1"]
        return ["hq", "submit", *flags, *(["--array", f"1-{array}"] if array else []), str(script)]

    def wait_for_all(self) -> None:
        output("hq", "job", "wait", "all")

    def count_succeeded(self) -> int:
        jobs = json.loads(output("hq", "--output-mode", "json", "job", "list", "--all"))
        return sum(int(job["task_stats"]["finished"]) for job in jobs)

    def count_unfinished(self) -> int:
        return len(json.loads(output("hq", "--output-mode", "json", "job", "list")))
