"""Nomad, with 1,000 of 8,000 simulated MHz for a GPU. Everything that would look for other services is off."""

import json
import os
import urllib.request
import uuid
from pathlib import Path
from typing import Any

from scheduler import GPUS, Command, Scheduler, daemon, output, wait_until

LOOPBACK = "127.0.0.1"


def call_api(path: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(f"http://{LOOPBACK}:4646/v1/{path}", data, timeout=60) as reply:
        return json.load(reply)


def has_a_ready_node() -> bool:
    try:
        return any(node["Status"] == "ready" for node in call_api("nodes"))
    except OSError:
        return False


def start_agent(name: str, own: dict[str, object]) -> int:
    shared = {
        "data_dir": str(Path(name).absolute()),
        "bind_addr": LOOPBACK,
        "advertise": dict.fromkeys(("http", "rpc", "serf"), LOOPBACK),
        "disable_update_check": True,
        "consul": dict.fromkeys(("auto_advertise", "server_auto_join", "client_auto_join"), False),
    }
    Path(f"{name}.json").write_text(json.dumps(shared | own))
    return daemon(name, "nomad", "agent", f"-config={name}.json")


def job_for(script: Path, count: int) -> object:
    task = {
        "Name": "task",
        "Driver": "raw_exec",
        "Config": {"command": str(script)},
        "Resources": {"CPU": 1000, "MemoryMB": 32},
        "LogConfig": {"Disabled": True},
    }
    group = {"Name": "group", "Count": count, "Tasks": [task]}
    return {"Job": {"ID": uuid.uuid4().hex[:12], "Type": "batch", "TaskGroups": [group]}}


class Nomad(Scheduler):
    programs = ("nomad",)
    needs_root = True
    longest_pause = 1.1
    jobs_for_throughput = 100

    def start(self) -> str:
        # The run has a mount namespace of its own. This keeps Nomad from the host's cgroups and sockets.
        output("umount", "--recursive", "/sys/fs/cgroup")
        output("mount", "--types", "tmpfs", "tmpfs", "/run")
        os.environ["CHECKPOINT_DISABLE"] = "1"
        fingerprints = "arch,cgroup,cpu,host,memory,network,nomad,signal,storage"
        client = {
            "enabled": True,
            "servers": [f"{LOOPBACK}:4647"],
            "network_interface": "lo",
            "cpu_total_compute": 1000 * GPUS,
            "options": {"fingerprint.allowlist": fingerprints, "driver.allowlist": "raw_exec"},
        }
        plugin = [{"raw_exec": [{"config": [{"enabled": True}]}]}]
        self.services = {
            "coordinator": start_agent("server", {"server": {"enabled": True, "bootstrap_expect": 1}}),
            "agent": start_agent("client", {"client": client, "ports": {"http": 4656}, "plugin": plugin}),
        }
        wait_until(has_a_ready_node, 0.2)
        self.list_jobs = ["nomad", "job", "status"]
        return output("nomad", "version").splitlines()[0]

    def submit(self, script: Path, array: int = 0) -> Command:
        file = Path(f"{uuid.uuid4().hex}.json")
        file.write_text(json.dumps(job_for(script, array or 1)))
        return ["nomad", "job", "run", "-detach", "-json", str(file)]

    def enqueue(self, script: Path) -> None:
        """Uses the API, since the command line is too slow for 10,000 jobs."""
        call_api("jobs", job_for(script, 1))

    def wait_for_all(self) -> None:
        wait_until(lambda: self.count_unfinished() == 0, 0.1)

    def count_succeeded(self) -> int:
        return sum(int(job["JobSummary"]["Summary"]["group"]["Complete"]) for job in call_api("jobs"))

    def count_unfinished(self) -> int:
        return sum(
            job["Status"] != "dead" or job["JobSummary"]["Summary"]["group"]["Queued"] > 0 for job in call_api("jobs")
        )
