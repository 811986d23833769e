"""Booted machines, set up as a lab's would be before neap is installed."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
BOOT = SOURCE / "scripts/boot-systemd"
# The person who follows the guide, with sudo.
ADMIN = "ada"
USERS = [ADMIN, "alice", "bob"]
GPUS = 4
PATIENCE = 60


class Failure(Exception):
    pass


def expect(condition, problem):
    if not condition:
        raise Failure(problem)


def expect_equal(found, wanted):
    expect(found == wanted, f"wanted {wanted!r}, and found {found!r}")


def eventually(probe, seconds=PATIENCE):
    """Waits until `probe` raises no Failure, and returns what it returns."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return probe()
        except Failure:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


class Machine:
    def __init__(self, name):
        self.name = name

    def attempt(self, script, user="root", feed=""):
        command = [BOOT, "run", self.name, "-u", user, "bash", "-e", "-o", "pipefail", "-c", script]
        try:
            return subprocess.run(
                command, input=feed, capture_output=True, text=True, errors="replace", timeout=PATIENCE, check=False
            )
        except subprocess.TimeoutExpired as late:
            raise Failure(f"{user}@{self.name} is still running:\n{script}\n{late.stdout}\n{late.stderr}") from None

    def run(self, script, user="root", feed=""):
        done = self.attempt(script, user, feed)
        expect(done.returncode == 0, f"{user}@{self.name} failed:\n{script}\n{done.stdout}{done.stderr}")
        return done.stdout.strip()

    def refuses(self, script, user, phrase, code=1):
        done = self.attempt(script, user)
        said = f"`{script}` as {user} exited {done.returncode}, saying:\n{done.stdout}{done.stderr}"
        expect(done.returncode == code and phrase in done.stderr, f"wanted {code} and {phrase!r}, but {said}")
        return done

    def json(self, arguments, user=ADMIN):
        return json.loads(self.run(f"neap --json {arguments}", user))

    def copy(self, file, path):
        subprocess.run([BOOT, "copy", self.name, file, path], check=True)

    def write(self, path, text):
        self.run(f"install -D -m 644 /dev/null {path} && cat >{path}", feed=text)

    def unit(self, unit, field):
        return self.run(f"systemctl show --value -p {field} {unit}")

    def stop(self):
        subprocess.run([BOOT, "stop", self.name], check=True)


def add_people(machine):
    machine.run(f"groupadd -g 2000 lab; for user in {' '.join(USERS)}; do useradd -m -s /bin/bash -G lab $user; done")
    machine.write("/etc/sudoers.d/admin", f"{ADMIN} ALL=(ALL) NOPASSWD: ALL\nDefaults env_file=/etc/environment\n")
    machine.write("/etc/ssh/ssh_config.d/lab.conf", "StrictHostKeyChecking accept-new\nLogLevel ERROR\n")


def share_ssh_keys(machines):
    for user in (ADMIN, "alice"):
        make = "ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519 && cp .ssh/id_ed25519.pub .ssh/authorized_keys"
        keys = machines[0].run(f"mkdir -m 700 .ssh && {make} && tar -c .ssh | base64", user)
        for machine in machines[1:]:
            machine.run("base64 -d | tar -x", user, feed=keys)


def add_driver(machine, library):
    machine.copy(library, "/usr/lib/libnvidia-ml.so.1")
    machine.write("/etc/gpus", "".join(f"GPU-{machine.name}-{index}\n" for index in range(GPUS)))
    machine.write("/etc/environment", "NVML_STAND_IN=/etc/gpus\n")
    machine.run("systemctl set-environment NVML_STAND_IN=/etc/gpus")


@contextmanager
def lab(names, files, folders):
    """Boots machines on one network, and yields them by name. gpu-* get stand-in GPUs, and head-* a nats-server."""
    machines = {}
    try:
        for name in names:
            has_gpus = name.startswith("gpu-")
            subprocess.run([BOOT, "start", name, str(GPUS if has_gpus else 0), *folders], check=True)
            machine = machines[name] = Machine(name)
            add_people(machine)
            if has_gpus:
                add_driver(machine, files.nvml)
            if name.startswith("head-"):
                # The machines have no internet access, so `neap get-nats-server` uses this copy.
                machine.copy(files.nats_server, "/opt/nats-server")
                machine.write("/etc/environment", "NEAP_NATS_SERVER=/opt/nats-server\n")
        subprocess.run([BOOT, "connect", *names], check=True)
        share_ssh_keys(list(machines.values()))
        yield machines
    finally:
        for machine in machines.values():
            machine.stop()


@contextmanager
def later_package(binary):
    """Yields a package of the same binary with the next revision number."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"DPKG_DEB_COMPRESSOR_TYPE": "none"}
        made = subprocess.check_output([SOURCE / "scripts/make-deb", binary, folder, "2"], env=environment, text=True)
        yield made.splitlines()[0]
