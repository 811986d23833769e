"""Plays a conversation trace through neap's gateway, sglang-router and vllm-router, to the same simulated replicas.

The trace is FAST25-release/traces/conversation_trace.jsonl of kvcache-ai/Mooncake (Apache-2.0).
"""

import argparse
import asyncio
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
from replica import CACHE_BLOCKS, Cache, text_of

REPLICAS = 8
Request = dict[str, Any]


@dataclass
class Outcome:
    replica: int
    cached: int
    first_token: float


def neap(*words: str) -> str:
    return subprocess.run(["neap", *words], stdout=subprocess.PIPE, text=True, check=True).stdout


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@contextmanager
def running(*command: str) -> Iterator[subprocess.Popen[str]]:
    with open("log", "a") as log, subprocess.Popen(command, stdout=log, stderr=log, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


async def ask(session: aiohttp.ClientSession, url: str, request: Request) -> Outcome:
    body = {
        "model": "m",
        "prompt": text_of(request["hash_ids"]),
        "max_tokens": request["output_length"],
        "stream": True,
    }
    began = time.monotonic()
    async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as reply:
        first = json.loads((await reply.content.readline()).removeprefix(b"data: "))
        outcome = Outcome(first["replica"], first["cached"], time.monotonic() - began)
        assert (await reply.read()).endswith(b"[DONE]\n\n"), "a reply was cut"
        return outcome


async def play(url: str, token: str, workers: list[str], trace: list[Request], speed: float) -> list[Outcome]:
    connector, headers = aiohttp.TCPConnector(limit=0), {"Authorization": f"Bearer {token}"}
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        # Wait until the router uses every replica.
        seen: set[int] = set()
        for turn in range(600):
            warm_up = [{"hash_ids": [10**7 + 32 * turn + each], "output_length": 100} for each in range(32)]
            answers = await asyncio.gather(*(ask(session, url, each) for each in warm_up), return_exceptions=True)
            seen |= {each.replica for each in answers if isinstance(each, Outcome)}
            if len(seen) == REPLICAS:
                break
            await asyncio.sleep(0.1)
        else:
            sys.exit(f"{url} reaches {len(seen)} replicas: {answers[0]!r}\n{Path('log').read_text()[-2000:]}")
        for worker in workers:
            await session.post(f"{worker}/reset", raise_for_status=True)
        began, asked = time.monotonic(), []
        for request in trace:
            await asyncio.sleep(began + request["timestamp"] / 1000 / speed - time.monotonic())
            asked.append(asyncio.create_task(ask(session, url, request)))
        return await asyncio.gather(*asked)


def compare(trace: list[Request], speed: float) -> None:
    blocks, pooled = sum(len(request["hash_ids"]) for request in trace), Cache(REPLICAS * CACHE_BLOCKS)
    limit = sum(pooled.use(request["hash_ids"]) for request in trace)
    print(f"{len(trace)} requests to {REPLICAS} simulated replicas. One pooled cache finds {limit / blocks:.1%}.")
    workers = [f"http://127.0.0.1:{task['port']}" for task in json.loads(neap("show", "m", "--json"))["tasks"]]
    url, token = (Path(f"cluster/gateway.{name}").read_text().strip() for name in ["url", "token"])

    def report(name: str, url: str) -> None:
        outcomes = asyncio.run(play(url, token, workers, trace, speed))
        found = sum(each.cached for each in outcomes)
        first_token = speed * statistics.quantiles((each.first_token for each in outcomes), n=20)[-1]
        busiest = max(Counter(each.replica for each in outcomes).values()) * REPLICAS / len(outcomes)
        print(
            f"{name:14} cached {found / blocks:.1%} ({found / limit:.0%} of pooled), "
            f"first token p95 {first_token:.2f} s, busiest replica {busiest:.2f} times the mean",
            flush=True,
        )

    report("neap", url)
    for name in ["sglang-router", "vllm-router"]:
        port, module = free_port(), f"{name.replace('-', '_')}.launch_router"
        listen = ["--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1"]
        flags = ["--prometheus-port", free_port(), "--policy", "cache_aware", "--log-level", "error"]
        with running(sys.executable, "-m", module, *listen, *flags, "--worker-urls", *workers):
            report(name, f"http://127.0.0.1:{port}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--minutes", type=float, default=20, help="how much of the trace to play")
    parser.add_argument("--speed", type=float, default=15, help="how many times faster than it was recorded")
    options = parser.parse_args()
    trace = [json.loads(line) for line in options.trace.read_text().splitlines()]
    replica = Path(__file__).absolute().with_name("replica.py")
    with tempfile.TemporaryDirectory(prefix="neap-") as folder:
        os.chdir(folder)
        os.environ["NEAP_URL"] = f"unix:{folder}/cluster/neap.sock"
        with running("neap", "up", "--dir", "cluster", "--simulate", f"nodes=1,gpus={REPLICAS}") as up:
            while not any(line.startswith("ready") for line in Path("log").read_text().splitlines()):
                assert up.poll() is None, Path("log").read_text()
                time.sleep(0.1)
            command = [sys.executable, str(replica), str(options.speed)]
            neap("serve", "m", "--min-gpu", str(REPLICAS), "--wait", "--", *command)
            compare([each for each in trace if each["timestamp"] < options.minutes * 60_000], options.speed)


main()
