"""DDP training that survives being killed, and may come back on any number of ranks.

torchrun --nproc-per-node 2 --max-restarts 3 examples/train_ddp.py checkpoint.pt
"""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from seekloader import DataLoader

EPOCHS, GLOBAL_BATCH, SAVE_EVERY = 3, 24, 5


def save(state, path):
    """A kill at any moment leaves either the old checkpoint or the new one."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def train(path, rank, world_size):
    torch.manual_seed(0)
    inputs = torch.randn(480, 8)
    dataset = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    loader = DataLoader(
        dataset, GLOBAL_BATCH // world_size, shuffle=True, shard=True, num_workers=1
    )

    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if path.exists():
        checkpoint = torch.load(path)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    if rank == 0:
        print(f"starting at epoch {loader.epoch}, position {loader.position}", flush=True)

    for _ in loader.epochs(EPOCHS):
        for x, y in loader:
            loss = torch.nn.functional.mse_loss(ddp(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            steps = loader.last_batch.step + 1
            if rank == 0 and (steps % SAVE_EVERY == 0 or loader.epoch == EPOCHS):
                save({name: part.state_dict() for name, part in parts.items()}, path)
                print(f"step {steps}: loss {loss.item():.4f}", flush=True)


def main(path):
    # Torchrun keeps its store across restarts, so each attempt needs keys of its own.
    store, rank, world_size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=world_size, timeout=timedelta(minutes=2)
    )
    train(path, rank, world_size)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "checkpoint.pt"))
