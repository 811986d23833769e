#!/bin/bash
# Starts a Ray cluster on this job's nodes, and runs the arguments as a command on the first of them.
# There is no `ray stop`, which would stop your other jobs on the node too. neap ends what a task leaves running.
set -eu

# Other hosts can reach Ray's ports, and without a token Ray runs anybody's code.
: "${RAY_AUTH_TOKEN:?set it to a secret when you submit the job}"
export RAY_AUTH_MODE=token RAY_ADDRESS=$MASTER_ADDR:$MASTER_PORT
# Port 0 means any free port, so that jobs can share a node.
flags=(--num-cpus "$(env -u OMP_NUM_THREADS nproc)" --min-worker-port 0 --max-worker-port 0 --dashboard-agent-listen-port 0)

head_is_up() {
    (: <"/dev/tcp/$MASTER_ADDR/$MASTER_PORT") 2>/dev/null
}

if ((NEAP_RANK == 0)); then
    ray start --head --port "$MASTER_PORT" --include-dashboard false --disable-usage-stats "${flags[@]}"
    python -c "
import ray, time
ray.init()
while len(ray.nodes()) < $NEAP_NODES:
    time.sleep(0.5)"
    exec "$@"
fi

until head_is_up; do sleep 1; done
# Not --block, which exits with an error when the head ends, and so would fail the job.
ray start --address "$RAY_ADDRESS" "${flags[@]}"
while head_is_up; do sleep 1; done
