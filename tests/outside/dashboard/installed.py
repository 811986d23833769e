"""A cluster that `neap init` has set up, with TLS: one NATS server and two coordinators, on a loopback address."""

import os
import subprocess
from contextlib import ExitStack

from cluster import SOURCE, Cluster, until


class Installed(Cluster):
    def __init__(self, folder):
        self.folder, self.services = folder, ExitStack()
        # An address of its own lets it use the fixed ports.
        self.address = f"127.{os.getpid() // 250 % 250 + 1}.{os.getpid() % 250}.200"
        self.urls = [f"https://{self.address}:{port}" for port in (7410, 7420)]
        self.environment = self.environment_for(f"unix:{folder}/s/neap.sock")
        self.neap(f"init --dir s --servers {self.address}")
        first = (folder / "s/coordinator.toml").read_text()
        (folder / "s/second.toml").write_text(first.replace(":7410", ":7420").replace("neap.sock", "second.sock"))

    def __enter__(self):
        with ExitStack() as on_failure:
            on_failure.push(self)
            self.start("nats", SOURCE / "target/tools/nats-server", "--config", "s/nats.conf")
            self.first = self.start("first", "neap", "coordinator", "--config", "s/coordinator.toml")
            until(lambda: self.attempt("jobs").returncode == 0, "a leader")
            self.start("second", "neap", "coordinator", "--config", "s/second.toml")
            until(lambda: "standing by" in (self.folder / "second.log").read_text(), "a standby")
            on_failure.pop_all()
        return self

    def __exit__(self, *_):
        self.services.close()

    def start(self, name, *command):
        with (self.folder / f"{name}.log").open("w") as log:
            service = subprocess.Popen(command, cwd=self.folder, env=self.environment, stderr=log)
        self.services.enter_context(service)
        self.services.callback(service.kill)
        return service
