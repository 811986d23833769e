"""Many simulated nodes from one process. They report to a real coordinator over NATS, and run nothing."""

import socket
import threading
import tomllib

import msgpack


class PretendNodes:
    def __init__(self, cluster, count, conditions, every=10):
        """`conditions` maps a node's number to the condition of its first GPU."""
        port = tomllib.loads(cluster.read("coordinator.toml"))["nats"]["url"].rsplit(":", 1)[1]
        self.nats = socket.create_connection(("127.0.0.1", int(port)))
        self.nats.sendall(b'CONNECT {"verbose": false, "auth_token": "%s"}\r\n' % cluster.read("nats.token").encode())
        self.reports = [report(f"node-{number}", conditions.get(number, "usable")) for number in range(count)]
        self.every, self.is_over = every, threading.Event()
        self.thread = threading.Thread(target=self.keep_reporting)

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.is_over.set()
        self.thread.join()
        self.nats.close()

    def keep_reporting(self):
        while not self.is_over.is_set():
            self.nats.sendall(b"".join(self.reports) + b"PONG\r\n")
            self.is_over.wait(self.every)


def report(name, condition):
    gpus = [
        {"uuid": f"SIMULATED-{name}-{at}", "index": at, "model": "H100", "condition": "usable" if at else condition}
        for at in range(8)
    ]
    hardware = {"address": "127.0.0.1", "cores": 64, "memory": 1 << 39, "gpus": gpus, "simulated": True}
    stamp = {"agent": {"folder": name, "boot": name, "started": 0}, "at": 0}
    state = {"hardware": hardware, "activity": {}, "tasks": [], "leaving": False}
    body = msgpack.packb({"format": 1, "version": 0, "stamp": stamp, **state})
    return b"PUB neap.reports.%s %d\r\n%s\r\n" % (name.encode(), len(body), body)
