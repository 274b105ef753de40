"""Samplers that people wrap, subclass, share, copy or change after the loader is built."""

import copy
import pickle
import random

import pytest
from torch.utils import data

import seekloader
from seekloader import DataLoader, StateError, Topology
from tests.samplers.custom.test_order_and_resume import SIZE, Counting
from tests.support.data import Rows, flat, global_steps, loaders_of, take, through_json

ROWS = range(12)


def native_epoch(epoch):
    sampler = seekloader.RandomSampler(ROWS, seed=0)
    sampler.set_epoch(epoch)
    return list(sampler)


class Forever:
    def __init__(self, numbered):
        self.sampler, self.numbered = seekloader.RandomSampler(ROWS, seed=0), numbered

    def __iter__(self):
        for lap in range(1000):
            if self.numbered:
                self.sampler.set_epoch(lap)
            yield from self.sampler


@pytest.mark.parametrize("numbered", [False, True])
def test_each_lap_over_a_wrapped_native_sampler_is_a_new_order(numbered):
    loader = DataLoader(ROWS, batch_size=12, sampler=Forever(numbered))
    laps = take(loader, 3)
    state = through_json(loader.state_dict())
    laps = [*laps, loader.indices_at(3), loader.indices_at(4)]
    assert len(set(map(tuple, laps))) == 5
    assert all(sorted(lap) == list(ROWS) for lap in laps)
    assert not numbered or laps == [native_epoch(lap) for lap in range(5)]
    resumed = loaders_of(2, ROWS, lambda: {"sampler": Forever(numbered)}, batch_size=6)
    for each in resumed:
        each.load_state_dict(state)
    assert global_steps(resumed, 2, flat) == laps[3:]


def test_a_wrapped_native_sampler_says_that_its_state_is_not_the_loaders():
    inner = DataLoader(ROWS, sampler=Forever(False)).sampler.sampler
    with pytest.raises(RuntimeError, match=r"loader\.state_dict"):
        inner.state_dict()
    with pytest.raises(RuntimeError, match=r"loader\.load_state_dict"):
        inner.load_state_dict(seekloader.RandomSampler(ROWS).state_dict())


class Odd(seekloader.RandomSampler):
    def __len__(self):
        return 6

    def __iter__(self):
        return (index for index in super().__iter__() if (index + self.epoch) % 2)


def test_a_native_samplers_subclass_keeps_its_own_iter():
    loaders = loaders_of(2, ROWS, lambda: {"sampler": Odd(ROWS, seed=0)})
    assert flat(global_steps(loaders)) == [index for index in native_epoch(0) if index % 2]
    begun = flat(global_steps(loaders, 2))
    resumed = DataLoader(ROWS, sampler=Odd(ROWS, seed=0))
    resumed.load_state_dict(loaders[0].state_dict())
    resumed.sampler.set_epoch(1)
    assert begun + flat(take(resumed)) == [index for index in native_epoch(1) if not index % 2]


def test_a_native_samplers_subclass_is_given_each_epoch():
    class Curriculum(seekloader.MixtureSampler):
        def set_epoch(self, epoch):
            super().set_epoch(epoch)
            self.set_weights([1 - epoch % 2, epoch % 2])

    both = data.ConcatDataset([range(6), range(6, 12)])
    loader = DataLoader(both, batch_size=2, sampler=Curriculum(both, [1, 1], 6))
    assert [sorted(flat(take(loader))) for _ in range(2)] == [list(part) for part in both.datasets]


class Offset:
    def __init__(self):
        self.sampler = data.DistributedSampler(ROWS, 1, 0)

    def set_epoch(self, epoch):
        self.sampler.set_epoch(100 + epoch)

    def __iter__(self):
        return iter(self.sampler)


def test_the_number_that_a_wrapper_passes_on_is_not_the_loaders_epoch():
    alone = Offset()
    alone.set_epoch(1)
    loader, resumed = (DataLoader(ROWS, batch_size=2, sampler=Offset()) for _ in range(2))
    loader.sampler.set_epoch(1)
    begun = take(loader, 2)
    resumed.load_state_dict(loader.state_dict())
    resumed.sampler.set_epoch(1)
    assert (resumed.epoch, resumed.position) == (1, 4)
    assert flat(begun + take(resumed)) == list(alone)


class DrawsToCount:
    order = None

    def __len__(self):
        self.order = self.order or random.sample(ROWS, 12)
        return 12

    def __iter__(self):
        return iter(self.order)


class DrawsInSetEpoch:
    def __init__(self):
        self.order = list(ROWS)

    def __len__(self):
        return 12

    def set_epoch(self, epoch):
        random.shuffle(self.order)

    def __iter__(self):
        return iter(self.order)


@pytest.mark.parametrize("kind", [DrawsToCount, DrawsInSetEpoch])
def test_draws_outside_iter_are_alike_on_ranks_that_seed_themselves(kind):
    loaders = loaders_of(2, ROWS, lambda: {"sampler": kind()}, seed=0)
    for rank, loader in enumerate(loaders):
        random.seed(rank)
        assert len(loader) == 6
        getattr(loader.sampler, "set_epoch", loader.set_epoch)(0)
    assert sorted(flat(global_steps(loaders))) == list(ROWS)


