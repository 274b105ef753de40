"""Datasets and loops that many tests share."""

import json
import random
from itertools import islice, zip_longest

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler

from seekloader import DataLoader, Driver, Topology


class Rows(Dataset):
    """Each row is its own index."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index


class Noisy(Rows):
    """Each row is its index and a draw from each of the three global generators."""

    def __getitem__(self, index):
        noise = [random.random(), np.random.standard_normal(), torch.rand(()).item()]
        return torch.tensor([index, *noise], dtype=torch.float64)


class Counting(Rows):
    """A map-style dataset whose rows depend on its state."""

    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return 100 * self.reads + index

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


class Countdown(Sampler):
    """A custom sampler: the rows backwards."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(range(self.size - 1, -1, -1))


class Resuming:
    """A custom sampler with a state."""

    given = 0

    def __len__(self):
        return 20

    def __iter__(self):
        while self.given < 20:
            self.given += 1
            yield 20 - self.given
        self.given = 0

    def state_dict(self):
        return {"given": self.given, "other": (b"\x00", {1: torch.ones(2)})}

    def load_state_dict(self, state):
        self.given = state["given"]


def trained(*loaders):
    """A pass that is dropped after one batch would otherwise be taken for a look at the data."""
    for loader in loaders:
        if isinstance(loader, DataLoader):
            Driver(loader).mark_trained()


def take(loader, steps=None):
    """The next `steps` batches of one pass, or all of them, as lists. One batch is a look."""
    return [batch.tolist() for batch in islice(loader, steps)]


def train(loader, steps=None):
    """Like `take`, but a single batch counts too."""
    batches = take(loader, steps)
    if batches:
        trained(loader)
    return batches


def flat(batches):
    return [row for batch in batches for row in batch]


def through_json(state):
    return json.loads(json.dumps(state))


def interleave(parts):
    """Undo strided dealing: the ranks' batches of one step, as the global batch."""
    return [row for turn in zip_longest(*parts) for row in turn if row is not None]


def loaders_of(world_size, dataset, make_arguments=dict, **arguments):
    """One loader for each rank, all in this process."""
    return [
        DataLoader(dataset, topology=Topology(rank, world_size), **make_arguments(), **arguments)
        for rank in range(world_size)
    ]


def global_steps(loaders, steps=None, join=interleave):
    """Run the ranks' loaders side by side for one pass. Returns each step's rows, less padding."""
    iterators, found = [iter(loader) for loader in loaders], []
    while steps is None or len(found) < steps:
        parts = []
        for loader, iterator in zip(loaders, iterators, strict=True):
            if (batch := next(iterator, None)) is not None:
                parts.append(batch.tolist()[: len(batch) - loader.last_batch.padding])
        if not parts:
            break
        found.append(join(parts))
        trained(*loaders)
    return found
