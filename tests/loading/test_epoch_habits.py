"""Loops that assign a dataset's epoch, or build dataset and loader anew for each one."""

import copy
import multiprocessing
import pickle
import time

import pytest
import torch
from torch.utils import data

from seekloader import DataLoader, DataWarning
from tests.support.data import Rows, flat, take

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")
NAMED = [0, 0, 1, 1, 7]
PERSISTENT = {"num_workers": 1, "persistent_workers": True}


class Plain(Rows):
    epoch = 0

    def __getitem__(self, index):
        return self.epoch


class Listening(Plain):
    def set_epoch(self, epoch):
        self.epoch = epoch


class Shared(Plain):
    """The usual way to reach persistent workers."""

    def __init__(self, size):
        super().__init__(size)
        self.value = multiprocessing.RawValue("i")

    epoch = property(lambda self: self.value.value, lambda self, n: setattr(self.value, "value", n))


class Stream(data.IterableDataset):
    def __init__(self, size):
        self.size, self.epoch = size, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([self.epoch] * self.size)


def seen(kind, dataset, pause=0, **arguments):
    loader, epochs = kind(dataset, 2, **arguments), []
    for epoch in NAMED:
        dataset.epoch = epoch
        epochs += set(flat(take(loader)))
        time.sleep(pause)
    return epochs


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Plain, Listening, Stream])
def test_an_assigned_epoch_stands_as_in_torch(kind, workers):
    expected = seen(data.DataLoader, kind(4), num_workers=0)
    assert seen(DataLoader, kind(4), num_workers=workers) == expected == NAMED


@pytest.mark.parametrize("kind", [Plain, Listening, Stream, Shared])
def test_persistent_workers_know_an_assigned_epoch_at_least_as_well_as_torchs(kind):
    assert seen(data.DataLoader, kind(4), **PERSISTENT) == (NAMED if kind is Shared else [0] * 5)
    expected = [0] * 5 if kind is Plain else NAMED
    assert seen(DataLoader, kind(4), 0.05 * (kind is Shared), **PERSISTENT) == expected


@pytest.mark.parametrize("kind", [Listening, Stream])
def test_a_resume_counts_on_from_an_assigned_epoch(kind):
    loader, resumed = DataLoader(kind(4), 2), DataLoader(kind(4), 2)
    loader.dataset.epoch = 10
    take(loader, 1)
    resumed.load_state_dict(loader.state_dict())
    assert flat(take(resumed) + take(resumed)) == [10] * 2 + [11] * 4
    for twin in (copy.copy(loader.dataset), pickle.loads(pickle.dumps(loader.dataset))):
        assert vars(twin) == {"size": 4, "epoch": 10}


def test_what_a_dataset_assigns_itself_while_it_is_read_names_no_epoch():
    class Counts(Stream):
        def __iter__(self):
            self.epoch += 5
            return super().__iter__()

    loader = DataLoader(Counts(2), 2)
    assert [take(loader)[0][0] for _ in range(3)] == [5, 6, 7]


@pytest.mark.parametrize(
    ("make", "untold"),
    [
        (lambda: Rows(12), 3),
        (lambda: [*"abcdefghijkl"], 2),
        (lambda: data.TensorDataset(torch.eye(12)), 2),
    ],
)
def test_a_loop_that_rebuilds_dataset_and_loader_is_told(make, untold):
    for _ in range(untold):
        list(DataLoader(make(), 3, shuffle=True))
    with pytest.warns(DataWarning, match=r"same order.*set_epoch"):
        list(DataLoader(make(), 3, shuffle=True))


def test_loops_that_rebuild_both_and_are_sound_are_not_told():
    for number in range(5):
        named = DataLoader(Rows(12), 3, shuffle=True)
        named.set_epoch(number)
        chunk = data.TensorDataset(torch.arange(12) + 100 * number)
        trial = DataLoader(Rows(12), 3, shuffle=True)
        for loader in (named, DataLoader(chunk, 3, shuffle=True), trial, trial):
            list(loader)