def test_verify_takes_nothing_from_a_one_shot_iterator():
    loader = DataLoader(Rows(70), batch_size=10, sampler=iter(range(70)))
    loader.verify()
    assert flat(take(loader)) == list(range(70))


@pytest.mark.parametrize("steps", [2, 5, 6])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_with_a_stateful_sampler_that_was_read_ahead(steps, duplicate):
    loader = DataLoader(Rows(SIZE), batch_size=4, sampler=Counting())
    take(loader, steps)
    loader.seek(*(0, 4 * steps) if steps < 6 else (1, 0))
    copied = duplicate(loader)
    unbroken = DataLoader(Rows(SIZE), batch_size=4, sampler=Counting())
    expected = (take(unbroken) + take(unbroken) + take(unbroken))[steps:]
    for each in (loader, copied):
        assert (take(each) + take(each) + take(each))[: len(expected)] == expected


def test_going_back_in_a_stateful_samplers_finished_epoch():
    loader = DataLoader(Rows(SIZE), batch_size=4, sampler=Counting())
    batches = take(loader)
    loader.seek(0, 8)
    assert take(loader) == batches[2:]


def test_a_copy_refuses_a_sampler_that_cannot_repeat_its_epoch():
    loader = DataLoader(ROWS, batch_size=2, sampler=DrawsInSetEpoch())
    loader.set_epoch(0)
    loader.skip(6)
    with pytest.raises(StateError, match="checksum"):
        take(copy.deepcopy(loader))


def test_the_batch_samplers_batch_size_may_change_between_passes():
    given = data.BatchSampler(seekloader.SequentialSampler(ROWS), 2, False)
    for loader in (DataLoader(ROWS, batch_size=2), DataLoader(ROWS, batch_sampler=given)):
        batches = take(loader)
        loader.batch_sampler.batch_size = 6
        assert len(loader) == 2
        batches += take(loader)
        assert list(map(len, batches)) == [2] * 6 + [6] * 2
        assert [loader.indices_at(step) for step in range(8)] == batches


def test_a_replaced_sampler_is_refused():
    inside, outside = DataLoader(ROWS), DataLoader(ROWS)
    inside.batch_sampler.sampler = [3, 2, 1]
    object.__setattr__(outside, "batch_sampler", [[3, 2, 1]])
    for loader in (inside, outside):
        with pytest.raises(ValueError, match="was replaced"):
            iter(loader)


def test_a_second_loader_does_not_silently_change_the_first():
    sampler = seekloader.SequentialSampler(ROWS)
    first = DataLoader(ROWS, sampler=sampler, topology=Topology(0, 2))
    second = DataLoader(ROWS, sampler=sampler, shard=False)
    assert flat(take(second)) == list(ROWS)
    with pytest.raises(ValueError, match="one for each loader"):
        iter(first)


def test_a_subset_may_change_between_epochs():
    loader = DataLoader(ROWS, sampler=seekloader.SubsetRandomSampler([1, 2]))
    assert sorted(flat(take(loader))) == [1, 2]
    loader.sampler.indices = [5, 6]
    assert sorted(flat(take(loader))) == [5, 6]
    loader.sampler.indices.append(7)
    assert sorted(flat(take(loader))) == [5, 6, 7]


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize(
    ("move", "first"),
    [(("seek", 0), 0), (("seek", 0, 4), 1), (("seek", 1), 6), (("set_epoch", 1), 6)],
)
def test_moving_away_from_a_stateful_samplers_restored_place(move, first, saved_again):
    unbroken, stopped, resumed, again = (
        DataLoader(Rows(SIZE), batch_size=4, sampler=Counting()) for _ in range(4)
    )
    expected = take(unbroken) + take(unbroken)
    take(stopped, 3)
    resumed.load_state_dict(stopped.state_dict())
    getattr(resumed, move[0])(*move[1:])
    again.load_state_dict(resumed.state_dict())
    assert take(again if saved_again else resumed) == expected[first : 6 if first < 6 else 12]


def test_a_data_source_may_be_replaced_between_epochs():
    loader = DataLoader(ROWS, shuffle=True)
    take(loader)
    loader.sampler.data_source = range(3)
    assert sorted(flat(take(loader))) == [0, 1, 2]


def test_a_wrapped_native_sampler_that_does_the_splitting_uses_the_loaders_ranks():
    loaders = loaders_of(2, ROWS, lambda: {"sampler": Forever(False)}, batch_size=6, shard=False)
    assert global_steps(loaders, 1) == [native_epoch(0)]


def test_a_distributed_wrapper_around_a_native_sampler_is_refused():
    class Splitting(data.DistributedSampler):
        def __init__(self, sampler):
            super().__init__(range(len(sampler)), 2, 0)
            self.sampler = sampler

    with pytest.raises(ValueError, match="split twice"):
        DataLoader(ROWS, sampler=Splitting(seekloader.RandomSampler(ROWS, topology=Topology(0, 2))))
