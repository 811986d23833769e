"""Two users of Slurm's commands on a login node: their steps, MPI and credentials, confined."""

import json
import shlex
import subprocess
import tempfile

import guide
from cluster import NODES, Scenario
from machines import ADMIN, GPUS, SOURCE, eventually, expect, expect_equal

# Prints the node, the user, the job whose unit this is, and how many GPUs open. A stand-in GPU that opens gives ENXIO.
WHERE = r"""#!/bin/sh
opened=$(cat /dev/nvidia[0-9]* 2>&1 | grep -c 'No such device')
echo "$(hostname) $(id -un) $(grep -o 'neap-job-[0-9][0-9]*' /proc/self/cgroup | sort -u) $opened"
"""
ASK = r"""perl -MIO::Socket::UNIX -e '$s = IO::Socket::UNIX->new("\0$ARGV[0]") or die $!; print <$s>'"""
OTHERS = "administrator"


class SlurmLab(Scenario):
    HOSTS = ("head-1", *NODES, "login-1")

    def checks(self):
        return [
            self.the_guide_adds_a_login_node_and_slurms_commands,
            self.the_login_node_vouches_for_no_root_and_no_administrator,
            self.a_job_submits_a_job_with_no_token,
            self.a_script_runs_confined_steps_on_two_nodes,
            self.mpi_makes_one_confined_world_or_is_refused,
            self.srun_works_from_the_login_node,
            self.neither_user_can_start_a_step_in_the_others_job,
            self.neither_user_can_get_the_others_credential,
            self.a_step_lives_through_a_restart_of_each_service,
            self.a_credential_and_its_steps_end_with_the_job,
            self.a_removed_login_node_is_not_believed,
            self.the_second_package_conflicts_with_slurms_client,
        ]

    @property
    def login(self):
        return self.machines["login-1"]

    @property
    def nodes(self):
        return [self.machines[name] for name in NODES]

    def sbatch(self, user, flags, script):
        return self.login.run(f"sbatch --parsable {flags}", user, feed=f"#!/bin/bash\nset -e\n{script}\n")

    def printed(self, job, user):
        """The machines share no folder, so the file is on whichever node was the job's first."""
        return "".join(node.attempt(f"cat slurm-{job}.out", user).stdout for node in self.nodes).splitlines()

    def result(self, job, user):
        ended = self.head.attempt(f"neap wait {job}", user)
        lines = self.printed(job, user)
        expect(ended.returncode == 0, f"job {job} of {user} failed: {ended.stderr}\n" + "\n".join(lines))
        return lines

    def await_line(self, job, user, start):
        def line():
            lines = self.printed(job, user)
            found = [line for line in lines if line.startswith(start)]
            expect(found, f"job {job} has not printed {start!r}, but {lines}")
            return found[0].removeprefix(start)

        return eventually(line)

    def status_with(self, token):
        call = "curl -sS --cacert /etc/neap/ca.pem https://head-1:7410/v1/status -H @-"
        return json.loads(self.login.run(call, "bob", feed=f"Authorization: Bearer {token}"))

    def the_guide_adds_a_login_node_and_slurms_commands(self):
        (second,) = self.files.package.parent.glob("neap-slurm_*.deb")
        for machine in (self.head, self.login):
            machine.copy(second, f"/home/{ADMIN}/{second.name}")
        self.install_a_server_and_two_nodes()
        expect_equal(guide.follow("Add a login node", self.machines).splitlines()[-1], "bob")
        expect("gpu-[01-02]" in guide.follow("Add Slurm's commands", self.machines), "sinfo does not list the nodes")
        self.login.run("sudo apt-get install -y ./neap-slurm_*.deb && sudo neap doctor", ADMIN)
        for node in self.nodes:
            node.write("/usr/local/bin/where", WHERE)
            node.run("chmod 755 /usr/local/bin/where && test ! -e /usr/bin/srun")

    def the_login_node_vouches_for_no_root_and_no_administrator(self):
        self.login.refuses("neap jobs", "root", "a system account's", code=3)
        self.login.refuses("neap drain gpu-01", ADMIN, "is not one on this login node")
        self.login.refuses("neap token create", ADMIN, "cannot make a token")
        self.login.refuses("cat /etc/neap/login-node/signing.key", "bob", "Permission denied")
        pid = self.login.unit("neap-login-node", "MainPID")
        expect_equal(self.login.run(f"ps -o user:20= -p {pid}"), "neap-login")

    def a_job_submits_a_job_with_no_token(self):
        # The server's socket, which the job inherits, is not on its node.
        script = "env | grep -c 'NEAP_TOKEN\\|=neap_'; neap run -- id -un; env -i setsid -w /usr/bin/neap run -- id -un"
        printed = self.head.run(f"NEAP_URL=unix:/run/neap/neap.sock neap run -- sh -c {shlex.quote(script)}", "bob")
        expect_equal(printed.splitlines(), ["0", "bob", "bob"])
        self.head.refuses("neap run -- neap drain gpu-01", ADMIN, "a job's credential never makes one")

    def a_script_runs_confined_steps_on_two_nodes(self):
        script = "srun where\nsrun touch /tmp/own\nsrun test -e /tmp/own\nsrun env -i $(which squeue) -ho %u -j $SLURM_JOB_ID"
        jobs = {user: self.sbatch(user, "-N 2 --gres gpu:1", script) for user in ("alice", "bob")}
        for user, job in jobs.items():
            wanted = [*(f"{node} {user} neap-job-{job} 1" for node in NODES), user, user]
            expect_equal(sorted(self.result(job, user)), sorted(wanted))
            expect(f"{job}.3|COMPLETED" in self.login.run(f"sacct -nP -o JobID,State -j {job}", user), "no step 3")
        expect_equal([node.attempt("test -e /tmp/own").returncode for node in self.nodes], [1, 1])

    def mpi_makes_one_confined_world_or_is_refused(self):
        with tempfile.TemporaryDirectory() as folder:
            for library in ("openmpi", "mpich"):
                source, program = SOURCE / "tests/end_to_end/slurm/sum.c", f"{folder}/{library}"
                subprocess.run([f"mpicc.{library}", "-o", program, source], check=True)
                for node in self.nodes:
                    node.copy(program, f"/usr/local/bin/sum.{library}")
        # Two ranks on a node talk through shared memory, and the others through the firewall.
        flags = f"-N 2 --ntasks-per-node 2 --gres gpu:{GPUS // 2}"
        for user, launcher, library in [
            ("alice", "mpirun.openmpi", "openmpi"),
            ("bob", "mpirun.mpich", "mpich"),
            ("bob", "srun", "mpich"),
        ]:
            job = self.sbatch(user, flags, f"{launcher} sh -c 'where; exec sum.{library}'")
            places = [f"{node} {user} neap-job-{job} {GPUS // 2}" for node in NODES]
            sums = [f"{rank}/4=6" for rank in range(4)]
            if library == "mpich":
                # Over TCP, MPICH 4.0 can hang in MPI_Finalize, under its own launcher too.
                for line in sums:
                    self.await_line(job, user, line)
                lines = self.printed(job, user)
                self.head.attempt(f"neap cancel {job}", user)
            else:
                lines = self.result(job, user)
            expect_equal(sorted(lines), sorted([*places * 2, *sums]))
        refused = self.login.attempt("srun -N 2 sum.openmpi", "alice")
        expect(refused.returncode and "mpirun" in refused.stderr and "/1=" not in refused.stdout, refused)

    def srun_works_from_the_login_node(self):
        printed = self.login.run("srun -N 2 --gres gpu:1 where", "alice").splitlines()
        expect_equal(sorted(line.split()[:2] for line in printed), [[node, "alice"] for node in NODES])
        expect_equal(self.login.run("salloc -N 1 srun cat", "bob", feed="typed"), "typed")

    def neither_user_can_start_a_step_in_the_others_job(self):
        script = f"""echo "socket $NEAP_TASK_SOCKET"; echo "answer $({ASK} $NEAP_TASK_SOCKET)"
            srun sh -c 'setsid -f sleep 86400; echo waiting; until [ -e go-$SLURM_JOB_ID ]; do sleep 0.1; done; echo went'
            srun sh -c 'setsid -f sleep 86400; echo again; exec sleep 86400'"""
        self.jobs = {user: self.sbatch(user, "-N 2 --gres gpu:1", script) for user in ("alice", "bob")}
        for user, job in self.jobs.items():
            self.await_line(job, user, "waiting")
        for user, other in self.pairs():
            own, theirs = self.jobs[user], self.jobs[other]
            expect_equal(self.login.run(f"srun --jobid {own} --overlap -N 1 -n 1 id -un", user), user)
            self.login.refuses(f"srun --jobid {theirs} --overlap true", user, OTHERS)
            self.login.refuses(f"neap exec {own} -- neap step --job {theirs} --overlap -- true", user, OTHERS)
            expect(all(step["name"] != "true" for step in self.head.json(f"show {theirs}")["steps"]), "a step began")

    def pairs(self):
        return [("alice", "bob"), ("bob", "alice")]

    def neither_user_can_get_the_others_credential(self):
        for user, other in self.pairs():
            own, theirs = self.jobs[user], self.jobs[other]
            name, node = self.await_line(theirs, other, "socket "), self.first_node(theirs)
            expect_equal(self.first_node(own).name, node.name)
            answers = [
                node.run(f"{ASK} {name}", user),
                self.login.run(f"neap exec {own} -- {ASK} {name}", user),
                # Nor does the job's own user, from outside the job.
                node.run(f"{ASK} {name}", other),
            ]
            expect_equal([list(json.loads(answer)) for answer in answers], [["Err"]] * 3)
            self.login.refuses(f"neap exec {own} -- env NEAP_TASK_SOCKET={name} neap cancel {theirs}", user, OTHERS)
            expect_equal(node.attempt("grep -rls neap_job /var/lib/neap-agent /proc/[0-9]*/environ", user).stdout, "")

    def a_step_lives_through_a_restart_of_each_service(self):
        self.head.run("systemctl restart neap-coordinator")
        self.login.run("systemctl restart neap-login-node")
        for node in self.nodes:
            node.run(f"systemctl restart neap-agent && touch /home/alice/go-{self.jobs['alice']}")
        self.await_line(self.jobs["alice"], "alice", "again")
        expect_equal(self.printed(self.jobs["alice"], "alice").count("went"), 2)

    def a_credential_and_its_steps_end_with_the_job(self):
        for user, job in self.jobs.items():
            token = json.loads(self.await_line(job, user, "answer "))["Ok"]["token"]
            expect_equal(self.status_with(token).get("user"), user)
            self.login.run(f"scancel {job}", user)
            self.await_state(job, "cancelled")
            expect_equal(self.status_with(token).get("code"), "token-expired")
            expect_equal([node.attempt(f"pgrep -a -u {user}").stdout for node in self.nodes], ["", ""])
        for machine in self.machines.values():
            log = machine.run("journalctl --sync && journalctl -q --all -o verbose")
            expect("neap_job." not in log and "neap_login." not in log, f"the log of {machine.name} has a token")

    def a_removed_login_node_is_not_believed(self):
        token = self.login.run("neap token create", "alice")
        expect_equal(self.status_with(token).get("user"), "alice")
        self.head.run("neap login-nodes remove login-1", ADMIN)
        self.login.refuses("squeue", "alice", "whether it is still trusted")
        expect_equal(self.status_with(token).get("code"), "unauthenticated")

    def the_second_package_conflicts_with_slurms_client(self):
        expect_equal(self.login.run("dpkg --verify neap-slurm"), "")
        commands = "sbatch srun salloc squeue sacct scancel scontrol sinfo"
        expect_equal(self.login.run(f"cd /usr/bin && readlink {commands}").split(), ["neap"] * 8)
        control = "Package: slurm-client\nVersion: 1\nArchitecture: all\nMaintainer: nobody\nDescription: a stand-in\n"
        self.login.write("/root/client/DEBIAN/control", control)
        self.login.refuses("dpkg-deb --build client && dpkg -i client.deb", "root", "conflicts with slurm-client")
        self.login.run("apt-get purge -y neap && test ! -L /usr/bin/sbatch")
        expect_equal(self.login.unit("neap-login-node", "ActiveState"), "inactive")
