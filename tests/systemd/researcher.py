"""A researcher's day, as an ordinary user: images, a notebook, SSH and shares. A second user reaches none of it."""

import shlex

from cluster import GATEWAY, NODES, Scenario
from machines import ADMIN, eventually, expect, expect_equal

IMAGE = "localhost:5000/lab/tool:1"
CACHE = "/var/cache/neap-images"
MAKE_IMAGE = """
mkdir -p root/bin root/www && cp /usr/bin/busybox root/bin && echo of-the-image >root/www/index.html
for name in $(busybox --list); do [ -e root/bin/$name ] || ln -s busybox root/bin/$name; done
tar -C root -cf layer.tar .
umoci init --layout oci && umoci new --image oci:1 && umoci raw add-layer --image oci:1 layer.tar
umoci config --image oci:1 --config.cmd sh --config.cmd -c --config.cmd 'exec httpd -f -p $PORT -h /www'
tar -c oci | base64
"""
# Only alice has the password, which is `secret`.
LOGINS = "alice:$2b$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW\n"
REGISTRY = """version: 0.1
storage: {filesystem: {rootdirectory: /srv/registry}}
http: {addr: "127.0.0.1:5000"}
auth: {htpasswd: {realm: lab, path: /etc/logins}}
"""
CDI = """cdiVersion: 0.5.0
kind: nvidia.com/gpu
containerEdits:
  mounts: [{hostPath: /usr/lib/libnvidia-ml.so.1, containerPath: /usr/lib/libnvidia-ml.so.1}]
"""
# Prints the stand-in GPUs that the device filter lets this process open.
OPEN_GPUS = "for gpu in /dev/nvidia[0-9]; do cat $gpu 2>&1 | grep -q permitted || echo $gpu; done"
# Runs a cell as a browser does: it asks for a kernel, and sends the code over a WebSocket.
RUN_CELL = """
import json, sys, urllib.request, websocket
base, token = sys.argv[1].split("/?")
kernel = json.load(urllib.request.urlopen(f"{base}/api/kernels?{token}", b"{}"))["id"]
channel = websocket.create_connection(f"ws{base[4:]}/api/kernels/{kernel}/channels?{token}")
header = {"msg_id": "1", "msg_type": "execute_request", "session": "1", "version": "5.3"}
content = {"code": sys.argv[2], "silent": False}
channel.send(json.dumps({"header": header, "parent_header": {}, "metadata": {}, "content": content, "channel": "shell"}))
while (reply := json.loads(channel.recv()))["msg_type"] not in ("stream", "error"):
    pass
print(reply["content"].get("text", reply))
"""


