import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from clusters import NEAP, frozen, until, until_state
from relay import relay_to

import neap

GATE = "until [ -e go ]; do sleep 0.02; done"


def shell(line, **options):
    return neap.submit(["sh", "-c", line], **options)


def variables_in(name):
    return dict(line.partition("=")[::2] for line in Path(name).read_text().splitlines())


def output_of(job):
    job.wait(30, check=True)
    return job.logs()


def test_a_job_runs_on_its_gpus_and_says_how_it_ended():
    job = shell("echo $CUDA_VISIBLE_DEVICES; echo oh >&2; exit 3", gpus=2)
    status = job.wait(30)
    assert (status.state, status.exit_code, status.end_reason) == ("failed", 3, "exited")
    assert (job.logs(stream="stdout"), job.logs(stream="stderr")) == ("0,1\n", "oh\n")
    with pytest.raises(neap.JobFailed, match=f"3.*neap logs {job.id}"):
        neap.job(job.id).wait(0, check=True)
    assert job.cancel().state == "failed"


def test_a_job_inherits_the_directory_the_environment_and_the_umask(monkeypatch, tmp_path):
    monkeypatch.setenv("NOT_UTF8", os.fsdecode(b"\xff"))
    earlier = os.umask(0o027)
    try:
        job = shell('pwd; umask; printf %s "$NOT_UTF8" > bytes')
    finally:
        os.umask(earlier)
    assert output_of(job).split() == [str(tmp_path), "0027"]
    assert Path("bytes").read_bytes() == b"\xff"


def test_choices_override_what_is_inherited(monkeypatch, tmp_path):
    monkeypatch.setenv("KEPT", "kept")
    monkeypatch.setenv("DROPPED", "dropped")
    Path("below").mkdir()
    line = "echo $PWD $KEPT $DROPPED $SET"
    shell(line, chdir="below", clean_env=True, env={"KEPT": None, "SET": "set"}, output=Path("out")).wait(30)
    assert Path("below/out").read_text().split() == [str(tmp_path / "below"), "kept", "set"]


def test_a_job_that_a_slurm_job_submits_has_the_variables_that_the_command_would_give(cluster):
    ours = f'{sys.executable} -c \'import neap; neap.submit(["env"], output="ours").wait(30)\''
    Path("outer.sh").write_text(f"#!/bin/sh\n#SBATCH -n 1\n{ours}\n{NEAP} wait $({NEAP} submit -o theirs env)\nenv\n")
    assert "SLURM_JOB_ID=" in output_of(neap.job(cluster.neap("submit", "outer.sh")))
    ours, theirs = (variables_in(name) for name in ["ours", "theirs"])
    assert ours["PATH"] == theirs["PATH"]
    # Python sets LC_CTYPE for itself where there is no locale.
    assert ours.keys() - {"LC_CTYPE"} == theirs.keys() - {"LC_CTYPE"}


def test_errors_carry_the_code_of_the_api():
    with pytest.raises(neap.ApiError) as missing:
        neap.job("no such/job")
    with pytest.raises(neap.ApiError) as large:
        neap.submit(["echo", "x" * (32 << 20)])
    assert (missing.value.code, missing.value.http_status, large.value.code) == ("not-found", 404, "too-large")


def test_a_submission_whose_reply_is_lost_makes_one_job(cluster):
    with relay_to(cluster, replies_to_lose=2) as relay:
        job = neap.Client(relay.url).submit(["true"], name="once")
    assert len(relay.requests) == 3
    assert [each["id"] for each in cluster.jobs_named("once")] == [job.id]


def test_a_wait_times_out_and_the_job_goes_on_until_it_is_cancelled(cluster):
    job = shell(GATE)
    until_state(job, "running")
    with pytest.raises(TimeoutError, match="it is running"):
        job.wait(0.1)
    with frozen(int(cluster.read("coordinator.pid"))), pytest.raises(neap.WaitTimeout, match="does not answer"):
        began = time.monotonic()
        job.wait(0.1)
    assert time.monotonic() - began < 10
    job.cancel()
    assert job.wait(30).state == "cancelled"


def test_waits_followers_and_futures_survive_a_restart_of_the_coordinator(cluster):
    job = shell(f"echo before; {GATE}; echo after")
    lines = job.logs(follow=True)
    with neap.Executor() as executor, ThreadPoolExecutor() as threads:
        try:
            future = executor.submit(subprocess.call, ["sh", "-c", f"{GATE}; exit 7"])
            waited = threads.submit(job.wait, 60)
            assert next(lines) == "before\n"
            rest = threads.submit(list, lines)
            until(future.running, "the call to start")
            cluster.restart_coordinator()
        finally:
            Path("go").touch()
        assert (waited.result().state, rest.result(), future.result(30)) == ("succeeded", ["after\n"], 7)


def test_following_gives_whole_lines_from_every_rank_while_they_run():
    job = shell(f"printf 'rank '; echo $NEAP_RANK; {GATE}; printf end", nodes=2)
    lines = job.logs(follow=True)
    assert {next(lines), next(lines)} == {"rank 0\n", "rank 1\n"}
    Path("go").touch()
    assert list(lines) == ["end", "end"]
    assert job.logs(rank=1) == "rank 1\nend"


def test_logs_cover_every_attempt_and_every_element():
    retried = shell("echo $NEAP_ATTEMPT; [ $NEAP_ATTEMPT = 2 ]", retries=1)
    array = shell("echo $NEAP_ARRAY_INDEX", array="4-6")
    assert list(retried.logs(follow=True)) == ["1\n", "2\n"]
    assert retried.logs(attempt=2) == "2\n"
    assert "".join(array.logs(follow=True)) == output_of(array) == "4\n5\n6\n"
    assert neap.job(f"{array.id}_5").logs() == "5\n"


def test_long_output_comes_whole():
    job = neap.submit([sys.executable, "-c", "for n in range(300_000): print(n, 'é€')"], env={"PYTHONUTF8": "1"})
    assert "".join(job.logs(follow=True)) == job.logs() == "".join(f"{n} é€\n" for n in range(300_000))
