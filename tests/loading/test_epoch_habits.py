"""Loops that assign an epoch, or build dataset and loader anew for each one."""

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


def test_nor_does_what_it_assigns_as_it_is_closed_or_restored():
    class Restores(Stream):
        def __iter__(self):
            try:
                yield from super().__iter__()
            finally:
                self.epoch = 40

        def state_dict(self):
            return {"size": self.size}

        def load_state_dict(self, state):
            self.size, self.epoch = state["size"], 50

    loader = DataLoader(Restores(20), 2)
    loader.load_state_dict(DataLoader(Restores(40), 2).state_dict())
    assert [take(loader, 2)[0][0] for _ in range(3)] == [0, 1, 2]


class Turned(data.Sampler):
    def __init__(self, rows):
        self.size, self.turn = len(rows), 0

    def set_epoch(self, epoch):
        self.turn = epoch

    def __len__(self):
        return self.size

    def __iter__(self):
        return ((row + self.turn) % self.size for row in range(self.size))


class Counting(Turned):
    def __iter__(self):
        rows = list(super().__iter__())
        self.turn += 7
        return iter(rows)


class Saving(Counting):
    def state_dict(self):
        return {"turn": self.turn}

    def load_state_dict(self, state):
        self.turn = state["turn"]


SAMPLERS = [lambda rows: data.DistributedSampler(rows, 1, 0), Turned, Counting, Saving]


def assign(sampler, epoch):
    setattr(sampler, "turn" if isinstance(sampler, Turned) else "epoch", epoch)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("make", SAMPLERS)
def test_an_epoch_assigned_to_a_sampler_is_told_if_the_pass_is_another(make, batched):
    sampler = make(rows := Rows(8))
    given = {"batch_sampler": data.BatchSampler(sampler, 2, False)} if batched else {}
    loader = DataLoader(rows, **given or {"batch_size": 2, "sampler": sampler})
    assign(sampler, 3)
    assert len(loader) == 4
    with pytest.warns(DataWarning, match=r"is epoch 0.*set_epoch\(3\)"):
        take(loader)


@pytest.mark.parametrize("make", SAMPLERS)
def test_a_sampler_whose_epoch_agrees_or_moves_by_itself_is_no_cause_for_alarm(make):
    loader, resumed = (DataLoader(Rows(8), 2, sampler=make(Rows(8))) for _ in range(2))
    take(loader, 1)  # a peek
    for epoch in range(3):
        assign(loader.sampler, epoch)
        take(loader)
    assign(loader.sampler, 9)
    loader.sampler.set_epoch(5)
    batches = iter(loader)
    next(batches), next(batches)
    assign(resumed.sampler, 1)
    resumed.load_state_dict(loader.state_dict())
    assert flat(take(resumed)) == torch.cat(list(batches)).tolist()
    assert (resumed.epoch, take(resumed)) == (6, take(loader))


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
