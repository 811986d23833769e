"""Data-parallel training with Hugging Face Accelerate.

    neap submit -N 2 -g 8 examples/accelerate/launch.sh examples/accelerate/train.py

Without a real GPU, it trains on the CPU.
"""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main() -> None:
    # On the CPU, the processes train together only if `cpu` is set.
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    data = torch.randn(2048, 16, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(TensorDataset(data, data.sin().sum(dim=1, keepdim=True)), batch_size=64, shuffle=True)
    model = nn.Sequential(nn.Linear(16, 128), nn.Tanh(), nn.Linear(128, 1))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.003)
    model, optimiser, loader = accelerator.prepare(model, optimiser, loader)

    for _epoch in range(2):
        for inputs, targets in loader:
            optimiser.zero_grad()
            accelerator.backward(nn.functional.mse_loss(model(inputs), targets))
            optimiser.step()

    checksum = sum(weights.sum().item() for weights in model.parameters())
    rank, size = accelerator.process_index, accelerator.num_processes
    print(f"rank {rank} of {size} on {accelerator.device}: weights {checksum:.6f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
