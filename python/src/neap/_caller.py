"""What a job inherits from the process that submits it."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

# An MPI library takes these as the way to its launcher, which holds only for the process that was given them.
OF_MPI_LAUNCHER = re.compile(r"PMI_(FD|PORT|ID|RANK|SIZE|JOBID)|PMIX_(NAMESPACE|RANK|SERVER_URI.*)")
OF_SLURM_JOB = re.compile(
    r"SLURMD_NODENAME|SRUN_CPUS_PER_TASK|SLURM_(ARRAY_|CLUSTER_NAME|CPUS_|CPU_BIND|DISTRIBUTION|EXPORT_ENV"
    r"|GET_USER_ENV|GPUS|GPU_BIND|GTIDS|JOBID|JOB_|LAUNCH_NODE_|LOCALID|MEM_PER_|NNODES|NODEID|NODELIST|NODE_ALIASES"
    r"|NPROCS|NTASKS|OPEN_MODE|OVERCOMMIT|PRIO_PROCESS|PROCID|RESTART_COUNT|SRUN_COMM_|STEP|SUBMIT_|TASKS_PER_NODE"
    r"|TASK_PID|THREADS_PER_CORE|TOPOLOGY_).*"
)
STEERS_MPI = re.compile(r"(OMPI|PRTE)_MCA_(ras|plm)=\^slurm|OMPI_MCA_plm_rsh_agent=.*--as-remote-shell")


def environment() -> dict[str, str]:
    """Returns this process's variables, without those that describe the job that it runs in."""
    variables = {name: value for name, value in os.environ.items() if not OF_MPI_LAUNCHER.fullmatch(name)}
    if "NEAP_JOB_ID" not in variables and "SLURM_JOB_ID" not in variables:
        return variables
    _withdraw_slurm_commands(variables)
    return {
        name: value
        for name, value in variables.items()
        if not OF_SLURM_JOB.fullmatch(name) and not STEERS_MPI.fullmatch(f"{name}={value}")
    }


def _withdraw_slurm_commands(variables: dict[str, str]) -> None:
    """Their folder may be missing on the node of the new job."""
    folder = variables.pop("NEAP_SLURM_COMMANDS", None)
    if folder is None:
        return
    variables.pop("NEAP_SLURM_LOGIN", None)
    earlier = variables.pop("NEAP_SLURM_BASH_ENV", None)
    if variables.get("BASH_ENV", "").endswith("start.bash"):
        del variables["BASH_ENV"]
        if earlier is not None:
            variables["BASH_ENV"] = earlier
    if "PATH" in variables:
        variables["PATH"] = ":".join(entry for entry in variables["PATH"].split(":") if entry != folder)


def directory(chosen: str | None) -> str:
    try:
        return os.getcwd() if chosen is None else str(Path(chosen).absolute())
    except FileNotFoundError:
        raise FileNotFoundError("the working directory is gone; change to one that exists, or give `chdir`") from None


def umask() -> int:
    # The call that reads it also sets it, which other threads would notice.
    with suppress(OSError):
        if found := re.search(rb"^Umask:\s*(\d+)", Path("/proc/self/status").read_bytes(), re.MULTILINE):
            return int(found[1], 8)
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def is_here(path: str) -> bool:
    try:
        return os.path.samefile(path, ".")
    except OSError:
        return False
