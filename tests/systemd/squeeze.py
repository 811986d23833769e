"""llama.cpp under the installed package, squeezed by a two-node torchrun job. `make test-squeeze` runs it.

The server and the training are real, and run on the CPU. The GPUs that neap gives them are stand-ins.
"""

import json
import shlex
import threading

from cluster import GATEWAY, NODES, Scenario
from machines import ADMIN, SOURCE, Failure, eventually, expect, expect_equal

CLIENTS = 2
STEPS = 200
SLOW = 600
SERVER = (
    "exec /opt/llama/conda/bin/llama-server --model /opt/llama/model-f32.gguf --alias smol --host 0.0.0.0 --port $PORT "
    "--threads 1 --ctx-size 1024 --parallel 2"
)
# Run torchrun through Python, since the folder is not at the path that its scripts expect.
TRAINING = "/opt/torch/bin/python /opt/torch/bin/torchrun /usr/share/doc/neap/examples/torchrun/train.py"


class Squeeze(Scenario):
    HOSTS = ("head-1", *NODES)
    FOLDERS = (SOURCE / "target/llama", SOURCE / "target/torch")

    def checks(self):
        return [
            self.the_guide_installs_a_server_and_two_nodes,
            self.llama_grows_into_every_gpu_and_answers,
            self.a_stranger_may_chat_and_no_more,
            self.torchrun_squeezes_it_and_it_grows_back_with_no_chat_failed,
        ]

    def the_guide_installs_a_server_and_two_nodes(self):
        self.install_a_server_and_two_nodes()
        for node in self.head.json("nodes"):
            expect(not {"ports", "tmp"} & set(node["unenforced"]), f"{node['name']} lacks {node['unenforced']}")

    def await_model(self, replicas):
        def size():
            model = self.head.json("show smol")
            return model["serving"]["ready_replicas"], model["gpus"]

        eventually(lambda: expect_equal(size(), (replicas, 2 * replicas)), SLOW)

    def chat(self, prompt):
        request = {"model": "smol", "messages": [{"role": "user", "content": prompt}]}
        body = json.dumps(request | {"max_tokens": 12, "temperature": 0, "stream": True})
        stream = self.head.run(f"{GATEWAY}/v1/chat/completions --json @-", "bob", feed=body)
        expect(stream.endswith("data: [DONE]"), f"the stream was cut short: {stream}")
        events = [json.loads(line.removeprefix("data: ")) for line in stream.splitlines() if line.startswith("data: {")]
        return "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])

    def llama_grows_into_every_gpu_and_answers(self):
        flags = "-g 2 -c 1 --min-gpu 2 --max-gpu 8 --public --ready /health"
        self.head.run(f"neap serve smol {flags} -- sh -c {shlex.quote(SERVER)}", "alice")
        self.await_model(replicas=4)
        answer = self.chat("What is the capital of France?")
        expect("Paris" in answer, answer)

    def a_stranger_may_chat_and_no_more(self):
        said = self.head.run(f"{GATEWAY}/smol/lora-adapters --json []", "bob")
        expect("path_not_exposed" in said, said)
        task = self.head.json("show smol")["tasks"][0]
        for machine in self.machines.values():
            machine.refuses(f"curl -sS http://{task['node']}:{task['port']}/health", "bob", "connect", 7)

    def torchrun_squeezes_it_and_it_grows_back_with_no_chat_failed(self):
        outcomes, is_over = [], threading.Event()

        def keep_chatting():
            while not is_over.is_set():
                try:
                    outcomes.append(self.chat("Tell a story about the sea."))
                except Failure as failure:
                    outcomes.append(failure)

        def await_more_chats():
            wanted = len(outcomes) + 2 * CLIENTS
            eventually(lambda: expect(len(outcomes) >= wanted, "no chat ends"), SLOW)

        clients = [threading.Thread(target=keep_chatting) for _ in range(CLIENTS)]
        for client in clients:
            client.start()
        try:
            await_more_chats()
            training = self.head.run(f"neap submit -N 2 -g 2 -c 1 --env STEPS={STEPS} -- {TRAINING}", "bob")
            self.await_model(replicas=2)
            self.await_state(training, "running")
            await_more_chats()
            eventually(lambda: expect(self.head.json(f"show {training}")["state"] != "running", "it trains on"), SLOW)
            output = self.head.run(f"neap logs {training}", ADMIN)
            expect("in 4 processes" in output and f"saved step {STEPS}" in output, output)
            self.await_state(training, "succeeded")
            self.await_model(replicas=4)
            await_more_chats()
        finally:
            is_over.set()
            for client in clients:
                client.join()
        failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
        print(f"        8 GPUs, then 4, then 8; {len(failures)} of {len(outcomes)} chats failed", flush=True)
        expect(not failures, failures[:1])
