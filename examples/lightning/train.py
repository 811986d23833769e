"""Data-parallel training with Lightning, which starts a process for each GPU by itself.

    neap submit -N 2 -g 8 -- python examples/lightning/train.py

Without a real GPU, it trains on the CPU.
"""

import os

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(16, 128), nn.Tanh(), nn.Linear(128, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, targets = batch
        return nn.functional.mse_loss(self.network(inputs), targets)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.003)


def main() -> None:
    inputs = torch.randn(2048, 16, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(TensorDataset(inputs, inputs.sin().sum(dim=1, keepdim=True)), batch_size=64, shuffle=True)
    model = Regression()
    trainer = lightning.Trainer(
        # Lightning reads NODE_RANK, MASTER_ADDR and MASTER_PORT, but must be told the number of nodes.
        num_nodes=int(os.environ.get("NEAP_NODES", "1")),
        strategy="ddp",
        max_epochs=2,
        default_root_dir=f"runs/{os.environ.get('NEAP_JOB_ID', 'local')}",
        enable_progress_bar=False,
    )
    trainer.fit(model, loader)
    checksum = sum(weights.sum().item() for weights in model.parameters())
    print(
        f"rank {trainer.global_rank} of {trainer.world_size} on {trainer.strategy.root_device}: weights {checksum:.6f}"
    )


if __name__ == "__main__":
    main()
