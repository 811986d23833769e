"""Slurm with the shortest scheduling delays that it allows, and a munged of its own."""

import os
import socket
import stat
from pathlib import Path

from scheduler import FAR, GPUS, NEAR, Command, Preempting, SpeaksSlurm, daemon, output, wait_until

ONE_GPU = "--gres=gpu:1"


def settings(here: Path, controller: str, node: str) -> dict[str, object]:
    return {
        "ClusterName": "bench",
        "SlurmctldHost": f"{socket.gethostname().partition('.')[0]}({controller})",
        "AuthInfo": f"socket={here}/munge",
        "StateSaveLocation": here / "saved",
        "SlurmdSpoolDir": here / "spool",
        "SlurmctldPidFile": here / "slurmctld.pid",
        "SlurmdPidFile": here / "slurmd.pid",
        "MailProg": "/bin/true",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core",
        "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0",
        "SlurmdParameters": "config_overrides",
        "GresTypes": "gpu",
        "MaxJobCount": 20_000,
        "MinJobAge": 3600,
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
        "NodeName": f"node NodeAddr={node} Sockets=1 CoresPerSocket=64 ThreadsPerCore=1 Gres=gpu:{GPUS}",
    }


class Slurm(Preempting, SpeaksSlurm):
    programs = ("slurmctld", "slurmd", "sbatch", "munged")
    needs_root = True
    jobs_for_throughput = 200
    longest_pause = 1.1

    def start(self) -> str:
        return self.start_at("127.0.0.1", "127.0.0.1", [])

    def start_apart(self, enter: Command) -> str:
        return self.start_at(NEAR, FAR, enter)

    def start_at(self, controller_address: str, node_address: str, enter: Command) -> str:
        here = Path.cwd()
        # With only 127.0.0.1, Slurm's lookups take the machine for one without IPv4.
        output("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
        for gpu in range(GPUS):
            os.mknod(f"gpu-{gpu}", stat.S_IFCHR | 0o600, Path(os.devnull).stat().st_rdev)
        Path("gres.conf").write_text(f"Name=gpu File={here}/gpu-[0-{GPUS - 1}]\n")
        lines = [f"{key}={value}" for key, value in settings(here, controller_address, node_address).items()]
        lines.append("PartitionName=usual Nodes=node PriorityTier=1 GraceTime=0 Default=YES")
        lines.append("PartitionName=urgent Nodes=node PriorityTier=2 PreemptMode=OFF")
        Path("slurm.conf").write_text("\n".join(lines) + "\n")
        os.environ["SLURM_CONF"] = str(here / "slurm.conf")
        for folder in ("saved", "spool"):
            Path(folder).mkdir()
        output("mungekey", "--create", "--keyfile", here / "key")
        files = [f"--{kind}-file={here}/{kind}" for kind in ("key", "pid", "seed")]
        daemon("munged", "munged", "--foreground", "--num-threads=10", f"--socket={here}/munge", *files)
        wait_until(Path("munge").exists)
        controller = daemon("slurmctld", "slurmctld", "-D")
        wait_until(lambda: " UP" in output("scontrol", "ping", must_succeed=False))
        self.services = {"coordinator": controller, "agent": daemon("slurmd", *enter, "slurmd", "-D", "-N", "node")}
        wait_until(lambda: output("sinfo", "--noheader", "--format=%t").strip() == "idle", 0.2)
        self.list_jobs = ["squeue"]
        return output("sinfo", "--version").strip()

    def submit(self, script: Path, array: int = 0) -> Command:
        return ["sbatch", "--output=/dev/null", ONE_GPU, *([f"--array=1-{array}"] if array else []), str(script)]

    def submit_for_latency(self, script: Path) -> Command:
        """`srun` starts a job many times sooner than `sbatch`."""
        return ["srun", ONE_GPU, str(script)]

    def submit_victim(self, script: Path) -> Command:
        return self.submit(script)

    def submit_urgent(self, script: Path) -> Command:
        return ["sbatch", "--output=/dev/null", "--partition=urgent", f"--gres=gpu:{GPUS}", str(script)]

    def cancel_victims(self) -> None:
        output("scancel", "--partition=usual")

    def wait_for_all(self) -> None:
        wait_until(lambda: self.count_unfinished() == 0, 0.1)

    def count_succeeded(self) -> int:
        return len(output("squeue", "--noheader", "--array", "--states=COMPLETED").splitlines())

    def count_unfinished(self) -> int:
        return len(output("squeue", "--noheader").splitlines())
