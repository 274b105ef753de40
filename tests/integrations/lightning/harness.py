"""A tiny Lightning module that writes down what happens to it, and fits to compare."""

import logging
import warnings
from functools import cache
from typing import NamedTuple

import lightning.fabric.utilities.registry
import lightning.pytorch
import lightning_fabric.utilities.registry
import pytorch_lightning
import torch
from torch.utils.data import IterableDataset, Sampler

from seekloader import DataLoader
from tests.support.data import Noisy, Rows

PACKAGES = {"lightning": lightning.pytorch, "pytorch_lightning": pytorch_lightning}
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
EVERYWHERE = (
    *("on_train_epoch_start", "training_step", "on_train_batch_end", "validation_step"),
    *("on_validation_end", "on_train_epoch_end"),
)

for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)
    logging.getLogger(f"{name}.utilities.rank_zero").setLevel(logging.ERROR)

# Every Trainer looks through all installed packages for callbacks, which takes longer than a fit.
for registry in (lightning.fabric.utilities.registry, lightning_fabric.utilities.registry):
    registry.entry_points = cache(registry.entry_points)


class Boom(Exception):
    pass


class Pairs:
    """A batch sampler with none of torch's interface: the rows backwards, two at a time."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size // 2

    def __iter__(self):
        return ([row, row - 1] for row in range(self.size - 1, 0, -2))


class Unsized:
    """Makes Lightning read one batch ahead."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(torch.randperm(self.size).tolist())


class OwnShard(Sampler):
    """Splits the data itself, and has a state that differs by rank."""

    def __init__(self, size, rank, world_size):
        self.rows, self.epoch, self.given = list(range(rank, size, world_size)), 0, []

    def __len__(self):
        return len(self.rows)

    def set_epoch(self, epoch):
        if epoch != self.epoch:
            self.epoch, self.given = epoch, []

    def __iter__(self):
        for row in self.rows[self.epoch :] + self.rows[: self.epoch]:
            if row not in self.given:
                self.given = [*self.given, row]
                yield row

    def state_dict(self):
        return {"epoch": self.epoch, "given": self.given}

    def load_state_dict(self, state):
        self.epoch, self.given = state["epoch"], state["given"]


class Stream(IterableDataset):
    def __init__(self, size):
        self.size, self.epoch = size, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (Noisy(self.size)[(row + 5 * self.epoch) % self.size] for row in range(self.size))


def shuffled(size=16, batch_size=4, **arguments):
    """With `seed=None`, it takes the framework's seed or draws one."""
    return DataLoader(Noisy(size), batch_size, shuffle=True, **{"seed": 0, **arguments})


def values_of(batch):
    if isinstance(batch, dict):
        return {name: values_of(part) for name, part in batch.items()}
    return None if batch is None else batch.tolist()


def rows_of(values):
    return [int(row[0] if isinstance(row, list) else row) for row in values]


class Recording:
    """`events` lists the hooks that matter. `hook(module, name)` is called in each of them."""

    def __init__(self, hook=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones((), dtype=torch.float64))
        self.events, self.hook = [], hook or nothing

    def configure_optimizers(self):
        self.hook(self, "configure_optimizers")
        optimizer = torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def training_step(self, batch, batch_idx):
        self.hook(self, "training_step")
        steps = (self.global_step, self.trainer.fit_loop.epoch_loop._batches_that_stepped)
        self.events.append(("train", self.current_epoch, batch_idx, steps, values_of(batch)))
        parts = batch.values() if isinstance(batch, dict) else [batch]
        return sum((self.weight - part.double().mean()) ** 2 for part in parts if part is not None)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.hook(self, "validation_step")
        if not self.trainer.sanity_checking:
            self.seen.append(values_of(batch))

    test_step = validation_step

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return batch

    def on_validation_start(self):
        self.seen = []

    on_test_start = on_validation_start

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.events.append(("validate", self.current_epoch, self.seen))

    def on_validation_end(self):
        self.hook(self, "on_validation_end")

    def on_train_epoch_start(self):
        self.hook(self, "on_train_epoch_start")
        self.events.append(("start", self.current_epoch))

    def on_train_batch_end(self, *_):
        self.hook(self, "on_train_batch_end")

    def on_train_epoch_end(self):
        self.events.append(("end", self.current_epoch))
        self.hook(self, "on_train_epoch_end")

    def setup(self, stage):
        self.hook(self, "setup")

    def on_fit_start(self):
        self.hook(self, "on_fit_start")

    def trained(self):
        return [event[-1] for event in self.events if event[0] == "train"]

    def rows(self, epoch):
        steps = (event[-1] for event in self.events if event[:2] == ("train", epoch))
        return [row for step in steps for row in rows_of(step)]


def nothing(module, name):
    pass


@cache
def module_class(package="lightning"):
    return type("Module", (Recording, PACKAGES[package].LightningModule), {})


def trainer_of(package="lightning", **flags):
    return PACKAGES[package].Trainer(**{**QUIET, "devices": 1, **flags})


def on_ranks(world_size):
    """Trainer flags for a process that `run_ranks` started."""
    return {"strategy": "ddp", "devices": world_size}


def fit(train, val=None, *, hook=None, path=None, package="lightning", module=None, **flags):
    module = module or module_class(package)(hook)
    flags = {"max_epochs": 2, "limit_val_batches": 0 if val is None else 1.0, **flags}
    trainer_of(package, **flags).fit(module, train, val, ckpt_path=path)
    return module


def seeded(make):
    """What `make` returns, in a program that has just seeded torch as the unbroken fit did."""
    torch.manual_seed(0)
    return make()


def validation():
    return DataLoader(Noisy(4), 2)


def plain(size=96, batch_size=4, **arguments):
    return DataLoader(Rows(size), batch_size, **{"seed": 0, **arguments})


class Checkpoint(NamedTuple):
    path: str
    where: str
    events: int
    """How many had happened, not counting batches that no optimizer step had used."""


class Saver:
    """A hook that saves a checkpoint each time that it is called from one of `names`."""

    def __init__(self, folder, names=EVERYWHERE, also=nothing):
        self.folder, self.names, self.also, self.saved = folder, names, also, []

    def __call__(self, module, name):
        self.also(module, name)
        if name not in self.names or module.trainer.sanity_checking:
            return
        path = f"{self.folder}/{len(self.saved)}.ckpt"
        module.trainer.save_checkpoint(path)
        unused = (
            index
            for index, event in enumerate(module.events)
            if event[0] == "train" and event[3][0] == module.global_step
        )
        where = f"{name}, epoch {module.current_epoch}, step {module.global_step}"
        self.saved.append(Checkpoint(path, where, next(unused, len(module.events))))


def assert_resumes_everywhere(folder, make, make_val=lambda: None, names=EVERYWHERE, **arguments):
    """Save all along an unbroken fit. From each checkpoint, the rest must be the same."""
    hook = arguments.pop("hook", nothing)
    saver = Saver(folder, names, hook)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        unbroken = fit(make(), make_val(), hook=saver, **arguments)
        assert saver.saved
        for path, where, events in saver.saved:
            torch.manual_seed(0)
            torch.rand(events + 1)  # Lightning does not restore the generator.
            resumed = fit(make(), make_val(), hook=hook, path=path, **arguments)
            rest = unbroken.events[events:]
            if unbroken.global_step == arguments.get("max_steps") and not resumed.events:
                rest = [event for event in rest if event[0] == "train"]  # Lightning skips the fit.
            assert resumed.events == rest, f"from {where}:\n{resumed.events}\n{rest}"
            assert resumed.weight == unbroken.weight, where
    return unbroken
