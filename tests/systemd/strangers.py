"""What one user can reach of another's jobs: their ports, from any host, and their temporary files."""

import shlex

from cluster import GATEWAY, NODES, Scenario
from machines import ADMIN, eventually, expect, expect_equal

OTHER_PORT = 18080
JOIN = "curl -sS --retry 50 --retry-delay 1 --retry-connrefused $MASTER_ADDR:$MASTER_PORT; exec sleep infinity"
# An HTTP server on each given port. /wait answers once the file `go` exists, or prints "left" if its client leaves.
SERVER = r"""
use IO::Select;
use IO::Socket::INET;
my $ports = IO::Select->new(map { IO::Socket::INET->new(LocalPort => $_, Listen => 64, ReuseAddr => 1) or die } @ARGV);
$SIG{CHLD} = 'IGNORE';
$| = 1;
print "listening\n";
while (1) {
    for my $client (map { $_->accept } $ports->can_read) {
        next if fork;
        my $request = <$client> or exit;
        while (<$client>) { last if /^\r$/ }
        if ($request =~ m{/wait}) {
            print "waiting\n";
            until (-e 'go') { IO::Select->new($client)->can_read(0.1) and print "left\n" and exit }
        }
        print $client "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n", $request =~ m{/large} ? 'x' x 2e7 : 'answered';
        exit;
    }
}
"""


def server(*ports):
    return f"exec perl -e {shlex.quote(SERVER)} {' '.join(map(str, ports))}"


