"""Shows that a skipped test of each kind fails CI, with the real output of Rust's and pytest's runners."""

import subprocess

import pytest
from cluster import SOURCE

LIST_SKIPS = SOURCE / "scripts/list-skips"
AS_IN_CI = ["--allow", SOURCE / ".ci/allowed-skips"]
RUST = "echo '#[test] fn one() {} #[test] %s fn two() {}' | rustc --test -o tests - && ./tests"
PYTEST = "printf 'import pytest\\ndef test_it(): %s' >test_it.py && pytest -q --disable-plugin-autoload"
ON_THE_HOST = "echo 'NOT RUN: units::one needs systemd'"


def run(folder, script, *flags):
    command = [LIST_SKIPS, *flags, "sh", "-c", script]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    "script",
    [
        RUST % "#[ignore]",
        PYTEST % "pytest.skip()",
        PYTEST % "pytest.xfail()",
        f"{ON_THE_HOST} >&2",
        f"{ON_THE_HOST}; echo 'RAN BOOTED: units::one_more'",
        "echo 'NOT CHECKED: the device filter'",
        "echo 'NOT RUN: make gpu-check needs an NVIDIA GPU, and more'",
    ],
)
def test_a_skip_fails_ci_and_is_only_listed_elsewhere(tmp_path, script):
    strict, lenient = run(tmp_path, script, *AS_IN_CI), run(tmp_path, script)
    assert strict.returncode == 1 and "does not allow" in strict.stdout
    assert lenient.returncode == 0 and "These were skipped" in lenient.stdout


@pytest.mark.parametrize(
    "script",
    [
        RUST % "",
        PYTEST % "pass",
        f"{LIST_SKIPS} {ON_THE_HOST}; echo 'RAN BOOTED: units::one'",
        "echo 'NOT RUN: make gpu-check needs an NVIDIA GPU'",
    ],
)
def test_ci_passes_if_each_test_ran_somewhere_or_may_be_skipped(tmp_path, script):
    done = run(tmp_path, script, *AS_IN_CI)
    assert done.returncode == 0, done.stdout


def test_the_commands_own_failure_is_kept(tmp_path):
    assert run(tmp_path, "exit 3", *AS_IN_CI).returncode == 3
