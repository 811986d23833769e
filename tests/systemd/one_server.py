"""Tests the install guide's main path, then isolation between two users, then upkeep of a cluster in service."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor

import guide
from cluster import GATEWAY, NODES, SERVER_UNITS, Scenario
from machines import ADMIN, GPUS, eventually, expect, expect_equal, later_package

OPEN_EACH_GPU = "for gpu in /dev/nvidia[0-9]*; do cat $gpu 2>&1; done; echo tried; exec sleep infinity"
MODEL = r"""
use IO::Socket::INET;
my $listener = IO::Socket::INET->new(LocalPort => $ENV{PORT}, Listen => 16, ReuseAddr => 1) or die;
$SIG{PIPE} = 'IGNORE';
while (my $client = $listener->accept) {
    while (<$client>) { last if /^\r$/ }
    print $client "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nanswered by $$";
}
"""
# Matches a PEM key, an nkey's seed or a user's token. It must not match itself, since the journal logs command lines.
SECRET = r"PRIVATE KEY-{5}|\bS[UAO][A-Z2-7]{56}\b|neap_[0-9a-f]{40}"


class OneServer(Scenario):
    HOSTS = ("head-1", *NODES, "laptop")

    def checks(self):
        return [
            self.the_guide_installs_a_server_and_two_nodes,
            self.the_guide_runs_a_job_and_logs_in_from_a_laptop,
            self.the_package_has_man_pages_completions_and_samples,
            self.only_the_agent_is_root,
            self.a_job_has_the_uid_and_groups_of_its_user,
            self.mail_reaches_a_user_through_exim,
            self.a_daemonised_child_is_gone_with_its_job,
            self.a_job_cannot_open_the_gpu_of_another,
            self.another_user_cannot_cancel_read_or_impersonate,
            self.a_token_opens_only_the_models_of_its_user,
            self.jobs_live_through_a_new_key_for_their_node,
            self.jobs_live_through_a_restart_of_each_unit,
            self.a_gateway_that_restarts_refuses_no_request,
            self.jobs_live_through_an_upgrade_of_the_package,
            self.the_watchdog_restarts_each_frozen_service,
            self.no_user_can_read_a_key,
            self.a_removed_node_is_cut_off,
            self.a_dead_login_on_a_server_can_be_renewed,
            self.a_stopped_coordinator_is_named,
            self.no_key_or_token_is_in_the_logs,
            self.a_purge_stops_the_services_and_keeps_keys_and_journal,
        ]

    @property
    def node(self):
        return self.machines["gpu-01"]

    def units(self):
        return [*((self.head, unit) for unit in SERVER_UNITS), (self.node, "neap-agent")]

    def the_guide_installs_a_server_and_two_nodes(self):
        self.bring_package("head-1", "laptop")
        guide.follow("One server", self.machines)
        printed = guide.follow("Add the nodes", self.machines)
        controllers = self.node.run("cat /sys/fs/cgroup/cgroup.controllers").split()
        cgroups = "ok +cgroups" if {"memory", "cpuset"} <= set(controllers) else "warning +cgroups .* boot with"
        for finding in (f"ok +driver +NVML finds {GPUS} GPUs", cgroups):
            expect(re.search(finding, printed), f"neap doctor does not say {finding!r}: {printed}")
        self.await_nodes(NODES)
        expect_equal([len(node["gpus"]) for node in self.head.json("nodes")], [GPUS, GPUS])

    def the_guide_runs_a_job_and_logs_in_from_a_laptop(self):
        printed = guide.follow("Run a job", self.machines)
        expect(re.search(r"^alice has GPU 0 on gpu-0[12]$", printed, re.MULTILINE), printed)
        guide.follow("Work from another machine", self.machines)
        expect_equal(self.machines["laptop"].run("neap run -- id -un", "alice"), "alice")

    def the_package_has_man_pages_completions_and_samples(self):
        files = (
            "man/man1/neap.1.gz man/man1/neap-nodes-add.1.gz bash-completion/completions/neap "
            "zsh/vendor-completions/_neap fish/vendor_completions.d/neap.fish "
            "doc/neap/copyright doc/neap/docs/admin/install.md doc/neap/examples/policy.toml"
        )
        self.head.run(f"cd /usr/share && for file in {files}; do test -s $file || ! echo $file; done")
        self.head.run("neap policy apply --dry-run /usr/share/doc/neap/examples/policy.toml", ADMIN)
        expect_equal(self.head.run("dpkg --verify neap"), "")
        self.machines["laptop"].run("test ! -e /etc/neap")

    def only_the_agent_is_root(self):
        users = [machine.run(f"ps -o user:20= -p {machine.unit(unit, 'MainPID')}") for machine, unit in self.units()]
        expect_equal(users, ["neap-nats", "neap", "neap-gateway", "root"])

    def a_job_has_the_uid_and_groups_of_its_user(self):
        for user in ("alice", "bob"):
            expect_equal(self.head.run("neap run -- id", user), self.node.run("id", user))

    def mail_reaches_a_user_through_exim(self):
        self.head.run("neap run --name mailed --notify end -- true", "alice")
        eventually(lambda: self.head.run("grep 'Subject: .neap. Job .* (mailed) has succeeded' /var/mail/alice"))

    def a_daemonised_child_is_gone_with_its_job(self):
        # So that this job and the next two are on one node.
        self.head.run("neap drain gpu-02", ADMIN)
        daemon = "(trap '' TERM HUP; setsid env -i sleep 86400 >/dev/null 2>&1 </dev/null &)"
        job = self.submit("bob", "--grace 1s", f"{daemon}; until [ -e finish ]; do sleep 0.1; done")
        eventually(lambda: self.node.run("pgrep -u bob -fx 'sleep 86400'"))
        self.node.run("touch finish", "bob")
        self.await_state(job, "succeeded")
        expect_equal(self.node.attempt("pgrep -u bob -fx 'sleep 86400'").stdout, "")

    def a_job_cannot_open_the_gpu_of_another(self):
        self.jobs = {user: self.submit(user, "-g 1", OPEN_EACH_GPU) for user in ("alice", "bob")}
        held = set()
        for user, job in self.jobs.items():
            tries = self.await_output(job, user, "tried").splitlines()[:-1]
            (own,) = self.head.json(f"show {job}")["tasks"][0]["gpus"]
            # A stand-in device has no driver, so an open that is allowed fails with ENXIO.
            errors = ["No such device or address" if gpu == own else "Operation not permitted" for gpu in range(GPUS)]
            expect_equal(tries, [f"cat: /dev/nvidia{gpu}: {error}" for gpu, error in enumerate(errors)])
            held.add(own)
        expect_equal(len(held), 2)
        self.head.run("neap undrain gpu-02", ADMIN)

    def another_user_cannot_cancel_read_or_impersonate(self):
        job = self.jobs["alice"]
        for command in (f"cancel {job}", f"logs {job}", "submit --user alice -- true"):
            expect_equal(self.head.refuses(f"neap {command}", "bob", "administrator").stdout, "")
        self.machines["laptop"].refuses(f"neap cancel {self.jobs['bob']}", "alice", "administrator")
        expect_equal([self.head.json(f"show {job}", "bob")["state"] for job in self.jobs.values()], ["running"] * 2)

    def a_token_opens_only_the_models_of_its_user(self):
        self.head.run(f"neap serve model --wait -- perl -e {shlex.quote(MODEL)}", "alice")
        self.tokens = {user: self.head.run("neap token create", user) for user in ("alice", "bob")}
        eventually(lambda: expect("answered by" in self.ask_model("alice"), self.ask_model("alice")))
        expect("error" in json.loads(self.ask_model("bob")), "bob's token opens alice's model")

    def ask_model(self, user):
        return self.head.run(f"{GATEWAY}/model/ -H @-", user, feed=f"Authorization: Bearer {self.tokens[user]}")

    def work(self):
        """Returns the jobs' process ids, and the model's answer, which names its process."""
        return self.node.run("pgrep -x sleep -u alice,bob"), self.ask_model("alice")

    def expect_undisturbed(self, before):
        # Once a new job has passed through every service, each of them has also acted on the old jobs.
        eventually(lambda: self.head.run("neap run -- true", "bob"))
        eventually(lambda: expect_equal(self.work(), before))
        jobs = [(job["state"], job["attempt"]) for job in self.head.json("jobs")]
        expect_equal(jobs, [("running", 1)] * 3)

    def jobs_live_through_a_new_key_for_their_node(self):
        before, node = self.work(), self.node
        key = self.head.run("neap nodes add gpu-01 --new-key >/dev/null && cat gpu-01.neap && rm gpu-01.neap", ADMIN)
        expect("systemctl restart neap-agent" in node.run("neap join - 2>&1", feed=key), "join asks for no restart")
        expect("has changed since it started" in node.run("sudo neap doctor"), "doctor misses the unused key")
        node.run("systemctl restart neap-agent")
        expect("has changed" not in node.run("sudo neap doctor"), "doctor misses the restart")
        self.expect_undisturbed(before)

    def jobs_live_through_a_restart_of_each_unit(self):
        before = self.work()
        for machine, unit in self.units():
            machine.run(f"systemctl restart {unit}")
            self.expect_undisturbed(before)

    def a_gateway_that_restarts_refuses_no_request(self):
        answer, unit = self.ask_model("alice"), "neap-gateway"
        for command in ("restart", "kill --signal KILL"):
            pid = self.head.unit(unit, "MainPID")
            with ThreadPoolExecutor() as pool:
                restart = pool.submit(self.head.run, f"systemctl {command} {unit}")
                if command != "restart":
                    # A request that the old process has accepted dies with it.
                    restart.result()
                    eventually(lambda pid=pid: self.head.run(f"! kill -0 {pid}"))
                while not restart.done():
                    expect_equal(self.ask_model("alice"), answer)
            expect_equal(self.ask_model("alice"), answer)
            expect(self.head.unit(unit, "MainPID") != pid, "the gateway did not restart")

    def jobs_live_through_an_upgrade_of_the_package(self):
        before, pids = self.work(), [machine.unit(unit, "MainPID") for machine, unit in self.units()]
        with later_package(self.files.binary) as package:
            for machine in (self.machines[name] for name in ("head-1", *NODES)):
                machine.copy(package, "/tmp/later.deb")
                machine.run("sudo apt-get install -y /tmp/later.deb && sudo rm /tmp/later.deb", ADMIN)
        restarted = [
            machine.unit(unit, "MainPID") not in (pid, "0") for (machine, unit), pid in zip(self.units(), pids)
        ]
        expect_equal(restarted, [False, True, True, True])
        idle = [self.head.unit("neap-agent", "ActiveState"), self.node.unit("neap-coordinator", "ActiveState")]
        expect_equal(idle, ["inactive"] * 2)
        self.expect_undisturbed(before)

    def the_watchdog_restarts_each_frozen_service(self):
        before, watched = self.work(), self.units()[1:]
        for machine, unit in watched:
            expect_equal(machine.unit(unit, "WatchdogUSec"), "1min")
            machine.write(f"/run/systemd/system/{unit}.service.d/sooner.conf", "[Service]\nWatchdogSec=3\n")
            machine.run(f"systemctl daemon-reload && systemctl restart {unit}")
        for machine, unit in watched:
            machine.run(f"rm /run/systemd/system/{unit}.service.d/sooner.conf")
            machine.run(f"kill -STOP {machine.unit(unit, 'MainPID')}")
        for machine, unit in watched:
            eventually(lambda m=machine, u=unit: expect_equal(m.unit(u, "NRestarts"), "1"))
            machine.run(f"journalctl -q -u {unit} -g 'Watchdog timeout'")
        self.expect_undisturbed(before)

    def no_user_can_read_a_key(self):
        search = f"grep -rlsE -D skip '{SECRET}' /etc/neap /etc/systemd /var/lib/neap* /run/neap* /home/{ADMIN} /tmp"
        for machine in (self.head, self.node):
            expect(machine.attempt(search).stdout, f"the search finds no key on {machine.name}, even for root")
            # Skip .ssh: the administrator's ssh key is not one of neap's secrets.
            expect_equal(machine.attempt(f"{search} --exclude-dir .ssh", "bob").stdout, "")
        accounts = {"neap": "coordinator", "neap-gateway": "gateway", "neap-nats": "nats"}
        for account, own in accounts.items():
            found = self.head.attempt(f"runuser -u {account} -- grep -rlsE '{SECRET}' /etc/neap").stdout.split()
            expect(found and all(path.startswith(f"/etc/neap/{own}") for path in found), f"{account} reads {found}")

    def a_removed_node_is_cut_off(self):
        removed = self.machines["gpu-02"]
        self.head.run("neap cancel model", "alice")
        eventually(lambda: self.head.run("neap nodes remove gpu-02", ADMIN))
        eventually(lambda: removed.run("journalctl -q -u neap-agent -g '(?i)authorization|revoked'"))
        removed.run("systemctl restart --no-block neap-agent")
        expect_equal(removed.attempt("neap doctor").returncode, 1)
        self.await_nodes(["gpu-01"])

    def a_dead_login_on_a_server_can_be_renewed(self):
        login = "neap token create --socket | neap login https://head-1:7410"
        self.head.run(f"{login} && neap token revoke $(grep -o 'neap_[^\"]*' .config/neap/client.toml)", "bob")
        self.head.refuses("neap jobs", "bob", "client.toml")
        self.head.run(f"{login} && neap jobs", "bob")

    def a_stopped_coordinator_is_named(self):
        self.head.run("systemctl stop neap-coordinator")
        said = self.head.attempt("neap jobs", ADMIN).stderr
        self.head.run("systemctl start neap-coordinator")
        expect("systemctl status neap-coordinator" in said, said)

    def no_key_or_token_is_in_the_logs(self):
        for machine in self.machines.values():
            log = machine.run("journalctl --sync && journalctl -q --all -o verbose")
            expect(log, f"{machine.name} has no log")
            expect_equal([line for line in log.splitlines() if re.search(SECRET, line)], [])

    def a_purge_stops_the_services_and_keeps_keys_and_journal(self):
        keys = "find /etc/neap -type f -exec sha256sum {} + | sort"
        before = self.head.run(keys)
        self.head.run("sudo apt-get purge -y neap", ADMIN)
        expect_equal([self.head.unit(unit, "ActiveState") for unit in SERVER_UNITS], ["inactive"] * 3)
        expect_equal(self.head.run(keys), before)
        self.head.run("test ! -e /usr/bin/neap && find /var/lib/neap-nats -name '*.blk' | grep .")
