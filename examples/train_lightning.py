"""A Lightning fit that goes on from its last checkpoint, on any number of devices.

python examples/train_lightning.py runs --devices 2 --max-steps 25    # stops in mid-epoch
python examples/train_lightning.py runs --batch-size 16               # trains on the rest
"""

import argparse
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import TensorDataset

from seekloader import DataLoader  # The only line that differs from a stock script.


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
        )

    def training_step(self, batch):
        x, y = batch
        return torch.nn.functional.mse_loss(self.net(x), y)

    def validation_step(self, batch):
        x, y = batch
        self.log("val_loss", torch.nn.functional.mse_loss(self.net(x), y), sync_dist=True)

    def on_train_start(self):
        loader = self.trainer.train_dataloader
        self.print(f"starting at epoch {loader.epoch}, position {loader.position}")

    def on_train_epoch_end(self):
        loss = self.trainer.callback_metrics.get("val_loss", float("nan"))
        self.print(f"epoch {self.current_epoch}, step {self.global_step}: val_loss {loss:.4f}")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


def rows(count):
    inputs = torch.randn(count, 8)
    return TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=12)
    parser.add_argument("--max-steps", type=int, default=-1)
    args = parser.parse_args()

    L.seed_everything(0)
    train = DataLoader(rows(480), args.batch_size, shuffle=True)
    validation = DataLoader(rows(101), args.batch_size)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=args.devices,
        max_epochs=3,
        max_steps=args.max_steps,
        callbacks=[
            ModelCheckpoint(
                args.folder, "latest", every_n_train_steps=5, enable_version_counter=False
            )
        ],
        logger=False,
        enable_progress_bar=False,
    )
    latest = args.folder / "latest.ckpt"
    trainer.fit(Regression(), train, validation, ckpt_path=latest if latest.exists() else None)


if __name__ == "__main__":
    main()
