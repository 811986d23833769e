"""schemathesis, as an administrator, against every route of /openapi.json."""

import os
import subprocess

from cluster import Cluster

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# Requests that change a job go to a model that exists. No generated command may run, so the node stays drained, and the
# session is always `main`, which starts no process.
SETTINGS = """
[[operations]]
include-path-regex = "/v1/jobs/.*/(scale|update|forecast|abort-update|pause|resume)"
parameters = { job = "model" }
[[operations]]
include-path = "/v1/jobs/{job}/cancel"
parameters = { job = "5" }
[[operations]]
include-path-regex = "^/(Scale|Pause|Resume|Get)Job"
parameters = { jobId = "1" }
[[operations]]
include-path-regex = "/v1/nodes/.*drain"
parameters = { target = "sim-1:0" }
[[operations]]
include-path-regex = "/sessions/"
parameters = { session = "main" }
"""


def test_no_reply_is_a_server_error_or_outside_the_description():
    with Cluster("--simulate", "nodes=1,gpus=2") as cluster:
        cluster.neap("serve model -- sleep 600")
        cluster.neap("run --array 1-2 -- true")
        cluster.neap("submit --after 1 -- true")
        cluster.expect(1, state="running")
        cluster.neap("drain sim-1")
        (cluster.folder / "schemathesis.toml").write_text(SETTINGS)
        command = ["schemathesis", "run", f"{cluster.url}/openapi.json"]
        command += ["--header", f"Authorization: Bearer {cluster.token}"]
        command += ["--checks", f"{CHECKS},response_headers_conformance", "--suppress-health-check", "all"]
        command += ["--max-examples", os.environ.get("EXAMPLES", "15"), "--seed", os.environ.get("SEED", "1")]
        # The stream never ends.
        command += ["--exclude-path", "/v1/stream", "--phases", "examples,coverage,fuzzing"]
        done = subprocess.run(command, cwd=cluster.folder, capture_output=True, text=True, check=False)
        print(done.stdout, done.stderr)
        assert done.returncode == 0
