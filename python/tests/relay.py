"""A socket in front of a real coordinator, which records requests and can lose replies."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        head = list(iter(self.rfile.readline, b"\r\n"))
        length = next((int(line.split()[1]) for line in head if line.startswith(b"Content-Length")), 0)
        self.server.requests.append(head[0].decode())
        with socket.socket(socket.AF_UNIX) as coordinator, suppress(OSError):
            coordinator.connect(self.server.coordinator)
            coordinator.sendall(b"".join(head) + b"\r\n" + self.rfile.read(length))
            while data := coordinator.recv(1 << 16):
                if self.server.replies_to_lose:
                    self.server.replies_to_lose -= 1
                    return
                self.wfile.write(data)


@contextmanager
def relay_to(cluster, replies_to_lose=0):
    path = cluster.folder / "relay.sock"
    with socketserver.ThreadingUnixStreamServer(str(path), Handler) as server:
        server.daemon_threads, server.url, server.requests = True, f"unix:{path}", []
        server.coordinator, server.replies_to_lose = str(cluster.socket), replies_to_lose
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
            path.unlink()
