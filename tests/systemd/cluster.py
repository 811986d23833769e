"""The base class of the scenarios, with the operations on an installed cluster that they share."""

import shlex

import guide
from machines import ADMIN, eventually, expect, expect_equal

NODES = ["gpu-01", "gpu-02"]
SERVER_UNITS = ["neap-nats", "neap-coordinator", "neap-gateway"]
GATEWAY = "curl -sS --cacert /etc/neap/ca.pem https://head-1:7411"


class Scenario:
    HOSTS = ()
    # Folders of this host that each machine gets in /opt.
    FOLDERS = ()

    def __init__(self, machines, files):
        self.machines, self.files = machines, files
        self.head = machines["head-1"]

    def bring_package(self, *hosts):
        for host in hosts:
            self.machines[host].copy(self.files.package, f"/home/{ADMIN}/{self.files.package.name}")

    def install_a_server_and_two_nodes(self):
        self.bring_package("head-1")
        guide.follow("One server", self.machines)
        guide.follow("Add the nodes", self.machines)
        self.await_nodes(NODES)

    def first_node(self, job):
        return self.machines[self.head.json(f"show {job}")["tasks"][0]["node"]]

    def await_nodes(self, names):
        ready = dict.fromkeys(names, "ready")
        eventually(lambda: expect_equal({node["name"]: node["state"] for node in self.head.json("nodes")}, ready))

    def await_state(self, job, state):
        eventually(lambda: expect_equal(self.head.json(f"show {job}")["state"], state))

    def submit(self, user, flags, script):
        return self.head.run(f"neap submit {flags} -- bash -c {shlex.quote(script)}", user)

    def await_output(self, job, user, phrase):
        def output():
            printed = self.head.run(f"neap logs {job}", user)
            expect(phrase in printed, f"job {job} has not printed {phrase!r}, but:\n{printed}")
            return printed

        return eventually(output)
