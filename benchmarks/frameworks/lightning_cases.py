"""Stock against seekloader under Lightning's Trainer and Fabric, on two gloo ranks.

    python benchmarks/frameworks/lightning_cases.py

Prints a JSON list of {"framework", "case", "stock", "seekloader"}. Stock is torch's DataLoader or,
where the case says so, torchdata's StatefulDataLoader with its StatefulDistributedSampler.
"""

import contextlib
import json
import logging
import os
import sys
import tempfile
import warnings
from collections import Counter
from datetime import timedelta
from functools import partial
from itertools import zip_longest

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import Strategy
from table import chosen
from torch.utils.data import DataLoader, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import seekloader

ROWS, RANKS, BATCH, EPOCHS = 96, 2, 4, 3
STEPS = ROWS // (RANKS * BATCH)
MID = STEPS + 5


class Countdown(Sampler):
    def __len__(self):
        return ROWS

    def __iter__(self):
        return iter(range(ROWS - 1, -1, -1))


class Failure(Exception):
    pass


class Module(L.LightningModule):
    def __init__(self, fail_at=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.rows, self.fail_at = [], fail_at

    def training_step(self, batch):
        if self.global_step == self.fail_at:
            raise Failure
        self.rows += batch.tolist()
        return self.weight * batch.sum()

    def validation_step(self, batch):
        self.all_gather(batch)
        self.log("mean", batch.float().mean(), sync_dist=True)

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


class OwnAccelerator(CPUAccelerator):
    pass


class OwnPrecision(Precision):
    pass


class BareStrategy(Strategy):
    root_device, world_size = torch.device("cpu"), RANKS
    global_rank = property(lambda self: dist.get_rank())
    is_global_zero = property(lambda self: dist.get_rank() == 0)

    def reduce(self, tensor, *_, **__):
        return tensor

    all_gather = broadcast = reduce

    def barrier(self, name=None):
        pass

    model_to_device = barrier


def shuffled(kind, batch_size=BATCH):
    if kind is StatefulDataLoader:
        return kind(range(ROWS), batch_size, sampler=StatefulDistributedSampler(range(ROWS)))
    L.seed_everything(0, verbose=False)
    return kind(range(ROWS), batch_size, shuffle=True)


def of_all_ranks(rows):
    parts = [None] * RANKS
    dist.all_gather_object(parts, rows)
    return [row for turn in zip_longest(*parts) for row in turn if row is not None]


def tally(found, wanted):
    """How the rows that were trained on differ from those of an unbroken run."""
    have, want = Counter(found), Counter(wanted)
    faults = {"repeated": (have - want).total(), "lost": (want - have).total()}
    said = ", ".join(f"{count} of {len(wanted)} {name}" for name, count in faults.items() if count)
    return said or ("exact" if found == wanted else "all rows, in another order")


def split(rows):
    if sorted(of_all_ranks(rows)) == list(range(ROWS)):
        return f"{len(rows)} of {ROWS} rows a rank"
    return f"{len(rows)} of {ROWS} rows a rank, {tally(of_all_ranks(rows), range(ROWS))}"


def order(rows):
    is_whole = sorted(of_all_ranks(rows)) == list(range(ROWS))
    return "order kept" if is_whole and rows == sorted(rows, reverse=True) else "shuffled"


def trainer(**flags):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    ranks = {"accelerator": "cpu", "devices": RANKS, "strategy": "ddp"}
    saves = {"enable_checkpointing": "callbacks" in flags, "max_epochs": EPOCHS}
    return L.Trainer(**{**quiet, **ranks, **saves, **flags})


def fit(loader, path=None, fail_at=None, **flags):
    module = Module(fail_at)
    with contextlib.suppress(Failure):
        trainer(**flags).fit(module, loader, ckpt_path=path)
    return module.rows


def resume_fit(kind, stop, how="steps", batch_size=BATCH, **goal):
    """Stop after `stop` steps, resume, and compare with an unbroken fit."""
    name = f"{kind.__module__}-{stop}-{how}-{batch_size}-{len(goal)}"
    if how == "exception":
        first = fit(shuffled(kind), fail_at=stop, callbacks=[OnExceptionCheckpoint(".", name)])
    else:
        every = {"every_n_train_steps": stop} if how == "steps" else {}
        first = fit(shuffled(kind), max_steps=stop, callbacks=[ModelCheckpoint(".", name, **every)])
    rest = fit(shuffled(kind, batch_size), f"{name}.ckpt", **goal)
    return tally(of_all_ranks(first + rest), of_all_ranks(fit(shuffled(kind), **goal)))


def predict(kind):
    rows = torch.cat(trainer().predict(Module(), kind(range(21), BATCH))).tolist()
    return tally(of_all_ranks(rows), list(range(21)))


def validate(kind):
    (found,) = trainer().validate(Module(), kind([1, 0, 0, 0, 0], 2), verbose=False)
    return f"{found['mean']:.3g}"


def fabric_rows(loader, epochs=1, stop=None, path=None, start=None):
    fabric = L.Fabric(accelerator="cpu", devices=RANKS, strategy="ddp")
    fabric.launch()
    loader, rows = fabric.setup_dataloaders(loader), []
    if start is not None:
        fabric.load(path, {"loader": loader})
    for _ in range(start or 0, epochs):
        for batch in loader:
            rows += batch.tolist()
            if stop is not None and len(rows) == stop * BATCH:
                fabric.save(path, {"loader": loader})
                return rows
    return rows


def resume_fabric(kind, stop, batch_size=BATCH):
    path = f"{kind.__module__}-{stop}-{batch_size}.fabric"
    first = fabric_rows(shuffled(kind), EPOCHS, stop, path)
    rest = fabric_rows(shuffled(kind, batch_size), EPOCHS, None, path, start=stop // STEPS)
    return tally(of_all_ranks(first + rest), of_all_ranks(fabric_rows(shuffled(kind), EPOCHS)))


def one_epoch(kind, **flags):
    return split(fit(shuffled(kind), max_epochs=1, **flags))


def countdown(kind):
    return kind(range(ROWS), BATCH, sampler=Countdown())


def in_two_epochs(resume):
    for which, stop in (("first", 5), ("second", MID)):
        case = f"Resume in the {which} epoch (stock: torchdata)"
        yield case, StatefulDataLoader, partial(resume, stop=stop)


TRAINER = [
    ("DDP on 2 ranks", DataLoader, one_epoch),
    (
        "Custom accelerator and precision plugin",
        DataLoader,
        lambda kind: one_epoch(kind, accelerator=OwnAccelerator(), plugins=[OwnPrecision()]),
    ),
    ("Bare Strategy subclass", DataLoader, lambda kind: one_epoch(kind, strategy=BareStrategy())),
    ("Custom sampler", DataLoader, lambda kind: order(fit(countdown(kind), max_epochs=1))),
    ("predict, 21 rows", DataLoader, predict),
    ("validate, 5 rows whose mean is 0.2", DataLoader, validate),
    ("Resume at an epoch's end", DataLoader, partial(resume_fit, stop=STEPS, how="epoch")),
    ("Resume in mid-epoch", DataLoader, partial(resume_fit, stop=MID)),
    *in_two_epochs(resume_fit),
    (
        "Resume after an exception (stock: torchdata)",
        StatefulDataLoader,
        partial(resume_fit, stop=MID, how="exception"),
    ),
    (
        "Resume at an epoch's end with max_steps (stock: torchdata)",
        StatefulDataLoader,
        partial(resume_fit, stop=STEPS, how="epoch", max_epochs=-1, max_steps=EPOCHS * STEPS),
    ),
    *(
        (
            f"Resume, global batch 8 to {RANKS * size} (stock: torchdata)",
            StatefulDataLoader,
            partial(resume_fit, stop=MID, batch_size=size),
        )
        for size in (2, 8)
    ),
]
FABRIC = [
    ("DDP on 2 ranks", DataLoader, lambda kind: split(fabric_rows(shuffled(kind)))),
    ("Custom sampler", DataLoader, lambda kind: order(fabric_rows(countdown(kind)))),
    *in_two_epochs(resume_fabric),
]


def measure(rank, folder):
    os.chdir(folder)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0", MASTER_PORT="0")
    os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1")
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=2), RANKS, rank)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with contextlib.redirect_stdout(sys.stderr):
        rows = [
            {
                "framework": framework,
                "case": case,
                "stock": run(stock),
                "seekloader": run(seekloader.DataLoader),
            }
            for framework, cases in (("Lightning Trainer", TRAINER), ("Lightning Fabric", FABRIC))
            for case, stock, run in chosen(cases)
        ]
    if rank == 0:
        print(json.dumps(rows, indent=1), flush=True)
    dist.barrier()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        torch.multiprocessing.start_processes(measure, (temporary,), RANKS, start_method="fork")
