"""neap, whose nats-server syncs every write."""

import json
import os
import shutil
from pathlib import Path

from scheduler import FAR, GPUS, NEAR, Command, Preempting, SpeaksSlurm, daemon, output, wait_until

BOOT = Path(__file__).absolute().parents[2] / "scripts/boot-systemd"
MACHINE = "bench"
SERVICES = {"coordinator": "coordinator", "agent": "sim-1", "nats-server": "nats"}


class Unconfined(Preempting, SpeaksSlurm):
    """`neap up`, whose jobs are plain processes."""

    programs: tuple[str, ...] = ("neap", "nats-server")

    def start(self) -> str:
        self.start_up()
        self.services = {service: int(Path(f"up/{name}.pid").read_text()) for service, name in SERVICES.items()}
        return self.link_commands()

    def start_up(self, *enter: str | Path) -> None:
        os.environ["NEAP_URL"] = f"unix:{Path.cwd()}/up/neap.sock"
        daemon("up", *enter, "neap", "up", "--dir", Path.cwd() / "up", "--simulate", f"nodes=1,gpus={GPUS}")
        wait_until(lambda: "ready:" in Path("up.log").read_text())
        self.list_jobs = ["neap", "jobs"]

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
        output("neap", "cancel", *self.unfinished(), must_succeed=False)

    def unfinished(self) -> list[str]:
        # The table has each array in place of its elements.
        return [line.split()[0] for line in output("neap", "jobs").splitlines()[1:]]

    def wait_for_all(self) -> None:
        if ids := self.unfinished():
            output("neap", "wait", *ids, must_succeed=False)

    def count_succeeded(self) -> int:
        return len(json.loads(output("neap", "jobs", "--json", "--state", "succeeded")))

    def count_unfinished(self) -> int:
        return len(json.loads(output("neap", "jobs", "--json")))


class Neap(Unconfined):
    """As on a shared cluster: on a machine with systemd, where each job runs as its user and is confined.

    The machine shares the current folder, so the journal and the agent's files are on the same disk as the peers'.
    """

    programs = (*Unconfined.programs, "mmdebstrap")
    needs_root = True

    def start(self) -> str:
        os.environ["SHARED"] = str(Path.cwd())
        output(BOOT, "start", MACHINE, "0")
        for program in Unconfined.programs:
            output(BOOT, "copy", MACHINE, shutil.which(program) or program, f"/usr/local/bin/{program}")
        self.start_up(BOOT, "run", MACHINE)
        config = Path("up/sim-1.toml")
        # Root submits, as for the peers. Its jobs go through the same steps as any user's.
        text = config.read_text().replace('run_as = "agent"', 'run_as = "user"')
        config.write_text(text.replace("allow_root = false", "allow_root = true"))
        output(BOOT, "run", MACHINE, "kill", Path("up/sim-1.pid").read_text().strip())
        wait_until(Path("up/nodes/sim-1/trial").exists)
        if "/neap-job-1-task-" not in output("neap", "run", "--", "cat", "/proc/self/cgroup"):
            raise RuntimeError("jobs are not confined")
        self.services = {service: outer_pid(Path(f"up/{name}.pid").read_text()) for service, name in SERVICES.items()}
        unenforced = json.loads(output("neap", "nodes", "--json"))[0]["unenforced"]
        return f"{self.link_commands()}; not enforced: {', '.join(unenforced) or 'nothing'}"

    def stop(self) -> None:
        output(BOOT, "stop", MACHINE)

    def count_succeeded(self) -> int:
        return super().count_succeeded() - 1


def outer_pid(inner: str) -> int:
    """The id here of a process in the machine."""
    for status in Path("/proc").glob("[0-9]*/status"):
        if f"NSpid:\t{status.parent.name}\t{inner.strip()}\n" in status.read_text():
            return int(status.parent.name)
    raise RuntimeError(f"the machine has no process {inner}")
