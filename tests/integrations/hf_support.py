"""What the tests of Accelerate and of Trainer share."""

import gc
import io
import os
import random
import runpy
import sys
from collections import Counter
from contextlib import redirect_stdout
from functools import wraps
from pathlib import Path

import datasets
from torch.utils import data

import seekloader
from tests.support.data import Rows
from tests.support.ranks import run_apart, run_ranks


def launch(world_size, function, *args):
    """Call `function(*args)` on each rank. Accelerate's singletons stay out of the test process."""

    def on_cpu(rank=0):
        gc.freeze()  # Trainer collects garbage several times a run, over all that is imported.
        os.environ["ACCELERATE_USE_CPU"] = "true"
        return function(*args)

    return [run_apart(on_cpu)] if world_size == 1 else run_ranks(world_size, on_cpu, timeout=120)


def run_example(world_size, name, *arguments):
    """Run a script of examples/ on each rank, and return what rank 0 printed."""

    def run():
        sys.argv = [str(Path(__file__).parents[2] / "examples" / name), *map(str, arguments)]
        with redirect_stdout(io.StringIO()) as output:
            runpy.run_path(sys.argv[0], run_name="__main__")
        return output.getvalue()

    return launch(world_size, run)[0]


class Scenarios:
    """Decorates a test whose body runs on each of `world_size` ranks."""

    def __init__(self, world_size):
        self.world_size = world_size

    def __call__(self, test):
        @wraps(test)
        def launched(**fixtures):
            launch(self.world_size, lambda: test(**fixtures))

        return launched


LENGTHS = [1 + row * 7 % 12 for row in range(48)]

NATIVE = {
    "sequential": lambda rows: seekloader.SequentialSampler(rows),
    "random": lambda rows: seekloader.RandomSampler(rows),
    "subset": lambda rows: seekloader.SubsetRandomSampler(range(5, 43)),
    "weighted": lambda rows: seekloader.WeightedRandomSampler(LENGTHS, 42),
    "blocks": lambda rows: seekloader.BlockShuffleSampler(rows, 4, 2),
    "lengths": lambda rows: seekloader.LengthGroupedSampler(LENGTHS, 16, 8),
    "tokens": lambda rows: seekloader.TokenBudgetBatchSampler(LENGTHS, 36),
    "mixture": lambda rows: seekloader.MixtureSampler(
        data.ConcatDataset([Rows(40), Rows(8)]), [1, 1]
    ),
}


def native_samplers():
    """For each native sampler, a function from a batch size to a loader's arguments."""

    def arguments(make, batch_size):
        rows = Rows(48)
        sampler = make(rows)
        if type(sampler).__name__.endswith("BatchSampler"):
            return {"dataset": rows, "batch_sampler": sampler}
        return {"dataset": rows, "sampler": sampler, "batch_size": batch_size}

    return [lambda size, make=make: arguments(make, size) for make in NATIVE.values()]


class OwnShare(data.Sampler):
    """One rank's rows, shuffled by a generator that runs on through the epochs."""

    def __init__(self, size, rank, world_size):
        self.rows, self.random = list(range(rank, size, world_size)), random.Random(rank)
        self.left = []

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        self.left = self.left or self.random.sample(self.rows, len(self.rows))
        while self.left:
            yield self.left.pop()

    def state_dict(self):
        return {"left": list(self.left), "random": self.random.getstate()}

    def load_state_dict(self, state):
        self.left = list(state["left"])
        self.random.setstate(state["random"])


class Reshuffling(data.Sampler):
    """Batches of two. Each call of `set_epoch` draws a new order from its own generator."""

    def __init__(self, size):
        self.size, self.random = size, random.Random(0)
        self.set_epoch(0)

    def set_epoch(self, epoch):
        self.epoch, self.rows = epoch, self.random.sample(range(self.size), self.size)

    def __len__(self):
        return self.size // 2

    def __iter__(self):
        return (self.rows[start : start + 2] for start in range(0, self.size, 2))


def shuffled_stream(size):
    """A Hugging Face stream of four shards, with a shuffle buffer."""
    rows = list(range(size))
    table = datasets.Dataset.from_dict({"row": rows, "noise": rows, "labels": rows})
    return table.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=6)


def verdict(whole, resumed, rows, noise=False):
    """For the benchmarks: how a run's (row, noise) pairs differ from those of an unbroken one."""
    wanted, got = ([row for row, _ in pairs] for pairs in (whole, resumed))
    repeated, lost = Counter(got) - Counter(wanted), Counter(wanted) - Counter(got)
    faults = {"repeated": repeated.total(), "lost": lost.total()}
    if noise and got == wanted:
        faults["differ"] = sum(a != b for a, b in zip(whole, resumed, strict=True))
    found = [f"{count:,} of {rows:,} {name}" for name, count in faults.items() if count]
    return ", ".join(found) or ("exact" if got == wanted else "another order")
