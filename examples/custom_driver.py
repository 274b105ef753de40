"""An adapter for a plain training loop. Kill it, and start it again on any number of ranks.

torchrun --nproc-per-node 2 examples/custom_driver.py loader.pt
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

from seekloader import DataLoader, Driver


def fit(loader, train_step, path, epochs, seed=0):
    driver = Driver(loader)
    driver.bind(seed=seed, topology=dist.group.WORLD, pad_streams=True)
    if path.exists():
        loader.load_state_dict(torch.load(path))
    driver.agree()
    try:
        for _ in loader.epochs(epochs):
            for batch in loader:
                train_step(batch)
                state = driver.checkpoint()  # A real framework saves its model with this.
                if dist.get_rank() == 0:  # A kill leaves either the old file or the new one.
                    torch.save(state, path.with_suffix(".partial"))
                    path.with_suffix(".partial").replace(path)
    finally:
        driver.close()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    fit(DataLoader(range(48), batch_size=4, shuffle=True), print, Path(sys.argv[1]), epochs=2)
    dist.destroy_process_group()
