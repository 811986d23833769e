"""A `neap up` in a scratch folder."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
import tomllib
from contextlib import contextmanager
from pathlib import Path

import requests

SOURCE = Path(__file__).resolve().parents[2]
BUILT = Path(os.environ.get("NEAP_BUILT", SOURCE / "target/debug"))


def program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    assert found, f"NOT RUN: install {names[0]}"
    return found


def until(probe, what, patience=90):
    deadline = time.monotonic() + patience
    while not (found := probe()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return found


def stand_in_driver(folder, gpus):
    """Puts the stand-in NVML in a folder, and returns the variables that make an agent use it."""
    shutil.copy(BUILT / "libnvml_stand_in.so", folder / "libnvidia-ml.so.1")
    set_gpus(folder, gpus)
    return {"LD_LIBRARY_PATH": str(folder), "NVML_STAND_IN": str(folder / "gpus")}


def set_gpus(folder, gpus):
    (folder / "next").write_text(gpus)
    (folder / "next").replace(folder / "gpus")


class Cluster:
    def __init__(self, *flags, policy="", environment=None):
        self.folder = Path(tempfile.mkdtemp(prefix="neap-"))
        self.state = self.folder / "state"
        self.environment = {**self.environment_for(f"unix:{self.state}/neap.sock"), **(environment or {})}
        (self.folder / "policy.toml").write_text(f'[scheduling]\ngrow_delay = "0s"\n{policy}')
        command = ["neap", "up", "--dir", "state", "--policy", "policy.toml", *flags]
        self.up = subprocess.Popen(command, cwd=self.folder, env=self.environment, stdout=subprocess.PIPE, text=True)
        assert self.up.stdout.readline().startswith("ready")
        self.url, self.token = self.read("api.url"), self.read("api.token")

    @staticmethod
    def environment_for(url):
        return {
            **{name: value for name, value in os.environ.items() if name != "NEAP_TOKEN"},
            "PATH": f"{BUILT}:{os.environ['PATH']}",
            "NEAP_URL": url,
            "NEAP_NATS_SERVER": str(SOURCE / "target/tools/nats-server"),
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.up.terminate()
        self.up.communicate()
        shutil.rmtree(self.folder)

    def read(self, name):
        return (self.state / name).read_text().strip()

    def attempt(self, line, *words, token=None):
        """Runs neap with `line` split at spaces. With a token, it acts as that token's user."""
        environment = {**self.environment, **({"NEAP_URL": self.url, "NEAP_TOKEN": token} if token else {})}
        command = ["neap", *line.split(), *words]
        return subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True, check=False)

    def neap(self, line, *words, token=None):
        """Like `attempt`, but it must succeed. Returns its output."""
        done = self.attempt(line, *words, token=token)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def job(self, reference):
        return json.loads(self.neap(f"show {reference} --json"))

    def expect(self, reference, **wanted):
        return until(lambda: wanted.items() <= (job := self.job(reference)).items() and job, f"{reference}: {wanted}")

    def api(self):
        session = requests.Session()
        session.trust_env = False
        session.headers["Authorization"] = f"Bearer {self.token}"
        return session

    @contextmanager
    def frozen(self, service):
        """While this lasts, a service keeps its connections but does nothing."""
        pid = int(self.read(f"{service}.pid"))
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def restart_with(self, service, lines):
        """Sets keys in a service's configuration and kills the service, which `neap up` then starts again."""
        config = self.state / f"{service}.toml"
        keys = tuple(f"{key} =" for key in tomllib.loads(lines))
        kept = [line for line in config.read_text().splitlines() if not line.startswith(keys)]
        config.write_text("\n".join([lines, *kept]))
        os.kill(int(self.read(f"{service}.pid")), signal.SIGKILL)
