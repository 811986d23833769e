"""Training with DeepSpeed's ZeRO stage 2, which splits the gradients and the optimiser's state among the processes.

    neap submit -N 2 -g 8 -- torchrun examples/deepspeed/train.py

Without a real GPU, it trains on the CPU.
"""

import deepspeed
import torch
from torch import distributed, nn
from torch.utils.data import TensorDataset

CONFIG = {
    "train_micro_batch_size_per_gpu": 64,
    # PyTorch's Adam, since DeepSpeed's own is compiled at its first use.
    "optimizer": {"type": "Adam", "params": {"lr": 0.003, "torch_adam": True}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1_000_000},
}


def main() -> None:
    data = torch.randn(2048, 16, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(data, data.sin().sum(dim=1, keepdim=True))
    model = nn.Sequential(nn.Linear(16, 128), nn.Tanh(), nn.Linear(128, 1))
    engine, _, loader, _ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), training_data=dataset, config=CONFIG
    )

    for _epoch in range(2):
        for inputs, targets in loader:
            engine.backward(nn.functional.mse_loss(engine(inputs.to(engine.device)), targets.to(engine.device)))
            engine.step()

    checksum = sum(weights.sum().item() for weights in model.parameters())
    print(f"rank {engine.global_rank} of {engine.world_size} on {engine.device}: weights {checksum:.6f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
