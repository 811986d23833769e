"""One trial of a sweep. It trains with the learning rate that its array index selects, and writes its loss to a file.

    neap submit --array 0-3%2 -g 1 -- python examples/sweep/trial.py

Without a real GPU, it trains on the CPU.
"""

import os
from pathlib import Path

import torch
from torch import nn

RATES = [0.1, 0.01, 0.001, 0.0001]


def main() -> None:
    index = int(os.environ["NEAP_ARRAY_INDEX"])
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    inputs = torch.randn(512, 16, device=device)
    targets = inputs.sin().sum(dim=1, keepdim=True)
    model = nn.Sequential(nn.Linear(16, 128), nn.Tanh(), nn.Linear(128, 1)).to(device)
    optimiser = torch.optim.Adam(model.parameters(), lr=RATES[index])

    for _step in range(200):
        loss = nn.functional.mse_loss(model(inputs), targets)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    results = Path("runs", os.environ["NEAP_ARRAY_ID"])
    results.mkdir(parents=True, exist_ok=True)
    (results / f"{index}.txt").write_text(f"{loss.item():.6f} is the loss at a rate of {RATES[index]}, on {device}\n")


if __name__ == "__main__":
    main()
