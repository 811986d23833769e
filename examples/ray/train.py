"""Data-parallel training with Ray Train, on the cluster that launch.sh starts.

    RAY_AUTH_TOKEN=$(openssl rand -hex 32) neap submit -N 2 -g 8 examples/ray/launch.sh python examples/ray/train.py

The nodes must share the working directory. Without a real GPU, it trains on the CPU.
"""

import os
from pathlib import Path

import ray
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, get_device, prepare_data_loader, prepare_model
from torch import distributed, nn
from torch.utils.data import DataLoader, TensorDataset


def train() -> None:
    data = torch.randn(2048, 16, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(data, data.sin().sum(dim=1, keepdim=True))
    loader = prepare_data_loader(DataLoader(dataset, batch_size=64))
    model = prepare_model(nn.Sequential(nn.Linear(16, 128), nn.Tanh(), nn.Linear(128, 1)))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.003)

    for _epoch in range(2):
        for inputs, targets in loader:
            optimiser.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimiser.step()

    checksum = sum(weights.sum().item() for weights in model.parameters())
    rank, size = distributed.get_rank(), distributed.get_world_size()
    print(f"rank {rank} of {size} on {get_device()} of {os.environ['NEAP_NODE']}: weights {checksum:.6f}")


def main() -> None:
    ray.init()
    gpus = int(ray.cluster_resources().get("GPU", 0))
    scaling = ScalingConfig(num_workers=gpus or len(ray.nodes()), use_gpu=gpus > 0, placement_strategy="SPREAD")
    run = RunConfig(name=os.environ.get("NEAP_JOB_ID"), storage_path=str(Path("runs").resolve()))
    TorchTrainer(train, scaling_config=scaling, run_config=run).fit()


if __name__ == "__main__":
    main()
