"""The training job that `seekloader demo` starts under torchrun, kills and resumes.

    python -m seekloader.tools.cli.demo_job FOLDER first|resume

Each loader trains a model of its own. What a step trained on is read from its batches, not asked
of the loader, and is checkpointed with the weights.
"""

import gc
import json
import os
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import data

import seekloader
from seekloader.tools.cli.demo import CONTEXT, EPOCHS, GLOBAL_BATCH, KILL_STEP, LOADERS, ROWS, STEPS

_CHECKPOINT_EVERY = 5
_WINDOW = 4


class Passages(data.Dataset[tuple[int, torch.Tensor, torch.Tensor]]):
    """Evenly spaced passages of a text. A few input bytes are masked at random."""

    def __init__(self, text: bytes) -> None:
        self.text = torch.frombuffer(bytearray(text), dtype=torch.uint8)

    def __len__(self) -> int:
        return ROWS

    def __getitem__(self, row: int) -> tuple[int, torch.Tensor, torch.Tensor]:
        start = row * (len(self.text) - CONTEXT) // ROWS
        passage = self.text[start : start + CONTEXT + 1].long()
        return row, passage[:-1].masked_fill(torch.rand(CONTEXT) < 0.05, 0), passage[1:]


class ByteModel(nn.Module):
    """Predicts each byte from the few before it."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, 16)
        self.head = nn.Sequential(nn.Linear(16 * _WINDOW, 48), nn.Tanh(), nn.Linear(48, 256))

    def forward(self, text: torch.Tensor) -> Any:
        windows = nn.functional.pad(text, (_WINDOW - 1, 0)).unfold(1, _WINDOW, 1)
        return self.head(self.embed(windows).flatten(2))


class Training:
    def __init__(self, folder: Path, kind: str, workers: int) -> None:
        self.folder, self.kind = folder, kind
        torch.manual_seed(0)
        # Double precision, since another number of ranks adds the gradients in another order.
        self.model = nn.parallel.DistributedDataParallel(ByteModel().double())
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.5, momentum=0.9)
        self.rows: list[list[int]] = []
        dataset = Passages((folder / "text").read_bytes())
        size = GLOBAL_BATCH // dist.get_world_size()
        self.loader: Any
        if kind == "seekloader":
            self.loader = seekloader.DataLoader(
                dataset, size, shuffle=True, num_workers=workers, shard=True, rng="sample"
            )
        else:
            sampler: data.Sampler[int] = data.DistributedSampler(dataset)
            self.loader = data.DataLoader(dataset, size, sampler=sampler, num_workers=workers)

    def torch_epochs(self) -> Iterator[int]:
        """Torch's loader does not know where it was, so the count of steps has to tell."""
        for epoch in range(len(self.rows) * EPOCHS // STEPS, EPOCHS):
            self.loader.sampler.set_epoch(epoch)
            yield epoch

    def steps(self) -> Iterator[float]:
        for _ in self.loader.epochs(EPOCHS) if self.kind == "seekloader" else self.torch_epochs():
            for rows, text, target in self.loader:
                if len(self.rows) == STEPS:
                    return
                loss = nn.functional.cross_entropy(self.model(text).flatten(0, 1), target.flatten())
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                parts = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
                dist.all_gather(parts, rows)
                self.rows.append(torch.cat(parts).tolist())
                yield loss.item()

    def save(self) -> None:
        state = {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "rows": self.rows,
            "loader": self.loader.state_dict() if self.kind == "seekloader" else None,
        }
        if dist.get_rank() == 0:
            torch.save(state, self.folder / "partial")
            (self.folder / "partial").replace(self.folder / f"{self.kind}.pt")

    def load(self) -> None:
        state = torch.load(self.folder / f"{self.kind}.pt")
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.rows = state["rows"]
        if state["loader"] is not None:
            self.loader.load_state_dict(state["loader"])

    def write_result(self, name: str) -> None:
        if dist.get_rank() == 0:
            weights = nn.utils.parameters_to_vector(self.model.parameters()).tolist()
            result = {"rows": self.rows, "weights": weights}
            (self.folder / f"{self.kind}-{name}.json").write_text(json.dumps(result))


def train(folder: Path, name: str, workers: int) -> None:
    runs = [Training(folder, kind, workers) for kind in LOADERS]
    for run in runs if name == "resumed" else ():
        run.load()
    for losses in zip(*(run.steps() for run in runs), strict=True):
        step = len(runs[0].rows)
        if name == "killed" and step % _CHECKPOINT_EVERY == 0:
            for run in runs:
                run.save()
        if dist.get_rank() == 0:
            with (folder / "progress").open("a") as log:
                log.write(json.dumps([name, step, losses[0]]) + "\n")
        if name == "killed" and step == KILL_STEP:
            time.sleep(600)  # The demo sends SIGKILL as soon as it reads of this step.
    for run in runs:
        run.write_result(name)


def main(folder: Path, leg: str) -> None:
    (folder / f"{os.getpid()}.pid").touch()
    dist.init_process_group("gloo", timeout=timedelta(minutes=3))
    if leg == "first":
        train(folder, "unbroken", workers=1)
        train(folder, "killed", workers=1)
    else:
        train(folder, "resumed", workers=0)
    gc.collect()  # A DDP model that outlives its gloo group can hang the process at its end.
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
