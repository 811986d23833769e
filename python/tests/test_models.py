import sys
import urllib.request
from pathlib import Path

import pytest

import neap

SERVER = ["sh", "-c", 'exec "$PYTHON" -m http.server -b 127.0.0.1 $PORT']


def test_a_model_is_served_scaled_and_cancelled():
    Path("greeting").write_text("hello")
    model = neap.serve("files", SERVER, env={"PYTHON": sys.executable}, public=True, ready="/greeting", drain="0s")
    endpoint = model.wait_ready(30)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{endpoint}/greeting") as reply:
        assert reply.read() == b"hello"
    with pytest.raises(ValueError, match="scale it"):
        model.wait_ready(replicas=2)
    neap.model("files").scale(max_gpu=2)
    assert model.wait_ready(30, replicas=2) == endpoint == model.endpoint
    assert (model.status().ready_replicas, model.status().gpus) == (2, 2)
    model.cancel()
    assert model.wait(30).endpoint is None
    with pytest.raises(neap.JobCancelled):
        model.wait_ready()


def test_waiting_for_a_model_that_cannot_start_says_so():
    model = neap.serve("broken", ["false"])
    try:
        with pytest.raises(neap.JobFailed, match="broken is not starting.*neap logs broken"):
            model.wait_ready(30)
    finally:
        model.cancel()
