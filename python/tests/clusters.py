"""Real clusters in scratch folders, on loopback."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import neap

SOURCE = Path(__file__).resolve().parents[2]
BUILT = SOURCE / os.environ.get("NEAP_BUILT", "target/debug")
NEAP = str(BUILT / "neap")
NATS = str(BUILT / "nats-server" if (BUILT / "nats-server").exists() else SOURCE / "target/tools/nats-server")
PATIENCE = 60


def until(probe, what):
    deadline = time.monotonic() + PATIENCE
    while not (found := probe()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


def until_state(job, state):
    until(lambda: job.status().state == state, f"{job} to be {state}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def command(*words, url=""):
    environment = {**os.environ, "NEAP_URL": url}
    done = subprocess.run([NEAP, *map(str, words)], env=environment, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode().strip()


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


class Cluster:
    def __init__(self):
        # A socket's path must be short.
        self.folder = Path(tempfile.mkdtemp(prefix="neap-"))
        self.processes = []

    def start(self, *words, **how):
        self.processes.append(subprocess.Popen(list(map(str, words)), cwd=self.folder, **how))
        return self.processes[-1]

    def neap(self, *words):
        return command(*words, url=self.url)

    def jobs_named(self, name):
        return json.loads(self.neap("jobs", "--all", "--name", name, "--json"))

    def __enter__(self):
        try:
            self.set_up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in reversed(self.processes):
            process.terminate()
            process.communicate()
        shutil.rmtree(self.folder)


class Personal(Cluster):
    """A `neap up`, in the folder that it takes when XDG_STATE_HOME is this one."""

    def set_up(self):
        self.state = self.folder / "neap"
        self.socket = self.state / "neap.sock"
        self.url = f"unix:{self.socket}"
        (self.folder / "policy.toml").write_text('[scheduling]\ngrow_delay = "0s"\n')
        flags = ["--dir", self.state, "--policy", "policy.toml", "--simulate", "nodes=2,gpus=4,cores=8,memory=64G"]
        up = self.start(NEAP, "up", *flags, env={**os.environ, "NEAP_NATS_SERVER": NATS}, stdout=subprocess.PIPE)
        assert up.stdout.readline().startswith(b"ready")

    def read(self, name):
        return (self.state / name).read_text().strip()

    def restart_coordinator(self):
        """Kills the coordinator, which `neap up` then starts again."""
        killed = self.read("coordinator.pid")
        os.kill(int(killed), signal.SIGKILL)
        until(lambda: self.read("coordinator.pid") != killed and answers(self.url), "a new coordinator")


class Shared(Cluster):
    """What `neap init` sets up, with TLS, two coordinators and one simulated node."""

    def set_up(self):
        command("init", "--dir", self.folder, "--servers", "localhost")
        nats_port = free_port()
        nats = self.folder / "nats.conf"
        nats.write_text(nats.read_text().replace("0.0.0.0:4222", f"127.0.0.1:{nats_port}"))
        self.start(NATS, "--config", nats, stderr=subprocess.DEVNULL)
        template = (self.folder / "coordinator.toml").read_text().replace(":4222", f":{nats_port}")
        self.urls, self.sockets, self.coordinators = [], [], []
        for name in "ab":
            port, config = free_port(), self.folder / f"{name}.toml"
            text = re.sub(r":7410\b", f":{port}", template.replace("0.0.0.0", "127.0.0.1"))
            config.write_text(text.replace("neap.sock", f"{name}.sock"))
            self.urls.append(f"https://localhost:{port}")
            self.sockets.append(f"unix:{self.folder}/{name}.sock")
            self.coordinators.append(self.start(NEAP, "coordinator", "--config", config, stderr=subprocess.DEVNULL))
            until(lambda: answers(self.sockets[-1]), "a coordinator")
        self.url = ",".join(self.sockets)
        self.token = self.neap("token", "create")
        agent = self.join("nodes", "node-1") / "agent.toml"
        agent.write_text(f'address = "127.0.0.1"\nrun_as = "agent"\n{agent.read_text()}\nsimulate.gpus = 1\n')
        self.start(NEAP, "agent", "--config", agent, stderr=subprocess.DEVNULL)
        until(lambda: json.loads(self.neap("nodes", "--json")), "the node")

    def join(self, kind, name):
        """Adds a node or a login node, and returns the folder of its configuration."""
        self.neap(kind, "add", name, "-o", self.folder / f"{name}.neap")
        command("join", self.folder / f"{name}.neap", "--dir", self.folder / name)
        return self.folder / name


def answers(url):
    try:
        return neap.Client(url)._api.get("/v1/status").json()
    except neap.Unreachable:
        return False
