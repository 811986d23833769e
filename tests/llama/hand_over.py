"""hand_over.py GGUF [REPLIES]: stops llama.cpp in the middle of replies to the stock openai client.

In turns, a training job takes the model's only GPU, or its replica gets SIGKILL. So each reply loses its replica, and
is compared with the same reply undisturbed. The model is real, and runs on the CPU. The GPU is simulated.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

warnings.filterwarnings("ignore", category=DeprecationWarning)  # The client's completions
AT_ONCE = 16
TOKENS = 28
SERVER = (
    'echo $$ > pid; exec llama-server --model "$0" --alias smol --port "$PORT" --threads 2 --threads-http 40 '
    f"--ctx-size {256 * (AT_ONCE + 4)} --parallel {AT_ONCE + 4} --cache-type-k f32 --cache-type-v f32 --flash-attn off"
)
TOPICS = ["the sea", "a robot", "Paris", "bread", "the moon", "chess", "a violin", "winter"]
FORMS = [
    "Tell a long story about {}.",
    "List ten facts about {}.",
    "Write a long poem about {}.",
    "A history of {}\n\nIn",
]


def neap(*words):
    return subprocess.run(["neap", *words], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def until(condition, what):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)


def ask(client, prompt, on_text=lambda: None):
    """Streams a chat, or a completion if the prompt is no sentence. Returns the text and the counts of tokens."""
    options = {"model": "smol", "max_tokens": TOKENS, "temperature": 0, "stream": True}
    options["stream_options"] = {"include_usage": True}
    if is_chat := prompt.endswith((".", "?")):
        chunks = client.chat.completions.create(messages=[{"role": "user", "content": prompt}], **options)
    else:
        chunks = client.completions.create(prompt=prompt, **options)
    text, ids, reasons, counts = "", set(), [], []
    for chunk in chunks:
        ids.add(chunk.id)
        counts += [(chunk.usage.prompt_tokens, chunk.usage.completion_tokens)] if chunk.usage else []
        for choice in chunk.choices:
            reasons += [choice.finish_reason] if choice.finish_reason else []
            if more := choice.delta.content if is_chat else choice.text:
                text += more
                on_text()
    assert len(ids) == len(reasons) == len(counts) == 1, (ids, reasons, counts)
    return text, counts[0]


def check_routes(client):
    assert [each.id for each in client.models.list()] == ["smol"]
    assert "Paris" in ask(client, "What is the capital of France?")[0]
    for bad, wanted in [(client.with_options(api_key="wrong"), 401), (client, 404)]:
        try:
            bad.models.retrieve("smol" if wanted == 401 else "absent")
            raise AssertionError(f"no {wanted}")
        except openai.APIStatusError as error:
            assert error.status_code == wanted and error.code, error


def check_a_cut_reply_raises(client, folder):
    """A reply with log probabilities cannot be continued."""
    messages = [{"role": "user", "content": FORMS[0].format(TOPICS[0])}]
    chunks = client.chat.completions.create(model="smol", messages=messages, temperature=0, logprobs=True, stream=True)
    next(chunks)
    os.kill(int((folder / "pid").read_text()), signal.SIGKILL)
    try:
        list(chunks)
        raise AssertionError("a cut reply looked whole")
    except openai.APIError as error:
        assert error.code == "reply_cut", error


def squeeze(folder):
    """Returns the seconds from a training job's submit to its first command."""
    submitted = time.time()
    neap("wait", neap("submit", "-g", "1", "--", "sh", "-c", "date +%s.%N > started"))
    return float((folder / "started").read_text()) - submitted


def disturb(client, pool, prompts, folder, turn):
    """Returns the replies or errors, whether each had begun and not ended at the fault, and a squeeze's seconds."""
    lock, pieces = threading.Lock(), Counter()

    def count(prompt):
        with lock:
            pieces[prompt] += 1

    futures = [pool.submit(ask, client, prompt, lambda prompt=prompt: count(prompt)) for prompt in prompts]
    least = 1 + turn // 2 % 12
    until(lambda: all(pieces[each] >= least or done.done() for each, done in zip(prompts, futures)), "text")
    seconds = os.kill(int((folder / "pid").read_text()), signal.SIGKILL) if turn % 2 else squeeze(folder)
    were_met = [not future.done() for future in futures]
    return [future.exception() or future.result() for future in futures], were_met, seconds


def measure(client, folder, wanted):
    prompts = [form.format(topic) for topic in TOPICS for form in FORMS][: max(AT_ONCE, wanted // 2)]
    met, cut, changed, waits = 0, [], [], []
    with ThreadPoolExecutor(AT_ONCE) as pool:
        undisturbed = dict(zip(prompts, pool.map(lambda prompt: ask(client, prompt), prompts)))
        for turn in range(wanted):
            batch = (prompts * 2)[turn * 5 % len(prompts) :][:AT_ONCE]
            replies, were_met, seconds = disturb(client, pool, batch, folder, turn)
            met += sum(were_met)
            waits += [seconds] if seconds else []
            cut += [reply for reply in replies if isinstance(reply, Exception)]
            pairs = [(reply, undisturbed[prompt]) for reply, prompt in zip(replies, batch) if isinstance(reply, tuple)]
            changed += [pair for pair in pairs if pair[0] != pair[1]]
            if met >= wanted and turn > 0:
                break
    print(f"{met} replies met a squeeze or SIGKILL: {len(cut)} were cut, and {len(changed)} changed")
    print(
        f"from submit to start in {len(waits)} squeezes: median {statistics.median(waits):.2f} s, most {max(waits):.2f} s"
    )
    print(*cut[:3], *changed[:3], sep="\n")
    # Rounding depends on what else is in a batch, so now and then a close choice between two tokens goes the other way.
    return met >= wanted and not cut and len(changed) <= max(2, met // 100)


def main(model, wanted, folder):
    os.environ["NEAP_URL"] = f"unix:{folder}/cluster/neap.sock"
    os.chdir(folder)
    command = ["neap", "up", "--dir", "cluster", "--simulate", "nodes=1,gpus=1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as up:
        try:
            assert up.stdout.readline().startswith("ready")
            flags = ["--min-gpu", "0", "--max-gpu", "1", "--cores", "2", "--ready", "/health", "--max-wait", "5m"]
            neap("serve", "smol", *flags, "--wait", "--", "sh", "-c", SERVER, model)
            url, token = ((folder / f"cluster/gateway.{name}").read_text().strip() for name in ["url", "token"])
            # The client's own retries would hide a failure.
            client = openai.OpenAI(base_url=f"{url}/v1", api_key=token, max_retries=0)
            check_routes(client)
            has_passed = measure(client, folder, wanted)
            check_a_cut_reply_raises(client, folder)
            assert json.loads(neap("usage", "--models", "--json"))[0]["completion_tokens"] > 0
        finally:
            up.terminate()
    return 0 if has_passed else 1


with tempfile.TemporaryDirectory(prefix="neap-") as scratch:
    sys.exit(main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 2 * AT_ONCE, Path(scratch)))
