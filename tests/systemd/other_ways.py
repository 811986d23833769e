"""The guide's other paths: three servers, and a binary with no package."""

import guide
from cluster import NODES, SERVER_UNITS, Scenario
from machines import ADMIN, eventually, expect, expect_equal

SERVERS = ["head-1", "head-2", "head-3"]


class ThreeServers(Scenario):
    # The first host has the network bridge, so it must not be the one that is stopped.
    HOSTS = (*NODES, *SERVERS)

    def checks(self):
        return [
            self.the_guide_installs_three_servers_and_two_nodes,
            self.a_user_runs_a_job_from_each_server,
            self.a_job_outlasts_the_first_server,
        ]

    def the_guide_installs_three_servers_and_two_nodes(self):
        self.bring_package("head-1")
        guide.follow("Three servers", self.machines)
        guide.follow("Add the nodes", self.machines)
        self.await_nodes(NODES)

    def a_user_runs_a_job_from_each_server(self):
        for server in SERVERS:
            expect_equal(self.machines[server].run("neap run -- id -un", "alice"), "alice")

    def a_job_outlasts_the_first_server(self):
        job = self.submit("alice", "-g 1", "exec sleep infinity")
        self.await_state(job, "running")
        self.head.stop()
        self.head = self.machines["head-2"]
        expect_equal(eventually(lambda: self.head.run("neap run -- id -un", "bob")), "bob")
        expect_equal([(job["state"], job["attempt"]) for job in self.head.json("jobs")], [("running", 1)])


class NoPackage(Scenario):
    HOSTS = ("head-1",)

    def checks(self):
        return [
            self.neap_up_names_the_command_that_gets_a_nats_server,
            self.a_user_gets_one_and_runs_a_job_under_neap_up,
            self.the_guide_installs_a_server_that_is_a_node_too,
        ]

    def neap_up_names_the_command_that_gets_a_nats_server(self):
        # Put the binary where `cargo install` would.
        for user in (ADMIN, "alice"):
            self.head.copy(self.files.binary, f"/home/{user}/.cargo/bin/neap")
        self.head.refuses(".cargo/bin/neap up", "alice", "run `neap get-nats-server`")

    def a_user_gets_one_and_runs_a_job_under_neap_up(self):
        fetched = self.head.run("NEAP_NATS_SERVER=/opt/nats-server .cargo/bin/neap get-nats-server", "alice")
        expect_equal(fetched, "/home/alice/.local/share/neap/nats-server")
        self.head.run("systemd-run --unit up --uid alice /home/alice/.cargo/bin/neap up --simulate nodes=1")
        eventually(lambda: self.head.run("journalctl -q -u up -g ^ready"))
        expect_equal(self.head.run(".cargo/bin/neap run -g 1 -- id -un", "alice"), "alice")
        self.head.run("systemctl stop up")

    def the_guide_installs_a_server_that_is_a_node_too(self):
        guide.follow("Without the package", self.machines)
        guide.follow("One server", self.machines, without_package=True)
        self.head.run("neap nodes add head-1 && sudo neap join head-1.neap && rm -f head-1.neap", ADMIN)
        self.head.run("sudo systemctl enable --now neap-agent && sudo neap doctor", ADMIN)
        expect_equal(self.head.run("neap run -- id -un", "bob"), "bob")
        self.head.run("grep neap-job /etc/needrestart/conf.d/neap.conf")
        for unit in [*SERVER_UNITS, "neap-agent"]:
            expect("path=/usr/local/bin/" in self.head.unit(unit, "ExecStart"), f"{unit} runs another program")
