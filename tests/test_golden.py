"""Orders, noise and states of released versions. These values may be added to, never changed."""

import json
import random
from pathlib import Path

import pytest
import torch
from torch.utils import data

from seekloader import DataLoader, RandomSampler, SubsetRandomSampler, Topology
from tests.support.data import Noisy, Resuming, Rows, take


class Shuffling:
    def __iter__(self):
        return iter(sorted(range(20), key=lambda _: random.random()))


def generator():
    return torch.Generator().manual_seed(3)


LOADERS = {
    "sequential": lambda: (Rows(20), {}),
    "shuffle 20": lambda: (Rows(20), {"shuffle": True}),
    "shuffle 4096": lambda: (Rows(4096), {"shuffle": True, "seed": 1}),
    "shuffle 4097": lambda: (Rows(4097), {"shuffle": True, "seed": -1}),
    "shuffle 10**12": lambda: (Rows(10**12), {"shuffle": True, "seed": 2**64 - 1}),
    "replacement": lambda: (Rows(20), {"sampler": RandomSampler(range(20), True, 30, seed=2)}),
    "laps": lambda: (Rows(5), {"sampler": RandomSampler(range(5), num_samples=23)}),
    "subset": lambda: (Rows(60), {"sampler": SubsetRandomSampler(range(0, 60, 3))}),
    "distributed": lambda: (Rows(20), {"sampler": data.DistributedSampler(range(20), 2, 1)}),
    "generator": lambda: (
        Rows(20),
        {"sampler": data.RandomSampler(range(20), False, 20, generator())},
    ),
    "replay": lambda: (Rows(20), {"sampler": Shuffling()}),
    "sampler state": lambda: (Rows(20), {"sampler": Resuming()}),
    "batch noise": lambda: (Noisy(20), {"shuffle": True}),
    "sample noise": lambda: (Noisy(20), {"shuffle": True, "rng": "sample"}),
}
GOLDEN = json.loads((Path(__file__).parent / "golden" / "version_1.json").read_text())


def make(name, **asks):
    dataset, arguments = LOADERS[name]()
    return DataLoader(dataset, batch_size=2, topology=Topology(1, 2), **asks | arguments)


def first_steps(loader):
    """Two steps of the first epoch, and two of the second."""
    return take(loader, 2) + take(loader, 2)


def assert_same(found, golden):
    # A Gaussian draw goes through the platform's logarithm.
    found, golden = (torch.tensor(rows, dtype=torch.float64) for rows in (found, golden))
    torch.testing.assert_close(found, golden, rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", LOADERS)
def test_a_fresh_run_has_the_released_order(name):
    loader = make(name, seed=GOLDEN[name]["state"]["seed"], split="stride")
    assert_same(first_steps(loader), GOLDEN[name]["before"])


@pytest.mark.parametrize("name", LOADERS)
def test_a_released_state_goes_on_in_the_same_order(name):
    loader = make(name)
    loader.load_state_dict(GOLDEN[name]["state"])
    assert_same(first_steps(loader), GOLDEN[name]["after"])
    assert loader.last_batch[:2] == (2, 7)
