"""Fits a line with PyTorch, and resumes from its checkpoint after a restart.

    forte torchrun --nproc-per-node 2 --max-restarts 1 examples/train.py --kill-at 55

Nothing here is particular to Forte. On several nodes, start it in a directory that they share.
"""

import argparse
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

STEPS = 200
CHECKPOINT = Path("checkpoint.pt")


def save(model: torch.nn.Module, step: int) -> None:
    # Renaming leaves a whole checkpoint in place, whenever the worker is killed.
    draft = CHECKPOINT.with_suffix(".draft")
    torch.save({"model": model.state_dict(), "step": step}, draft)
    draft.replace(CHECKPOINT)
    print(f"saved step {step}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit a line, with checkpoints.")
    parser.add_argument("--kill-at", type=int, help="kill the last worker at this step, once")
    parser.add_argument("--pause", type=float, default=0, help="seconds to add to each step")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    is_doomed = rank == size - 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"

    model, done = torch.nn.Linear(1, 1), 0
    if CHECKPOINT.exists():
        saved = torch.load(CHECKPOINT)
        model.load_state_dict(saved["model"])
        done = saved["step"]
    if rank == 0:
        print(f"{size} workers start from step {done}")

    shared = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(shared.parameters(), lr=0.05)
    for step in range(done + 1, STEPS + 1):
        if is_doomed and step == options.kill_at:
            signal.raise_signal(signal.SIGKILL)
        x = torch.randn(32, 1, generator=torch.Generator().manual_seed(step * size + rank))
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(shared(x), 3 * x + 1).backward()
        optimizer.step()
        if rank == 0 and step % 10 == 0:
            save(model, step)
        time.sleep(options.pause)

    if rank == 0:
        print(f"y = {model.weight.item():.2f} x + {model.bias.item():.2f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
