import concurrent.futures
import os
import signal
import stat
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest
from clusters import until
from relay import relay_to

import neap


@pytest.fixture
def folder(tmp_path):
    """Every test must leave it empty."""
    yield tmp_path / "calls"
    assert list((tmp_path / "calls").glob("*")) == []


def gated():
    def wait():
        while not os.path.exists("go"):
            time.sleep(0.02)
        return "went"

    return wait


def test_a_program_runs_its_own_functions_classes_and_modules_and_waits_at_exit(folder):
    Path("project").mkdir()
    Path("project/sibling.py").write_text("def double(x): return 2 * x")
    Path("project/main.py").write_text(f"""
import dataclasses, os, neap, sibling

@dataclasses.dataclass
class Point:
    x: int

def move(point, *, by):
    return Point(sibling.double(point.x) + by)

executor = neap.Executor(folder={str(folder)!r}, gpus=2)
print(executor.submit(move, Point(3), by=1).result() == Point(7))
executor.submit(lambda: os.environ["CUDA_VISIBLE_DEVICES"]).add_done_callback(lambda done: print(done.result()))
del executor
""")
    assert subprocess.check_output([sys.executable, "project/main.py"], timeout=60).split() == [b"True", b"0,1"]


def test_map_keeps_the_order_and_large_values_travel_both_ways(folder):
    large = os.urandom(64 << 20)
    with neap.Executor(folder=folder) as executor:
        reversal = executor.submit(lambda data: data[::-1], large)
        assert list(executor.map(lambda a, b: a * b, range(5), range(1, 6), timeout=30)) == [0, 2, 6, 12, 20]
    assert isinstance(executor, concurrent.futures.Executor)
    assert reversal.result(0) == large[::-1]
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(print)


def test_an_exception_comes_back_with_its_traceback_even_if_pickle_cannot_carry_it(folder):
    class Awkward(Exception):
        def __init__(self, one, two):
            super().__init__(one + two)

    def throw(make):
        raise make()

    with neap.Executor(folder=folder) as executor:
        plain = executor.submit(throw, lambda: KeyError("absent"))
        unloadable = executor.submit(throw, lambda: Awkward("odd ", "one"))
        unsavable = executor.submit(throw, lambda: ValueError(threading.Lock()))
        bad_result = executor.submit(lambda: threading.Lock())
        with pytest.raises(TypeError, match="pickle"):
            executor.submit(print, threading.Lock())
    with pytest.raises(KeyError, match="absent") as raised:
        plain.result()
    assert "in throw\n    raise make()" in "".join(traceback.format_exception(raised.value))
    assert plain.job.status().state == "failed"
    for future, said in [(unloadable, "Awkward: odd one"), (unsavable, "ValueError: <unlocked")]:
        with pytest.raises(neap.RemoteError, match=said):
            future.result()
    with pytest.raises(TypeError, match="pickle"):
        bad_result.result()


