#!/bin/bash
# Runs `accelerate launch` with this job's nodes and GPUs. The arguments are more of its flags, and then your program.
set -eu

processes=$((NEAP_NODES * PET_NPROC_PER_NODE))
# Without this flag, nodes with one GPU would each train alone. It is refused for a single process.
if ((processes > 1)); then set -- --multi_gpu "$@"; fi
exec accelerate launch --num_machines "$NEAP_NODES" --machine_rank "$NEAP_RANK" --num_processes "$processes" \
    --main_process_ip "$MASTER_ADDR" --main_process_port "$MASTER_PORT" "$@"
