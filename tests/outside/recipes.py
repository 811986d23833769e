"""Runs the commands of the manual's recipes on two simulated nodes."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from cluster import BUILT, SOURCE, Cluster, program

PAGE = (SOURCE / "docs/jobs/recipes.md").read_text()
COMMANDS = dict(re.findall(r"^## ([^\n]+)\n\n```sh\n(.*?)```", PAGE, flags=re.DOTALL | re.MULTILINE))
CHECKPOINTS = "PyTorch, with checkpoints under preemption"


def two_nodes(**variables):
    environment = {
        # So that `python` is PyTorch's, and not the tests' own.
        "PATH": f"{BUILT}:{Path(program('torchrun')).parent}:{os.environ['PATH']}",
        # With the tests' own cache of bytecode, the jobs would compile all of PyTorch again.
        "PYTHONPYCACHEPREFIX": "",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        **variables,
    }
    cluster = Cluster("--simulate", "nodes=2,gpus=1", environment=environment)
    shutil.copytree(SOURCE / "examples", cluster.folder / "examples")
    return cluster


def follow(cluster, heading):
    """Returns the id of the recipe's job, and then the lines that its commands printed."""
    script = ["bash", "-ec", COMMANDS[heading] + 'echo "$job"']
    output = subprocess.check_output(script, cwd=cluster.folder, env=cluster.environment, text=True, timeout=600)
    *printed, job = output.splitlines()
    return job, *printed