@pytest.mark.parametrize(
    ("options", "call", "said"),
    [
        ({}, lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL|signal 9"),
        ({}, lambda: (os.write(2, b"last words"), os._exit(5)), "(?s)5.*last words"),
        ({}, lambda: os._exit(0), "left no result"),
        ({"time": "1s"}, lambda: time.sleep(60), "time limit"),
        ({"python": "/no/such/python"}, print, "nodes need .* this Python"),
    ],
)
def test_a_job_that_dies_says_how(folder, options, call, said):
    with neap.Executor(folder=folder, **options) as executor, pytest.raises(neap.Error, match=said):
        executor.submit(call).result(30)


def test_a_payload_is_private_and_a_node_that_lacks_it_says_so(cluster, folder):
    earlier = os.umask(0)
    try:
        executor = neap.Executor(folder=folder, paused=True)
        future = executor.submit(print, "secret")
    finally:
        os.umask(earlier)
    paths = [folder, *folder.rglob("*")]
    modes = {stat.S_IMODE(path.stat().st_mode) for path in paths}
    next(folder.glob("*/worker.py")).unlink()
    cluster.neap("resume", future.job.id)
    assert modes == {0o700, 0o600}
    with pytest.raises(neap.JobFailed, match="a `folder` that the nodes share"):
        future.result(30)


def test_habits_from_other_executors_get_advice(folder):
    with pytest.raises(TypeError, match="your limits decide"):
        neap.Executor(max_workers=4)
    with pytest.raises(TypeError, match="holds your token"):
        neap.Executor(folder=folder).submit(print, neap.Client())


def test_an_open_folder_is_refused_and_stale_payloads_are_removed(folder):
    for name in ["neap-call-old", "neap-call-new", "unrelated"]:
        (folder / name).mkdir(parents=True)
        os.utime(folder / name, None if "new" in name else (0, 0))
    folder.chmod(0o777)
    with pytest.raises(neap.Error, match="other users could replace"):
        neap.Executor(folder=folder)
    folder.chmod(0o700)
    neap.Executor(folder=folder)
    for name in ["neap-call-new", "unrelated"]:
        (folder / name).rmdir()


def test_cancelling_either_the_future_or_the_job_ends_both(cluster, folder):
    with neap.Executor(folder=folder) as executor:
        ours, theirs = executor.submit(gated()), executor.submit(gated())
        until(ours.running, "the call to start")
        assert ours.cancel()
        cluster.neap("cancel", theirs.job.id)
        assert not concurrent.futures.wait([ours, theirs], 30).not_done
    assert ours.cancelled()
    assert ours.job.status().state == "cancelled"
    with pytest.raises(neap.JobCancelled, match="was cancelled by"):
        theirs.result()
    assert not theirs.cancel()


def test_shutdown_cancels_only_the_calls_that_wait(folder):
    executor = neap.Executor(folder=folder, gpus=4, on_nodes=["sim-1"])
    first, *others = (executor.submit(gated()) for _ in range(3))
    executor.shutdown(wait=False, cancel_futures=True)
    Path("go").touch()
    executor.shutdown()
    assert first.result(0) == "went"
    assert [(each.cancelled(), each.job.status().attempt) for each in others] == [(True, 0)] * 2


@pytest.mark.parametrize("start", ["with executor", "if True"])
def test_ctrl_c_cancels_the_jobs(folder, start):
    program = f"""
import neap, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
executor = neap.Executor(folder={str(folder)!r})
{start}:
    future = executor.submit(time.sleep, 60)
    print(future.job.id, flush=True)
    future.result()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as process:
        job = neap.job(int(process.stdout.readline()))
        process.send_signal(signal.SIGINT)
    assert job.wait(30).state == "cancelled"


def test_a_preempted_call_runs_again_and_only_its_last_attempt_counts(folder):
    def train():
        if os.environ["NEAP_ATTEMPT"] == "1":
            signal.signal(signal.SIGTERM, lambda *_: sys.exit("preempted"))
            Path("started").touch()
            time.sleep(60)
        return int(os.environ["NEAP_ATTEMPT"])

    with neap.Executor(folder=folder, gpus=4, on_nodes=["sim-1"], preemptible=True) as executor:
        future = executor.submit(train)
        until(Path("started").exists, "the first attempt")
        neap.submit(["true"], gpus=4, nodes=2).wait(30, check=True)
        assert future.result(30) == 2


def test_a_call_that_raises_is_retried_and_rank_0_gives_the_result(folder):
    with neap.Executor(folder=folder, retries=1, nodes=2) as executor:
        future = executor.submit(lambda: (1 // (int(os.environ["NEAP_ATTEMPT"]) - 1), os.environ["NEAP_RANK"]))
        assert future.result(30) == (1, "0")


def test_hundreds_of_futures_take_two_threads_and_few_requests(cluster, folder):
    def own_threads():
        return [thread for thread in threading.enumerate() if thread.name == "neap-executor"]

    gate = neap.submit(["true"], paused=True)
    until(lambda: not own_threads(), "earlier executors to stop")
    began = time.monotonic()
    with relay_to(cluster) as relay:
        with neap.Executor(client=neap.Client(relay.url), folder=folder, after_any=gate) as executor:
            futures = [executor.submit(pow, n, 2) for n in range(200)]
            threads = own_threads()
            gate.cancel()
        looks = [request for request in relay.requests if request.startswith("GET")]
        until(lambda: not own_threads(), "the threads to stop")
    assert [future.result(0) for future in futures] == [n * n for n in range(200)]
    assert len(threads) == 2
    # The rate of requests has a bound that does not depend on the number of futures.
    assert len(looks) <= 2 + (time.monotonic() - began) / neap._watcher.GATHER_INTERVAL
    assert [look for look in looks if not look.startswith("GET /v1/jobs?")] == ["GET /v1/stream HTTP/1.1\r\n"]
