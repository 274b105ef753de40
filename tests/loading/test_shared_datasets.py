"""A dataset's epoch and generators, when more than one pass, loader or run has a hand in them."""

import copy
import pickle
import random
import threading

import pytest
import torch
from torch.utils import data

from seekloader import DataLoader, DataWarning, StateError
from seekloader.loading import seeds
from seekloader.samplers.stored_epoch import stored_epoch
from tests.support.data import Rows, flat, take
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")


class Dated(Rows):
    def __init__(self, size, first=0):
        super().__init__(size)
        self.now = first

    def set_epoch(self, epoch):
        self.now = epoch

    def __getitem__(self, index):
        return self.now


def test_an_epoch_is_found_where_set_epoch_stores_it_and_nowhere_else():
    class Busy(Dated):
        def set_epoch(self, epoch):
            self.offset = 7
            self.seed = self.size + epoch
            self.later = epoch + 1
            super().set_epoch(epoch)

    class Converts:
        def set_epoch(self, number):
            self.passes = 0
            self._at = int(number)

    for owner in (Busy(4), Converts()):
        owner.set_epoch(5)
        assert stored_epoch(owner) == 5
    assert stored_epoch(Rows(4)) is None


@pytest.mark.parametrize("named", [None, 0, 10])
@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: data.Subset(rows, range(3))])
def test_a_preview_or_another_loader_inside_the_loop_leaves_the_datasets_epoch(named, wrap):
    dataset = Dated(3)
    loader, other = DataLoader(wrap(dataset)), DataLoader(wrap(dataset))
    if named is not None:
        dataset.set_epoch(named)
    for epoch in range(named or 0, (named or 0) + 3):
        for batch in loader:
            assert batch.item() == epoch
            if loader.position:
                assert flat(take(loader.preview())) == [epoch] * 3
            take(other)


@pytest.mark.parametrize("when", ["built with", "before", "after", "each", "twice each"])
@pytest.mark.parametrize("cut", [1, 2, 3, 4, 5])
def test_a_resume_counts_on_from_the_epoch_that_the_dataset_was_given(when, cut):
    def run(state):
        dataset = Dated(2, 1 if when == "built with" else 0)
        loader = DataLoader(dataset)
        if when == "before":
            dataset.set_epoch(10)
        if state is not None:
            loader.load_state_dict(state)
        if when == "after" and (state is None or state["step"] > 2):
            dataset.set_epoch(10)  # Right after one pass, this would be a loop that names each.
        for epoch in range(loader.epoch, 3):
            if "each" in when:
                dataset.set_epoch(10 * (epoch // 2 if "twice" in when else epoch))
            for batch in loader:
                yield batch.item(), loader.state_dict()

    unbroken = list(run(None))
    assert [row for row, _ in run(unbroken[cut - 1][1])] == [row for row, _ in unbroken[cut:]]


def test_a_damaged_record_of_the_datasets_epoch_is_refused():
    loader = DataLoader(Dated(2, 4))
    take(loader)
    state = loader.state_dict()
    with pytest.raises(StateError, match="dataset's epoch"):
        loader.load_state_dict({**state, "history": state["history"].replace("[4,4]", '["4"]')})


def test_an_epoch_that_cannot_be_counted_on_from_is_left_as_it_is():
    loader = DataLoader(Dated(1), collate_fn=list)
    for epoch in (0.5, "warm-up", -1, 3):
        loader.dataset.set_epoch(epoch)
        assert list(loader) == [[epoch]]
        loader.load_state_dict(loader.state_dict())


def test_a_preview_starts_a_stream_that_keeps_its_place_in_an_attribute_over():
    class Counting(data.IterableDataset):
        done = passes = 0

        def __iter__(self):
            self.passes += 1
            while self.done < 12:
                self.done += 1
                yield 100 * self.passes + self.done
            self.done = 0

    loader = DataLoader(Counting(), 2)
    for _ in range(3):
        first = take(batches := iter(loader), 2)
        assert take(loader.preview()) == first + take(batches)


def test_a_get_iterator_that_is_a_generator_is_told_only_if_it_goes_its_own_way():
    class Doubles(DataLoader):
        def _get_iterator(self):
            yield from (2 * batch for batch in super()._get_iterator())

    class Bypasses(DataLoader):
        def _get_iterator(self):
            yield from self.dataset

    assert take(Doubles(range(4), 2)) == [[0, 2], [4, 6]]
    with pytest.warns(DataWarning, match="does not call super"):
        assert list(Bypasses(range(3))) == [0, 1, 2]


def test_a_new_loader_for_each_random_batch_is_told():
    rows = Rows(14)
    for _ in range(3):
        next(iter(DataLoader(rows, 2, shuffle=True)))
    with pytest.warns(DataWarning, match="same order"):
        next(iter(DataLoader(rows, 2, shuffle=True)))


def test_a_copy_of_a_loader_counts_on_like_the_original():
    loader = DataLoader(Dated(1), shuffle=True)
    loader.dataset.set_epoch(10)
    take(loader)
    for twin in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader)), loader):
        assert take(twin) == [[11]]


