"""Samplers and datasets that shuffle in place, and samplers that overstate their length."""

import random
import threading
import warnings
from collections import defaultdict

import numpy as np
import pytest
import torch

from seekloader import DataLoader
from tests.support.data import Rows, flat, take, through_json

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")
SIZE = 12


class Table(Rows):
    def __init__(self):
        super().__init__(SIZE)
        self.rows, self.classes = list(range(SIZE)), defaultdict(list)
        for row in self.rows:
            self.classes[row % 3].append(row)

    def __getitem__(self, index):
        return self.rows[index]


class InPlace:
    def __init__(self, dataset):
        self.rows = list(range(SIZE))

    def __len__(self):
        return SIZE

    def __iter__(self):
        random.shuffle(self.rows)
        return iter(self.rows)


class Lazy(InPlace):
    def __iter__(self):
        yield from super().__iter__()


class InSetEpoch(InPlace):
    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self.rows)

    def __iter__(self):
        return iter(self.rows)


class Rebinds(InPlace):
    def __iter__(self):
        self.rows = torch.as_tensor(self.rows)[torch.randperm(SIZE)]
        return iter(self.rows.tolist())


class DataSource(InPlace):
    def __init__(self, dataset):
        self.data_source, self.generator = np.arange(SIZE), np.random.default_rng(0)

    def __iter__(self):
        self.generator.shuffle(self.data_source)
        return iter(self.data_source)


class TheDatasets(InPlace):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        for rows in self.dataset.classes.values():
            random.shuffle(rows)
            yield from rows


def in_a_closure(dataset):
    rows = list(range(SIZE))

    class Closure(InPlace):
        def __iter__(self):
            random.shuffle(rows)
            return iter(rows)

    return Closure(dataset)


def build(kind):
    dataset = Table()
    return DataLoader(dataset, 3, sampler=kind(dataset), seed=0)


KINDS = [InPlace, Lazy, InSetEpoch, Rebinds, DataSource, TheDatasets, in_a_closure]


@pytest.mark.parametrize("kind", KINDS)
def test_a_preview_shows_the_running_epoch_and_leaves_the_run_alone(kind):
    unbroken, loader = build(kind), build(kind)
    for epoch in range(2):
        expected = take(unbroken)
        assert take(loader.preview()) == expected
        for step, batch in enumerate(loader):
            assert batch.tolist() == expected[step]
            if step < 3 and kind is in_a_closure:  # Nothing has kept its order from before.
                assert sorted(flat(take(loader.preview()))) == list(range(SIZE))
            elif step < 3:
                assert take(loader.preview()) == expected
                assert epoch or loader.indices_at(step + 1) == expected[step + 1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_preview_right_after_a_resume_shows_the_restored_epoch(kind):
    loader, resumed = build(kind), build(kind)
    take(loader)
    first = take(batches := iter(loader), 2)
    resumed.load_state_dict(through_json(loader.state_dict()))
    rest = take(batches)
    assert take(resumed.preview()) == first + rest
    assert take(resumed) == rest


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: torch.utils.data.Subset(d, range(SIZE))])
def test_a_preview_does_not_have_the_dataset_shuffle_itself_under_the_run(wrap):
    class Shuffling(Table):
        def set_epoch(self, epoch):
            random.shuffle(self.rows)

    unbroken, loader = (DataLoader(wrap(Shuffling()), 3, seed=0) for _ in range(2))
    for _ in range(2):
        for batch, expected in zip(loader, take(unbroken), strict=True):
            assert batch.tolist() == expected
            assert sorted(flat(take(loader.preview()))) == list(range(SIZE))


class Overstates:
    def __init__(self, batched, copyable):
        self.batched, self.lock = batched, None if copyable else threading.Lock()

    def __len__(self):
        return 20

    def __iter__(self):
        rows = torch.randperm(9).tolist()
        yield from (rows[start : start + 3] for start in (0, 3, 6)) if self.batched else rows


@pytest.mark.parametrize("copyable", [True, False])
@pytest.mark.parametrize("batched", [True, False])
def test_a_sampler_that_overstates_its_length_resumes_for_as_many_epochs(batched, copyable):
    def run(state):
        sampler = Overstates(batched, copyable)
        arguments = {"batch_sampler": sampler} if batched else {"sampler": sampler, "batch_size": 3}
        loader = DataLoader(Rows(9), **arguments)
        if state is not None:
            loader.load_state_dict(through_json(state))
        for _ in range(loader.epoch, 3):
            for batch in loader:
                yield batch.tolist(), loader.state_dict()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*has a length of 20")
        unbroken = list(run(None))
        for cut, (_, state) in enumerate(unbroken, 1):
            assert [rows for rows, _ in run(state)] == [rows for rows, _ in unbroken[cut:]]


def test_an_epoch_whose_rest_makes_no_step_in_the_new_layout_is_shown_as_over():
    class Unsized:
        def __iter__(self):
            return iter(range(10))

    loader, resumed = (DataLoader(Rows(10), n, sampler=Unsized(), drop_last=True) for n in (2, 5))
    take(loader, 3)
    resumed.load_state_dict(loader.state_dict())
    assert (resumed.epoch, resumed.position) == (1, 0)
    assert flat(take(resumed)) == list(range(10))
