"""`neap up`, whose nats-server syncs every write."""

import json
import os
from pathlib import Path

from scheduler import FAR, GPUS, NEAR, Command, Preempting, SpeaksSlurm, daemon, output, wait_until


class Neap(Preempting, SpeaksSlurm):
    programs = ("neap",)

    def start(self) -> str:
        os.environ["NEAP_URL"] = f"unix:{Path.cwd()}/up/neap.sock"
        daemon("up", "neap", "up", "--dir", "up", "--simulate", f"nodes=1,gpus={GPUS}")
        wait_until(lambda: "ready:" in Path("up.log").read_text())
        names = {"coordinator": "coordinator", "agent": "sim-1", "nats-server": "nats"}
        self.services = {service: int(Path(f"up/{name}.pid").read_text()) for service, name in names.items()}
        self.list_jobs = ["neap", "jobs"]
        return self.link_commands()

    def start_apart(self, enter: Command) -> str:
        """`neap up` listens only on loopback, so this starts each service."""
        os.environ["NEAP_URL"] = f"unix:{Path.cwd()}/neap.sock"
        nats = f"nats.url = 'nats://{NEAR}:4222'\n"
        Path("coordinator.toml").write_text(f"socket = '{Path.cwd()}/neap.sock'\n{nats}")
        node = f"name = 'far'\naddress = '{FAR}'\nstate_dir = 'far'\nrun_as = 'agent'\nsimulate.gpus = {GPUS}\n"
        Path("agent.toml").write_text(node + nats)
        daemon("nats", "nats-server", "--addr", NEAR, "--jetstream", "--store_dir", "nats")
        daemon("coordinator", "neap", "coordinator", "--config", "coordinator.toml")
        daemon("agent", *enter, "neap", "agent", "--config", "agent.toml")
        wait_until(lambda: "ready" in output("neap", "nodes", must_succeed=False))
        return self.link_commands()

    def link_commands(self) -> str:
        """Puts Slurm's commands on PATH, and returns the version."""
        output("neap", "slurm", "link", "bin")
        os.environ["PATH"] = f"{Path.cwd()}/bin:{os.environ['PATH']}"
        return f"{output('neap', '--version').strip()}, {output('nats-server', '--version').strip()}"

    def submit(self, script: Path, array: int = 0) -> Command:
        return ["neap", "submit", "-g", "1", *([f"--array=1-{array}"] if array else []), "--", str(script)]

    def submit_victim(self, script: Path) -> Command:
        return ["neap", "submit", "-g", "1", "--preemptible", "--", str(script)]

    def submit_urgent(self, script: Path) -> Command:
        return ["neap", "submit", "-g", str(GPUS), "--", str(script)]

    def cancel_victims(self) -> None:
        output("neap", "cancel", "--me")

    def wait_for_all(self) -> None:
        # The table has each array in place of its elements.
        if ids := [line.split()[0] for line in output("neap", "jobs").splitlines()[1:]]:
            output("neap", "wait", *ids, must_succeed=False)

    def count_succeeded(self) -> int:
        return len(json.loads(output("neap", "jobs", "--json", "--state", "succeeded")))

    def count_unfinished(self) -> int:
        return len(json.loads(output("neap", "jobs", "--json")))
