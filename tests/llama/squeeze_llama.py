"""squeeze_llama.py GGUF: streams chats with the stock openai client, through a squeeze and a regrowth.

The model is real, and runs on the CPU. The GPUs that neap gives it are simulated.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import openai

CLIENTS = 4
SERVER = 'exec llama-server --model "$0" --alias smol --port "$PORT" --threads 1 --ctx-size 1024 --parallel 4'


def neap(*words):
    return subprocess.run(["neap", *words], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def show(job):
    return json.loads(neap("show", job, "--json"))


def until(condition, what):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)


def chat(client, prompt):
    messages = [{"role": "user", "content": prompt}]
    chunks = client.chat.completions.create(model="smol", messages=messages, max_tokens=16, temperature=0, stream=True)
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert choices and choices[-1].finish_reason, "the stream was cut short"
    return "".join(choice.delta.content or "" for choice in choices)


def squeeze_and_regrow(client):
    outcomes, is_over = [], threading.Event()

    def keep_chatting():
        while not is_over.is_set():
            try:
                outcomes.append(chat(client, "Tell a long story about the sea."))
            except Exception as error:  # noqa: BLE001 - whatever it is, the chat has failed
                outcomes.append(error)

    def await_more_chats():
        wanted = len(outcomes) + 2 * CLIENTS
        until(lambda: len(outcomes) >= wanted, "more chats")

    def replicas(state):
        return [task["replica"] for task in show("smol")["tasks"] if task["replica"]["state"] == state]

    threads = [threading.Thread(target=keep_chatting) for _ in range(CLIENTS)]
    for thread in threads:
        thread.start()
    try:
        await_more_chats()
        until(lambda: all(replica["requests"] for replica in replicas("ready")), "every replica to be busy")
        training = neap("submit", "-g", "2", "--", "sleep", "600")
        print(f"squeezed: {len(replicas('draining'))} of 3 replicas are draining")
        until(lambda: show(training)["state"] == "running", "the training to start")
        assert show("smol")["gpus"] == 1
        await_more_chats()
        neap("cancel", training)
        until(lambda: len(replicas("ready")) == 3, "the model to regrow")
        await_more_chats()
    finally:
        is_over.set()
        for thread in threads:
            thread.join()
    return outcomes


def main(model, folder):
    os.environ["NEAP_URL"] = f"unix:{folder}/cluster/neap.sock"
    (folder / "policy.toml").write_text('[scheduling]\ngrow_delay = "0s"\n')
    command = ["neap", "up", "--dir", "cluster", "--policy", "policy.toml", "--simulate", "nodes=1,gpus=3"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as up:
        try:
            assert up.stdout.readline().startswith("ready")
            neap("serve", "smol", "--max-gpu", "3", "--ready", "/health", "--wait", "--", "sh", "-c", SERVER, model)
            until(lambda: show("smol")["serving"]["ready_replicas"] == 3, "the model to grow")
            url, token = ((folder / f"cluster/gateway.{name}").read_text().strip() for name in ["url", "token"])
            # The client's own retries would hide a failure.
            client = openai.OpenAI(base_url=f"{url}/v1", api_key=token, max_retries=0)
            assert [each.id for each in client.models.list()] == ["smol"]
            answer = chat(client, "What is the capital of France?")
            assert "Paris" in answer, answer
            for bad, wanted in [(client.with_options(api_key="wrong"), 401), (client, 404)]:
                try:
                    bad.models.retrieve("smol" if wanted == 401 else "absent")
                    raise AssertionError(f"no {wanted}")
                except openai.APIStatusError as error:
                    assert error.status_code == wanted and error.code, error
            outcomes = squeeze_and_regrow(client)
        finally:
            up.terminate()
    failures = [outcome for outcome in outcomes if not isinstance(outcome, str)]
    print(f"{len(failures)} of {len(outcomes)} chats failed {failures[:1] or ''}")
    return 1 if failures else 0


with tempfile.TemporaryDirectory(prefix="neap-") as scratch:
    sys.exit(main(sys.argv[1], Path(scratch)))
