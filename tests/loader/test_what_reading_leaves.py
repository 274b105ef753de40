"""Datasets and samplers whose reads leave something behind: against torch, and over a resume."""

import copy
import random
from collections import deque
from itertools import count, islice

import numpy as np
import pytest
from torch.utils import data

from seekloader import DataLoader, StateError
from tests.support.data import Rows, take, through_json

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")


def in_torch(dataset, steps=None, top=None, **arguments):
    loader, batches = data.DataLoader(dataset, 2, **arguments), []
    for epoch in range(3):
        if top:
            top(dataset, epoch)
        batches += [batch.tolist() for batch in islice(loader, steps)]
    return batches


def run(dataset, steps=None, top=None, state=None, **arguments):
    """Each batch with the state after it. An epoch is left after `steps`."""
    loader = DataLoader(dataset, 2, seed=0, **arguments)
    if state is not None:
        loader.load_state_dict(state)
    found = []
    for epoch in loader.epochs(3):
        if top:
            top(dataset, epoch)
        for batch in loader:
            found.append([batch.tolist(), through_json(loader.state_dict())])
            if steps and loader.position == 2 * steps:
                break
        found[-1][1] = through_json(loader.state_dict())
    return found


def batches_of(found):
    return [batch for batch, _ in found]


def assert_resumes(go):
    unbroken = go(None)
    for cut, (_, state) in enumerate(unbroken[:-1], 1):
        assert batches_of(go(state)) == batches_of(unbroken[cut:]), cut


class Owner(Rows):
    def __init__(self):
        super().__init__(6)
        self.generator, self.reads, self.left = np.random.default_rng(0), 0, list(range(18))


class CountsReads(Owner):
    def __getitem__(self, index):
        self.generator.random()
        self.reads += 1
        return self.reads


class UsesUp(Owner):
    def __getitem__(self, index):
        self.generator.random()
        return self.left.pop()


@pytest.mark.parametrize("kind", [CountsReads, UsesUp])
def test_a_batch_that_is_read_again_counts_once(kind):
    assert batches_of(run(kind())) == in_torch(kind())


class SplitsLazily(Owner):
    split = None

    def __getitem__(self, index):
        if self.split is None:
            self.split = self.generator.permutation(100)
        return int(self.split[index])


class SplitsByAChild(SplitsLazily):
    def __getitem__(self, index):
        if self.split is None:
            self.split = self.generator.spawn(1)[0].permutation(100)
        return int(self.split[index])


class CopiesItsGenerator(Owner):
    def __getitem__(self, index):
        return int(copy.deepcopy(self.generator).permutation(100)[index])


def splits_in_a_later_batch():
    return data.ConcatDataset([Rows(6), SplitsLazily()])


@pytest.mark.parametrize("build", [CopiesItsGenerator, SplitsByAChild, splits_in_a_later_batch])
def test_a_fixed_split_is_torchs_in_every_worker_and_run(build):
    assert batches_of(run(build(), num_workers=2)) == in_torch(build())
    assert_resumes(lambda state: run(build(), state=state))


def test_noise_that_begins_in_a_later_batch_is_seeded():
    class Noisy(Owner):
        def __getitem__(self, index):
            return self.generator.random() if index > 1 else 0.0

    batches = batches_of(run(Noisy()))
    assert len({value for batch in batches for value in batch}) == 1 + 3 * 4
    assert batches_of(run(Noisy(), num_workers=2)) == batches
    assert_resumes(lambda state: run(Noisy(), state=state))


class InClass(Rows):
    def __init__(self):
        super().__init__(6)
        self.set_epoch(0)

    @classmethod
    def set_epoch(cls, epoch):
        cls.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


class Part(Rows):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch


class ManyParts(Rows):
    def __init__(self):
        super().__init__(6)
        self.parts = [Part(1) for _ in range(40)]

    def set_epoch(self, epoch):
        for part in self.parts:
            part.set_epoch(epoch)

    def __getitem__(self, index):
        return self.parts[7 * index].epoch


class Schedule(Rows):
    def __init__(self):
        super().__init__(6)
        self.rate = 0.5

    def set_epoch(self, epoch):
        self.rate = 0.5 / (epoch + 1)

    def __getitem__(self, index):
        return self.rate


@pytest.mark.parametrize("kind", [InClass, ManyParts, Schedule])
@pytest.mark.parametrize("numbers", [(0, 1, 2), (5, 6, 7), (0, 0, 1)])
def test_the_loops_epoch_stands_wherever_the_dataset_keeps_it(kind, numbers):
    def top(dataset, epoch):
        dataset.set_epoch(numbers[epoch])

    assert batches_of(run(kind(), top=top)) == in_torch(kind(), top=top)
    assert_resumes(lambda state: run(kind(), top=top, state=state))


def test_persistent_workers_follow_in_all_of_many_parts():
    def top(dataset, epoch):
        dataset.set_epoch(epoch + 5)

    found = run(ManyParts(), top=top, num_workers=1, persistent_workers=True)
    assert batches_of(found) == in_torch(ManyParts(), top=top)