class Strangers(Scenario):
    HOSTS = ("head-1", *NODES)

    def checks(self):
        return [
            self.the_guide_installs_nodes_that_guard_ports_and_temporary_files,
            self.only_gateways_reach_a_replica_from_other_hosts,
            self.the_tunnel_carries_a_large_reply_and_a_clients_leaving,
            self.the_guard_holds_without_the_agent_and_through_a_flush,
            self.a_stranger_who_takes_a_replicas_port_gets_no_request,
            self.a_master_port_is_open_only_to_its_job,
            self.the_ranks_of_a_replica_meet_and_only_gateways_reach_its_port,
            self.a_task_has_temporary_files_of_its_own_which_exec_sees,
            self.what_a_job_names_under_tmp_is_the_hosts,
            self.needrestart_spares_tasks_and_the_filter_admits_imex_channels,
            self.nothing_is_left_after_a_killed_shim_or_a_power_cut,
            self.a_node_without_nftables_says_so_and_still_serves,
        ]

    @property
    def node(self):
        return self.machines["gpu-01"]

    def unenforced(self):
        (node,) = (node for node in self.head.json("nodes") if node["name"] == "gpu-01")
        return sorted({"ports", "tmp"} & set(node["unenforced"]))

    def port_of(self, job):
        return self.head.json(f"show {job}")["tasks"][0]["port"]

    def who_reaches(self, port, host="gpu-01"):
        def reaches(machine, user):
            done = self.machines[machine].attempt(f"curl -sS -m 30 http://{host}:{port}/", user)
            # curl exits with 7 when the connection is refused.
            expect(done.returncode in (0, 7), done.stderr)
            return done.returncode == 0

        return [f"{user}@{machine}" for machine in self.HOSTS for user in ("alice", "bob") if reaches(machine, user)]

    def ask(self, path):
        return f"{GATEWAY}/{path} -H 'Authorization: Bearer {self.token}'"

    def serve(self, name, script, nodes=1):
        return self.head.run(f"neap serve {name} -g 0 -N {nodes} --wait -- sh -c {shlex.quote(script)}", "alice")

    def end(self, *jobs):
        for job in jobs:
            self.head.run(f"neap cancel {job}", ADMIN)
            self.await_state(job, "cancelled")

    def the_guide_installs_nodes_that_guard_ports_and_temporary_files(self):
        self.install_a_server_and_two_nodes()
        expect_equal(self.unenforced(), [])
        self.head.run("neap drain gpu-02", ADMIN)
        self.token = self.head.run("neap token create --models-only", "alice")

    def only_gateways_reach_a_replica_from_other_hosts(self):
        self.model = self.serve("model", server("$PORT", OTHER_PORT))
        eventually(lambda: expect_equal(self.head.run(self.ask("model/")), "answered"))
        for port in (self.port_of(self.model), OTHER_PORT):
            expect_equal(self.who_reaches(port), ["alice@gpu-01"])
        self.head.refuses(f"neap run -- curl -sS http://localhost:{self.port_of(self.model)}/", "bob", "connect", 7)
        (tunnel,) = self.node.run("nft list ruleset | grep -A 2 'set open' | grep -Po 'elements = . \\K[0-9]+'").split()
        for scheme in ("http", "https"):
            done = self.head.attempt(f"curl -sSk -m 30 {scheme}://gpu-01:{tunnel}/", "bob")
            expect(done.returncode not in (0, 7) and not done.stdout, f"the tunnel gave bob {done}")

    def the_tunnel_carries_a_large_reply_and_a_clients_leaving(self):
        expect_equal(self.head.run(f"{self.ask('model/large')} | wc -c"), "20000000")
        self.head.run(f"systemd-run --unit client {self.ask('model/wait')}")
        self.await_output(self.model, "alice", "waiting")
        self.head.run("systemctl stop client")
        self.await_output(self.model, "alice", "left")

    def the_guard_holds_without_the_agent_and_through_a_flush(self):
        port = self.port_of(self.model)
        self.head.run(f"systemd-run --unit patient {self.ask('model/wait')} -o /run/answer")
        self.await_output(self.model, "alice", "left\nwaiting")
        self.node.run("systemctl stop neap-agent && nft flush ruleset")
        self.node.run("touch go", "alice")
        eventually(lambda: expect_equal(self.head.run("cat /run/answer"), "answered"))
        expect_equal(self.who_reaches(port), ["alice@gpu-01"])
        # A gateway has a new key at each start.
        self.head.run("systemctl restart neap-coordinator neap-gateway")
        eventually(lambda: expect_equal(self.head.run(self.ask("model/")), "answered"))
        self.node.run("systemctl start neap-agent")
        expect_equal((self.head.run(self.ask("model/")), self.who_reaches(port)), ("answered", ["alice@gpu-01"]))
        self.end(self.model)

    def a_stranger_who_takes_a_replicas_port_gets_no_request(self):
        job = self.serve("brief", f"({server('$PORT')}) & wait; exec sleep infinity")
        port = self.port_of(job)
        self.head.run("neap update brief --max-wait 0s", "alice")
        eventually(lambda: expect_equal(self.head.run(self.ask("brief/")), "answered"))
        # Stop the agent first, so that the gateway is not told that the replica has died.
        self.node.run("systemctl stop neap-agent && kill $(pgrep -u alice -x perl)")
        self.node.write("/opt/server.pl", SERVER)
        self.node.run(f"systemd-run --unit squatter --uid bob -p Restart=always perl /opt/server.pl {port}")
        eventually(lambda: self.node.run("journalctl -q -u squatter -g ^listening"))
        said = self.head.run(self.ask("brief/"))
        expect("no_replica" in said, said)
        self.node.run("systemctl stop squatter && systemctl start neap-agent")
        self.end(job)

    def a_master_port_is_open_only_to_its_job(self):
        job = self.submit("alice", "", server("$MASTER_PORT", OTHER_PORT))
        self.await_output(job, "alice", "listening")
        expect_equal(self.who_reaches(self.port_of(job)), ["alice@gpu-01"])
        reaching = self.who_reaches(OTHER_PORT)
        expect("alice@head-1" in reaching and "bob@gpu-01" not in reaching, f"a notebook is reached by {reaching}")
        self.end(job)

        self.head.run("neap undrain gpu-02", ADMIN)
        job = self.submit("alice", "-N 2", f"if [ $NEAP_RANK = 0 ]; then {server('$MASTER_PORT')}; else {JOIN}; fi")
        self.await_output(f"{job} --rank 1", "alice", "answered")
        (first,) = (task["node"] for task in self.head.json(f"show {job}")["tasks"] if task["index"] == 0)
        expect(f"bob@{first}" not in self.who_reaches(self.port_of(job), first), "bob reaches it on its own host")
        self.end(job)
        self.head.run("neap drain gpu-02", ADMIN)

    def the_ranks_of_a_replica_meet_and_only_gateways_reach_its_port(self):
        self.head.run("neap undrain gpu-02", ADMIN)
        script = f"if [ $NEAP_RANK = 0 ]; then {server('$PORT', '$MASTER_PORT')}; else exec >joined; {JOIN}; fi"
        job = self.serve("wide", script, nodes=2)
        first, second = sorted(self.head.json(f"show {job}")["tasks"], key=lambda task: task["replica"]["rank"])
        eventually(lambda: expect_equal(self.machines[second["node"]].run("cat joined", "alice"), "answered"))
        eventually(lambda: expect_equal(self.head.run(self.ask("wide/")), "answered"))
        expect_equal(self.who_reaches(first["port"], first["node"]), [f"alice@{first['node']}"])
        self.end(job)
        self.head.run("neap drain gpu-02", ADMIN)

    def a_task_has_temporary_files_of_its_own_which_exec_sees(self):
        self.node.run("touch /tmp/of-the-host /dev/shm/of-the-host")
        look = shlex.quote("find /tmp /dev/shm -mindepth 1; ipcs -m | grep -c alice; true")
        job = self.submit("alice", "", "touch /tmp/a /dev/shm/b; ipcmk -M 4096; echo made; exec sleep infinity")
        self.await_output(job, "alice", "made")
        for user in ("alice", "bob"):
            expect_equal(self.head.run(f"neap run -- sh -c {look}", user), "0")
        expect_equal(self.head.run("neap run -- ps -e -o user= | sort -u", "bob"), "bob")
        expect_equal(self.node.attempt("find /tmp -user alice", "bob").stdout, "")
        # logind's RemoveIPC sees only the host's /dev/shm and IPC objects, and none of the job's are there.
        expect_equal(self.node.run("find /dev/shm -user alice; ipcs -m | grep -c alice || true"), "0")
        expect_equal(self.head.run(f"neap exec {job} -- sh -c {look}", "alice").split(), ["/tmp/a", "/dev/shm/b", "1"])
        self.end(job)
        self.expect_nothing_left()

    def expect_nothing_left(self):
        eventually(
            lambda: expect_equal(self.node.run("find /tmp -name 'neap-*'; nft list ruleset | sed -n /elements/p"), "")
        )

    def what_a_job_names_under_tmp_is_the_hosts(self):
        files = (
            "mkdir -p /tmp/work/inner /tmp/linked; ln -s /tmp/linked link; echo echo ran | tee /tmp/run.sh /tmp/tool"
        )
        for machine in (self.head, self.node):
            machine.run(f"{files}; chmod +x /tmp/tool", "alice")
        self.node.run("echo planted >/tmp/planted", "bob")
        for command in [
            "cd /tmp/work/inner && neap run -- sh -c 'echo ran >$PWD/../by-folder'",
            "cd /tmp && neap run -- sh -c 'echo ran >in-tmp-itself'",
            "neap run --chdir link -- sh -c 'echo ran >$PWD/by-link'",
            "neap run --output /tmp/by-output -- /tmp/tool",
            "neap run --output /tmp/new/logs/by-output -- sh /tmp/run.sh",
            "neap run -- test ! -e /tmp/planted",
        ]:
            self.head.run(command, "alice")
        written = "work/by-folder in-tmp-itself linked/by-link by-output new/logs/by-output"
        self.expect_nothing_left()
        expect_equal(self.node.run(f"cd /tmp && cat {written}").split(), ["ran"] * 5)
        expect_equal(self.node.run("stat -c %U:%a /tmp/by-output /tmp/new").split(), ["alice:644", "alice:755"])

    def needrestart_spares_tasks_and_the_filter_admits_imex_channels(self):
        self.node.run("cp /usr/bin/sleep /usr/bin/nap && systemd-run --unit bystander nap infinity")
        self.job = self.submit("alice", "", "mkdir -m 0 /tmp/closed; echo made; exec nap infinity")
        self.await_output(self.job, "alice", "made")
        pids = [eventually(lambda user=user: self.node.run(f"pgrep -x nap -u {user}")) for user in ("root", "alice")]
        # Replace the program's file, as an upgrade would.
        self.node.run("rm /usr/bin/nap && cp /usr/bin/sleep /usr/bin/nap")
        said = self.node.run("needrestart -l -r a 2>&1")
        expect("neap-job-" in said and self.node.unit("bystander", "MainPID") != pids[0], f"it saw no need: {said}")
        expect_equal(self.node.run("pgrep -x nap -u alice"), pids[1])
        # No driver here has such channels, so the task's record must do.
        self.node.run("grep -q char-nvidia-caps-imex-channels /var/lib/neap-agent/tasks/*.task")

    def nothing_is_left_after_a_killed_shim_or_a_power_cut(self):
        folder, shim = self.node.run("ls -d /tmp/neap-*"), self.node.run("ps -o ppid= -p $(pgrep -x nap -u alice)")
        self.node.run(f"systemctl stop neap-agent && kill -KILL {shim}")
        self.expect_nothing_left()
        self.node.run("systemctl start neap-agent")
        self.await_state(self.job, "failed")
        self.node.run(f"mkdir -p {folder}/tmp && systemctl restart neap-agent")
        self.expect_nothing_left()

    def a_node_without_nftables_says_so_and_still_serves(self):
        self.node.run("mv /usr/sbin/nft /root && systemctl restart neap-agent")
        eventually(lambda: expect_equal(self.unenforced(), ["ports"]))
        self.node.run("journalctl -q -u neap-agent -g 'not enforced: ports, because cannot run nft'")
        expect("install nftables" in self.node.run("sudo neap doctor"), "neap doctor does not miss nft")
        self.serve("open", server("$PORT"))
        eventually(lambda: expect_equal(self.head.run(self.ask("open/")), "answered"))
