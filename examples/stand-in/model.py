"""A stand-in for a model server, for trying the gateway without a model: neap serve NAME -- python3 model.py NAME

It streams chats, in which it counts from 1. Like vLLM, it can continue a reply that another replica began.
"""

import http.server
import json
import os
import sys
import time

SECONDS_PER_WORD = 0.1


class Handler(http.server.BaseHTTPRequestHandler):
    def begin(self, status: int, kind: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def do_GET(self) -> None:
        self.begin(200, "application/json")
        self.wfile.write(json.dumps({"data": [{"id": name} for name in sys.argv[1:]]}).encode())

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/chat/completions" or not request.get("stream"):
            self.begin(404, "text/plain")
            return
        begun = request["messages"][-1]["content"].split() if request.get("continue_final_message") else []
        limit = request.get("max_tokens", max(1, 10 - len(begun)))
        self.begin(200, "text/event-stream")
        for made in range(1, limit + 1):
            time.sleep(SECONDS_PER_WORD)
            reason = ("length" if "max_tokens" in request else "stop") if made == limit else None
            chunk = {
                "id": f"reply-{os.getpid()}",
                "system_fingerprint": f"process {os.getpid()}",
                "choices": [{"index": 0, "delta": {"content": f" {len(begun) + made}"}, "finish_reason": reason}],
                "usage": {"prompt_tokens": len(begun), "completion_tokens": made},
            }
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")


http.server.ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
