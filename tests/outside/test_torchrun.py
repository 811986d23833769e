"""The manual's two-node torchrun job, on the CPU: warned, preempted, and resumed."""

import os
import re
import subprocess

from cluster import SOURCE, program, until
from recipes import CHECKPOINTS, follow, two_nodes

STEPS = 1000
COMPARE = """
import sys, torch
one, other = (torch.load(path)["model"] for path in sys.argv[1:])
sys.exit(any(not one[name].equal(other[name]) for name in one))
"""
LIST_THREADS = """
import pathlib, runpy, sys
runpy.run_path(sys.argv[1])["main"]()
print("threads:", *(path.read_text().strip() for path in pathlib.Path("/proc/self/task").glob("*/comm")))
"""


def python_with_torch():
    return program("torchrun").removesuffix("torchrun") + "python3"


def test_the_example_leaves_no_thread_of_gloo_to_abort_its_exit(tmp_path):
    alone = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    environment = {**os.environ, **alone, "STEPS": "3", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPYCACHEPREFIX": ""}
    command = [python_with_torch(), "-c", LIST_THREADS, SOURCE / "examples/torchrun/train.py"]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=600)
    assert "saved step 3" in output and "gloo" not in output.split("threads:")[1]


def test_training_that_is_preempted_ends_as_if_it_had_not_been():
    with two_nodes(STEPS=str(STEPS)) as cluster:
        (job,) = follow(cluster, CHECKPOINTS)

        def output(job, attempt=1):
            return cluster.neap(f"logs {job} --rank 0 --attempt {attempt} --stream stdout")

        cluster.expect(job, state="running")
        until(lambda: "step 100," in output(job), "the training to begin")
        cluster.neap("run -g 1 -- true")
        cluster.neap(f"wait {job}")
        (stopped_at,) = re.findall(r"saved step (\d+)", output(job))
        assert int(stopped_at) < STEPS and f"training from step {stopped_at}, in 2 processes" in output(job, 2)
        assert any("preempted" in (entry["detail"] or "") for entry in cluster.job(job)["history"])

        (unbroken,) = follow(cluster, CHECKPOINTS)
        cluster.neap(f"wait {unbroken}")

        (warned,) = follow(cluster, CHECKPOINTS)
        cluster.expect(warned, state="running")
        until(lambda: "step 100," in output(warned), "the training to begin")
        cluster.neap(f"update {warned} --time 61s")
        cluster.expect(warned, state="failed")
        assert "saved step" in output(warned) and "time limit" not in cluster.job(warned)["message"]

        paths = [cluster.folder / f"checkpoint-{each}.pt" for each in (job, unbroken)]
        assert subprocess.run([python_with_torch(), "-c", COMPARE, *paths], check=False).returncode == 0, (
            "the weights differ"
        )
        print(f"preempted at step {stopped_at} of {STEPS}; the final weights equal an unbroken run's")
