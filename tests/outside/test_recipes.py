"""The manual's recipes, with the real frameworks on the CPU. test_torchrun.py has the one for checkpoints."""

import re
import shutil
import socket
from contextlib import suppress
from pathlib import Path

import pytest
from cluster import until
from recipes import CHECKPOINTS, COMMANDS, PAGE, follow, two_nodes

ONE_PROCESS_ON_EACH_NODE = ["Lightning", "Accelerate", "DeepSpeed"]


def output_of_success(cluster, job):
    until(lambda: cluster.job(job)["state"] in {"succeeded", "failed"}, f"job {job} to end", 600)
    output = cluster.neap(f"logs {job}")
    assert cluster.job(job)["state"] == "succeeded", output
    return output


def assert_one_world(output):
    """Each rank has its own random initial weights and data, so equal final weights show that they trained together."""
    reports = sorted(set(re.findall(r"rank (\d+) of (\d+) on cpu.*: weights (-?[\d.]+)", output)))
    assert reports and reports == [(rank, "2", reports[0][2]) for rank in "01"], output


def processes_of_tasks(cluster):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_the_clusters_own = (process / "exe").readlink().name in {"neap", "nats-server"}
            if (process / "cwd").readlink().is_relative_to(cluster.folder) and not is_the_clusters_own:
                found.append(process.name)
    return found


def test_every_recipe_has_a_test():
    assert set(COMMANDS) == {CHECKPOINTS, "A sweep", "Ray", *ONE_PROCESS_ON_EACH_NODE}
    assert PAGE.count("```sh") == len(COMMANDS)


def test_a_sweep_prints_its_best_trial():
    with two_nodes() as cluster:
        job, best = follow(cluster, "A sweep")
        results = {path.read_text().strip() for path in cluster.folder.glob(f"runs/{job}/*.txt")}
        assert len(results) == 4 and best == min(results, key=lambda result: float(result.split()[0]))


@pytest.mark.parametrize("framework", ONE_PROCESS_ON_EACH_NODE)
def test_two_nodes_train_one_model(framework):
    with two_nodes() as cluster:
        (job,) = follow(cluster, framework)
        assert_one_world(output_of_success(cluster, job))
        for rank in range(2):
            assert f"rank {rank} of 2" in cluster.neap(f"logs {job} --rank {rank}")


def test_ray_trains_one_model_on_two_nodes_and_leaves_no_process():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], (
        "run `make test-recipes`, which keeps Ray off the network"
    )
    with two_nodes() as cluster:
        offline = shutil.copytree(Path(__file__).with_name("offline_ray"), cluster.folder / "offline_ray")
        cluster.environment |= {"PYTHONPATH": str(offline), "RAY_TMPDIR": str(cluster.folder)}
        (job,) = follow(cluster, "Ray")
        until(lambda: processes_of_tasks(cluster), "the job's processes to start")
        output = output_of_success(cluster, job)
        assert_one_world(output)
        assert len(set(re.findall(r"on cpu of (\S+):", output))) == 2, output
        until(lambda: not processes_of_tasks(cluster), "Ray's processes to end")
