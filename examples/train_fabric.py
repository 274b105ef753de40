"""A Fabric loop that goes on from its last checkpoint, on any number of devices.

python examples/train_fabric.py run.ckpt --devices 2 --stop-at 25    # stops in mid-epoch
python examples/train_fabric.py run.ckpt                             # trains on the rest
"""

import argparse
from pathlib import Path

import torch
from lightning.fabric import Fabric
from torch.utils.data import TensorDataset

from seekloader import DataLoader

EPOCHS, GLOBAL_BATCH, SAVE_EVERY = 3, 24, 5


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("path", type=Path)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--stop-at", type=int)
    args = parser.parse_args()

    fabric = Fabric(accelerator="cpu", devices=args.devices)
    fabric.launch()
    fabric.seed_everything(0)
    inputs = torch.randn(480, 8)
    dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    model, optimizer = fabric.setup(model, optimizer)
    loader = DataLoader(dataset, GLOBAL_BATCH // fabric.world_size, shuffle=True)
    loader = fabric.setup_dataloaders(loader)

    state = {"model": model, "optimizer": optimizer, "loader": loader}
    if args.path.exists():
        fabric.load(args.path, state)
    fabric.print(f"starting at epoch {loader.epoch}, position {loader.position}")

    for _ in loader.epochs(EPOCHS):
        for x, y in loader:
            loss = torch.nn.functional.mse_loss(model(x), y)
            optimizer.zero_grad()
            fabric.backward(loss)
            optimizer.step()
            steps = loader.last_batch.step + 1
            if steps % SAVE_EVERY == 0:
                fabric.save(args.path, state)
                fabric.print(f"step {steps}: loss {fabric.all_reduce(loss.detach()):.4f}")
            if steps == args.stop_at:
                return


if __name__ == "__main__":
    main()