def test_an_order_that_only_set_epoch_makes_is_checked_at_a_resume():
    class Redrawn(Rows):
        def __init__(self):
            super().__init__(6)
            self.generator = np.random.default_rng(0)

        def set_epoch(self, epoch):
            self.epoch, self.order = epoch, self.generator.permutation(6)

        def __getitem__(self, index):
            return int(self.order[index])

    top = Redrawn.set_epoch
    with pytest.raises(StateError, match="another order"):
        run(Redrawn(), top=top, state=run(Redrawn(), top=top)[0][1])


class Queued(data.IterableDataset):
    def __init__(self):
        self.queue = deque(range(60))

    def __iter__(self):
        while self.queue:
            yield self.queue.popleft()


class Buffered(data.IterableDataset):
    def __init__(self):
        self.place, self.buffer = {"document": 0}, []

    def __iter__(self):
        while True:
            if not self.buffer:
                self.place["document"] += 1
                self.buffer = [10 * self.place["document"] + piece for piece in range(3)]
            yield self.buffer.pop(0)


class Drawing(data.IterableDataset):
    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        while True:
            yield self.generator.randrange(1000)


@pytest.mark.parametrize("kind", [Queued, Buffered, Drawing])
def test_a_break_loses_no_rows_of_a_stream_with_containers_or_generators(kind):
    assert batches_of(run(kind(), steps=3)) == in_torch(kind(), steps=3)
    assert_resumes(lambda state: run(kind(), steps=3, state=state))


class Returns(data.IterableDataset):
    def __init__(self):
        self.rows = count()

    def __iter__(self):
        return self.rows


class ChangesInPlace(data.IterableDataset):
    def __init__(self):
        self.rows, self.given = ([row] for row in count()), 0

    def __iter__(self):
        for row in self.rows:
            self.given += 1
            row[0] += 100 * self.given
            yield row[0]


class Cycles(data.IterableDataset):
    def __init__(self):
        self.rows = iter(range(7))

    def __iter__(self):
        while True:
            if (row := next(self.rows, None)) is None:
                self.rows = iter(range(7))
            else:
                yield row


class LongList(data.IterableDataset):
    def __init__(self, size=5000):
        self.rows = list(range(size))

    def __iter__(self):
        while self.rows:
            yield self.rows.pop(len(self.rows) // 2)


class StartsOver(Returns):
    def __iter__(self):
        self.rows = iter(range(20))
        yield from self.rows


@pytest.mark.parametrize(
    "build", [Returns, ChangesInPlace, Cycles, LongList, lambda: LongList(4104), StartsOver]
)
def test_a_break_loses_no_rows_of_a_held_iterator_or_a_long_list(build):
    assert batches_of(run(build(), steps=3)) == in_torch(build(), steps=3)
    assert_resumes(lambda state: run(build(), steps=3, state=state))


class Delegates(Returns):
    def __iter__(self):
        yield from self.rows


class TakesNine(Returns):
    def __iter__(self):
        return islice(self.rows, 9)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("kind", [Delegates, TakesNine, Cycles, LongList, StartsOver])
def test_passes_of_any_length_over_them_are_torchs(kind, size):
    ours, torchs = DataLoader(kind(), size, seed=0), data.DataLoader(kind(), size)
    for steps in (2, 12, 3, 2, 7, 30, 2):
        assert take(ours, steps) == take(torchs, steps)


class MakesItLate(data.IterableDataset):
    rows = None

    def __iter__(self):
        self.rows = self.rows or count()
        return self.rows


class CountsInside(Returns):
    def __init__(self):
        self.rows, self.place = self.read(), 0

    def read(self):
        while True:
            self.place += 1
            yield self.place


@pytest.mark.parametrize("kind", [MakesItLate, CountsInside])
def test_rows_that_cannot_be_put_back_into_an_iterator_raise(kind):
    with pytest.raises(StateError, match="cannot be put back"):
        run(kind(), steps=3)


def test_what_the_loop_adds_to_a_queue_stays():
    def top(dataset, epoch):
        dataset.queue.appendleft(100 + epoch)

    assert [batch[0] for batch in batches_of(run(Queued(), 3, top))[::3]] == [100, 101, 102]


def test_a_stream_that_reads_on_in_an_iterator_resumes_between_epochs():
    class Slices(Returns):
        def __iter__(self):
            return islice(self.rows, 6)

    assert batches_of(run(Slices())) == in_torch(Slices())
    assert_resumes(lambda state: run(Slices(), state=state))


def test_a_sampler_goes_on_after_a_resume_one_step_before_a_break():
    class Endless(data.Sampler):
        place = 0

        def __iter__(self):
            while True:
                self.place += 1
                yield self.place

    assert_resumes(lambda state: run(range(100), steps=3, state=state, sampler=Endless()))
