#!/bin/bash
#SBATCH --job-name=sweep
#SBATCH --array=0-3%2
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=10
#SBATCH --output=logs/%x-%A_%a.out

rates=(0.1 0.03 0.01 0.003)
echo "training with a rate of ${rates[SLURM_ARRAY_TASK_ID]} on GPU $CUDA_VISIBLE_DEVICES"