class Researcher(Scenario):
    HOSTS = ("head-1", *NODES)

    def checks(self):
        return [
            self.each_node_has_a_private_registry_on_loopback,
            self.an_image_runs_on_two_nodes_as_its_user_and_behind_the_device_filter,
            self.an_image_is_served_as_a_model,
            self.another_user_gets_neither_the_image_nor_its_cache,
            self.jupyter_runs_a_cell_through_the_forward_on_a_share,
            self.ssh_and_rsync_enter_the_jobs_confinement_with_no_login_on_the_node,
            self.another_user_reaches_no_notebook_and_shares_no_gpu,
            self.another_user_cannot_ssh_and_a_session_ends_with_its_job,
            self.the_agent_evicts_images_and_what_jobs_wrote,
        ]

    def each_node_has_a_private_registry_on_loopback(self):
        layout = self.head.run(MAKE_IMAGE)
        for node in (self.machines[name] for name in NODES):
            # The machines' own files are an overlay, on which no other can be made.
            node.run(f"mount -t tmpfs -o X-mount.mkdir,mode=711 tmpfs {CACHE}")
            node.run("sed -i 's|$| limits=/run/limits|' /etc/gpus")
            for path, text in {"/etc/logins": LOGINS, "/etc/registry.yml": REGISTRY, "/etc/cdi/gpu.yaml": CDI}.items():
                node.write(path, text)
            node.run("systemd-run docker-registry serve /etc/registry.yml")
            login = "skopeo login --authfile ~/.config/containers/auth.json --tls-verify=false -u alice -p secret"
            eventually(lambda node=node, login=login: node.run(f"{login} localhost:5000", "alice"))
            push = f"XDG_RUNTIME_DIR=~ skopeo copy --dest-tls-verify=false oci:oci:1 docker://{IMAGE}"
            node.run(f"base64 -d | tar -x && {push}", "alice", feed=layout)
        self.install_a_server_and_two_nodes()
        said = self.machines["gpu-01"].attempt("neap doctor").stdout
        expect("skopeo and umoci are installed, and user namespaces are allowed" in said, said)

    def an_image_runs_on_two_nodes_as_its_user_and_behind_the_device_filter(self):
        for node in NODES:
            self.machines[node].run("install -d -g lab -m 70 /data && install -g lab -m 40 /etc/hostname /data")
        look = (
            "echo $(cat /www/index.html /data/hostname) $(id -un) $(id -Gn) $(grep -o task /proc/self/cgroup) "
            f"$({OPEN_GPUS} | wc -l) $(ls /usr/lib) $(grep CapEff /proc/self/status)"
        )
        run = f"neap run -N 2 -g 1 --image {IMAGE} --mount /data:ro -- sh -c {shlex.quote(look)}"
        wanted = "of-the-image {} alice alice lab task 1 libnvidia-ml.so.1 CapEff: 0000000000000000"
        expect_equal(sorted(self.head.run(run, "alice").splitlines()), [wanted.format(node) for node in NODES])
        step = f"neap run -N 2 --run-on first -- neap step --image {IMAGE} -- cat /www/index.html"
        expect_equal(self.head.run(step, "alice").split(), ["of-the-image"] * 2)

    def an_image_is_served_as_a_model(self):
        self.model = self.head.run(f"neap serve tool --gpu-memory 10G --image {IMAGE} --wait", "alice")
        token = self.head.run("neap token create --models-only", "alice")
        self.head.run("neap update tool --expose /index.html", "alice")
        ask = f"{GATEWAY}/tool/index.html -H 'Authorization: Bearer {token}'"
        eventually(lambda: expect_equal(self.head.run(ask), "of-the-image"))
        self.first_node(self.model).run("systemctl restart neap-agent")
        expect_equal(self.head.run("neap exec tool -- cat /www/index.html", "alice"), "of-the-image")
        gpu, cgroup, *limits = self.first_node(self.model).run("cat /run/limits").split()
        expect(gpu.startswith("GPU-") and "-task-" in cgroup and limits == ["0", str(10 << 30)], (cgroup, limits))

    def another_user_gets_neither_the_image_nor_its_cache(self):
        digest = self.head.json("show tool", "alice")["image_digest"]
        expect("image" not in self.head.json("show tool", "bob"), "bob is told the image")
        self.head.refuses(f"neap run --image {IMAGE}@{digest} -- true", "bob", "authentication required")
        node = self.first_node(self.model)
        node.refuses(f"ls {node.run(f'echo {CACHE}/alice-*')}", "bob", "Permission denied", 2)
        self.await_nodes(NODES)

    def start_notebook(self):
        command = "neap notebook --gpu-memory 10G -- jupyter-server"
        self.head.run(f": >link; setsid -f {command} >link 2>>notes </dev/null", "alice")
        return eventually(lambda: self.head.run("grep token link || cat notes - >&2 <<<'' && grep -q . link", "alice"))

    def jupyter_runs_a_cell_through_the_forward_on_a_share(self):
        first = self.start_notebook()
        self.head.run("kill -INT $(pgrep -u alice -x neap); while pgrep -u alice -x neap; do sleep 0.1; done", "alice")
        self.link = self.start_notebook()
        expect_equal(self.link.partition("?")[2], first.partition("?")[2])
        self.notebook, gpu = self.head.json("jobs --name notebook", "alice")[0]["id"], self.gpu_of("tool")
        cell = "import os; print(6 * 7, os.environ['NEAP_JOB_ID'], os.environ['NEAP_GPU_UUIDS'])"
        said = self.head.run(f"python3 - {shlex.join([self.link, cell])}", "alice", feed=RUN_CELL)
        expect_equal(said, f"42 {self.notebook} {gpu}")

    def gpu_of(self, job):
        return self.head.run(f"neap exec {job} -- sh -c 'echo $NEAP_GPU_UUIDS'", "alice")

    def another_user_reaches_no_notebook_and_shares_no_gpu(self):
        done = self.head.attempt(f"curl -sS '{self.link}'", "bob")
        # curl's code depends on whether the reset finds it connecting, sending or receiving.
        expect(done.returncode in (7, 55, 56), f"with alice's link, bob got {done}")
        self.head.run(f"curl -sS '{self.link}'", "alice")
        node = self.first_node(self.notebook)
        port = node.run("pgrep -u alice -af jupyter-server | grep -Po -m 1 '(?<=--port=)[0-9]+'")
        node.run(f"curl -sS localhost:{port}/api", "alice")
        node.refuses(f"curl -sS localhost:{port}/api", "bob", "connect", 7)
        for user in ("bob", ADMIN):
            self.head.refuses(f"neap forward {self.notebook} 0:{port}", user, "is alice's")
        # The node may have only two cores.
        self.head.run("neap cancel tool", "alice")
        own = self.submit(
            "bob", f"--gpu-memory 10G --on-nodes {node.name}", "echo $NEAP_GPU_UUIDS; exec sleep infinity"
        )
        expect(self.gpu_of(self.notebook) != self.await_output(own, "bob", "GPU-"), "bob is on alice's GPU")
        forward = f"setsid -f neap forward {own} 9999:{port} >/dev/null 2>notes </dev/null"
        self.head.run(forward, "bob")
        eventually(lambda: self.head.run("! curl localhost:9999/api; grep 'does not listen on port' notes", "bob"))
        self.head.run(f"neap cancel {own}", "bob")

    def ssh_and_rsync_enter_the_jobs_confinement_with_no_login_on_the_node(self):
        for node in NODES:
            self.machines[node].run("systemctl stop ssh; rm -r ~alice/.ssh; usermod -s /usr/sbin/nologin alice")
        self.head.run("neap ssh-config >> ~/.ssh/config", "alice")
        look = shlex.quote(f"echo $NEAP_JOB_ID $(id -un) $(grep -o task /proc/self/cgroup) $({OPEN_GPUS} | wc -l)")
        for host, job in (("notebook", self.notebook), ("tool", self.model)):
            expect_equal(self.head.run(f"ssh {host}.neap {look}", "alice"), f"{job} alice task 1")
        expect("/dev/pts/" in self.head.run("ssh -tt notebook.neap tty", "alice"), "there is no terminal")
        self.head.run(
            "mkdir code; head -c 3M /dev/urandom >code/data; rsync -a code notebook.neap:/tmp/; "
            "scp notebook.neap:/tmp/code/data back; cmp code/data back",
            "alice",
        )
        # An editor starts a server in the job, and reaches it through the session.
        serve = "ssh -L 7000:localhost:7001 notebook.neap exec python3 -m http.server -b 127.0.0.1 -d /tmp/code 7001"
        self.head.run(f"setsid -f {serve} >/dev/null 2>&1 </dev/null", "alice")
        eventually(lambda: self.head.run("curl -sS localhost:7000/data | cmp - back", "alice"))

    def another_user_cannot_ssh_and_a_session_ends_with_its_job(self):
        for user in ("bob", ADMIN):
            self.head.run("mkdir -p .ssh; neap ssh-config >> ~/.ssh/config", user)
            self.head.refuses(f"ssh alice@{self.notebook}.neap true", user, "alice", 255)
        self.head.run("neap cancel --me", "alice")
        for machine in self.machines.values():
            eventually(lambda machine=machine: expect_equal(machine.attempt("pgrep -a -u alice").stdout, ""))

    def the_agent_evicts_images_and_what_jobs_wrote(self):
        node = self.machines["gpu-01"]
        count = f"find {CACHE} -mindepth 2 -maxdepth 2 | wc -l"
        eventually(lambda: expect_equal(node.run(count), "1"))
        node.run("sed -i '1i image_cache_size = \"1M\"' /etc/neap/agent.toml && systemctl restart neap-agent")
        eventually(lambda: expect_equal(node.run(count), "0"))
