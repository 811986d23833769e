#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=2 --gpus-per-task=4
#SBATCH --time=10 --output=two-nodes.out

# shellcheck disable=SC2016 # Each task expands its own variables.
srun sh -c 'echo "task $SLURM_PROCID on $SLURMD_NODENAME has GPUs $CUDA_VISIBLE_DEVICES"'
