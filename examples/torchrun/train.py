"""Data-parallel training that saves a checkpoint and stops when it is warned, and resumes from it.

    neap submit -N 2 -g 8 --preemptible -t 6h --signal USR1@60s -- torchrun examples/torchrun/train.py

The nodes must share the working directory. Without a real GPU, it trains on the CPU.
"""

import os
import signal
import sys
from pathlib import Path
from types import FrameType

import torch

# If PyTorch imports this later, it keeps the process group alive, and Gloo's threads can then abort the exit.
import torch.distributed.nn
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

STEPS = int(os.environ.get("STEPS", "20000"))
CHECKPOINT = Path(os.environ.get("CHECKPOINT", f"checkpoint-{os.environ.get('NEAP_JOB_ID', 'local')}.pt"))
SIGNALS = [signal.SIGTERM, signal.SIGUSR1]

received: set[int] = set()


def note_signal(number: int, _frame: FrameType | None) -> None:
    # Only noted: a rank that stopped here would leave the others waiting for it in the middle of a step.
    received.add(number)


def signals_of_any_rank(device: torch.device) -> list[int]:
    """A signal reaches each node at its own time, so the ranks agree on the step at which to heed it."""
    seen = torch.tensor([int(number in received) for number in SIGNALS], device=device)
    distributed.all_reduce(seen, op=distributed.ReduceOp.MAX)
    agreed = [int(number) for number, is_seen in zip(SIGNALS, seen.tolist(), strict=True) if is_seen]
    received.difference_update(agreed)
    return agreed


def save(step: int, model: nn.Module, optimiser: torch.optim.Optimizer) -> None:
    if distributed.get_rank() == 0:
        # Renamed into place, so that SIGKILL cannot leave half a checkpoint.
        partial = CHECKPOINT.with_suffix(".partial")
        torch.save({"step": step, "model": model.state_dict(), "optimiser": optimiser.state_dict()}, partial)
        partial.replace(CHECKPOINT)
        print(f"saved step {step}", flush=True)
    distributed.barrier()


def batch(step: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """It follows from the step and the rank, so a resumed run sees the data that an unbroken one would."""
    seed = step * distributed.get_world_size() + distributed.get_rank()
    inputs = torch.randn(64, 16, generator=torch.Generator().manual_seed(seed)).to(device)
    return inputs, inputs.sin().sum(dim=1, keepdim=True)


def main() -> int:
    for number in SIGNALS:
        signal.signal(number, note_signal)
    has_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
    if has_gpu:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if has_gpu else "gloo")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 128), nn.Tanh(), nn.Linear(128, 1)).to(device)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.003)
    step = 0
    if CHECKPOINT.exists():
        saved = torch.load(CHECKPOINT, map_location=device)
        step = saved["step"]
        model.load_state_dict(saved["model"])
        optimiser.load_state_dict(saved["optimiser"])
    if distributed.get_rank() == 0:
        print(f"training from step {step}, in {distributed.get_world_size()} processes", flush=True)

    shared = DistributedDataParallel(model)
    signals: list[int] = []
    while step < STEPS and not signals:
        inputs, targets = batch(step, device)
        loss = nn.functional.mse_loss(shared(inputs), targets)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        step += 1
        if step % 100 == 0 and distributed.get_rank() == 0:
            print(f"step {step}, loss {loss.item():.4f}", flush=True)
        signals = signals_of_any_rank(device)
        if signals or step == STEPS:
            save(step, model, optimiser)
    del shared  # It holds the process group too.
    distributed.destroy_process_group()
    # Exiting with 0 would say that the work is done.
    return 0 if step >= STEPS else 128 + signal.SIGTERM


if __name__ == "__main__":
    sys.exit(main())