def test_a_preview_leaves_the_datasets_own_generator():
    class Augmented(Rows):
        def __init__(self):
            super().__init__(4)
            self.generator = random.Random(1)

        def __getitem__(self, index):
            return self.generator.random()

    loader, seen = DataLoader(Augmented()), []
    for batch in loader:
        seen.append(batch.tolist())
        assert len(set(flat(take(loader.preview())))) == 4
    assert seen == take(DataLoader(Augmented()))


def test_loaders_that_shuffle_alike_are_told_though_their_datasets_are_other_objects():
    def build(dataset):
        return DataLoader(dataset, 2, shuffle=True)

    with pytest.warns(DataWarning, match="same order"):
        list(zip(build(Rows(14)), build(Rows(14)), strict=True))
    x, rows = torch.arange(14), Rows(30)
    for make in (lambda: data.TensorDataset(x), lambda: data.Subset(rows, list(range(14)))):
        list(build(make()))
        with pytest.warns(DataWarning, match="same order"):
            list(build(make()))
    take(build(data.Subset(rows, list(range(14, 28)))))  # another fold
    for _ in build(Rows(14)):
        take(build(Rows(14)))  # a validation inside the loop


class Files(data.IterableDataset):
    def __init__(self, size, draws=False):
        self.size, self.draws, self.lock = size, draws, threading.Lock()

    def __iter__(self):
        yield from random.sample(range(self.size), self.size) if self.draws else range(self.size)


@pytest.mark.parametrize("arguments", [{}, {"rng": "sample"}, {"num_workers": 1}])
def test_a_sweep_over_manual_seed_is_told_of_a_stream_that_shuffles(arguments):
    torch.manual_seed(3)
    take(DataLoader(Files(8), 2, **arguments))
    take(DataLoader(Files(8, draws=True), 2, seed="torch", **arguments))
    with pytest.warns(DataWarning, match=r"manual_seed\(3\)"):
        take(DataLoader(Files(8, draws=True), 2, **arguments))


def _padded(rank):
    loader = DataLoader(Files(4 if rank else 12), 2, shard=False)
    if not rank:
        return take(loader)
    with pytest.warns(DataWarning, match="padding"):
        return flat(take(loader))


def test_a_stream_that_cannot_be_copied_deeply_pads_with_all_its_rows():
    assert run_ranks(2, _padded)[1] == [0, 1, 2, 3, 2, 3, 0, 1, 2, 3, 0, 1]


def _unequal(rank):
    seeds.PATIENCE = 0.1
    torch.manual_seed(rank)
    return DataLoader(Rows(8 + rank), 2, shuffle=True, seed="torch").seed


def test_ranks_with_datasets_of_other_lengths_do_not_wait_for_a_seed_for_ever():
    first, second = run_ranks(2, _unequal, timeout=60)
    assert first == second
