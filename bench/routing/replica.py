"""replica.py SPEED: a simulated model server, with a cache of prompts and one queue for reading them. It runs no model.

A prompt is blocks of text, each of which stands for 512 tokens. Time runs SPEED times as fast as it is modelled.
"""

import asyncio
import json
import os
import sys
import time
import zlib
from collections import OrderedDict
from collections.abc import Sequence

from aiohttp import web

BLOCK_TOKENS = 512
BLOCK_CHARACTERS = 4 * BLOCK_TOKENS
CACHE_BLOCKS = 1000
PROMPT_TOKENS_PER_SECOND = 8000
SECONDS_PER_REPLY_TOKEN = 0.03


class Cache:
    """Forgets the blocks that were used longest ago, and of one prompt the last first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.blocks: OrderedDict[int, None] = OrderedDict()

    def use(self, blocks: Sequence[int]) -> int:
        """Returns how many of the first blocks were cached."""
        found = next((at for at, block in enumerate(blocks) if block not in self.blocks), len(blocks))
        for block in reversed(blocks):
            self.blocks[block] = None
            self.blocks.move_to_end(block)
        while len(self.blocks) > self.capacity:
            self.blocks.popitem(last=False)
        return found


def text_of(blocks: Sequence[int]) -> str:
    # A block begins with a hash of its number, or routers would match the digits that neighbours share.
    return "".join(f"{zlib.crc32(b'%d' % block):08x}{block:08} ".ljust(BLOCK_CHARACTERS, "x") for block in blocks)


def blocks_in(text: str) -> list[int]:
    starts = range(0, len(text) - BLOCK_CHARACTERS + 1, BLOCK_CHARACTERS)
    return [int(text[start + 8 : start + 16]) for start in starts]


class Replica:
    def __init__(self, speed: float) -> None:
        self.speed, self.cache, self.free_at = speed, Cache(CACHE_BLOCKS), 0.0

    async def complete(self, request: web.Request) -> web.StreamResponse:
        asked = await request.json()
        blocks = blocks_in(asked["prompt"])
        cached = self.cache.use(blocks)
        reading = (len(blocks) - cached) * BLOCK_TOKENS / PROMPT_TOKENS_PER_SECOND
        self.free_at = max(self.free_at, time.monotonic()) + reading / self.speed
        first_at = self.free_at + SECONDS_PER_REPLY_TOKEN / self.speed
        reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await reply.prepare(request)
        writing = asked.get("max_tokens", 1) * SECONDS_PER_REPLY_TOKEN / self.speed
        for at, reason in [(first_at, None), (first_at + writing, "length")]:
            await asyncio.sleep(at - time.monotonic())
            choice = {"index": 0, "text": "x", "finish_reason": reason}
            chunk = {"id": "reply", "choices": [choice], "replica": os.getpid(), "cached": cached}
            await reply.write(f"data: {json.dumps(chunk)}\n\n".encode())
        await reply.write_eof(b"data: [DONE]\n\n")
        return reply

    async def reset(self, _: web.Request) -> web.Response:
        self.cache = Cache(CACHE_BLOCKS)
        return web.Response()

    async def describe(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [{"id": "m"}], "model_path": "m", "served_model_name": "m"})

    async def render(self, request: web.Request) -> web.Response:
        """vllm-router asks for a prompt's tokens."""
        blocks = blocks_in((await request.json())["prompt"])
        return web.json_response([{"token_ids": [block for block in blocks for _ in range(BLOCK_TOKENS)]}])


if __name__ == "__main__":
    replica, application = Replica(float(sys.argv[1])), web.Application(client_max_size=1 << 24)
    application.router.add_post("/v1/completions", replica.complete)
    application.router.add_post("/v1/completions/render", replica.render)
    application.router.add_post("/reset", replica.reset)
    application.router.add_get("/{any:.*}", replica.describe)
    web.run_app(application, host="127.0.0.1", port=int(os.environ["PORT"]), print=None, shutdown_timeout=0)
