"""The epoch rules of docs/guarantees.md, for native and custom samplers alike."""

import random
from itertools import islice

import pytest
import torch
from torch.utils import data

from seekloader import DataLoader, StateError
from tests.support.data import Rows, flat, take


class Rotating(data.Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 24

    def __iter__(self):
        return ((index + 5 * self.epoch) % 24 for index in range(24))


ARGUMENTS = {
    "native": lambda: {"shuffle": True},
    "workers": lambda: {"shuffle": True, "num_workers": 1, "persistent_workers": True},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(24), 1, 0)},
    "generator": lambda: {
        "sampler": data.RandomSampler(range(24), generator=torch.Generator().manual_seed(1))
    },
    "custom": lambda: {"sampler": Rotating()},
}


@pytest.fixture(params=ARGUMENTS)
def make(request):
    return lambda: DataLoader(Rows(24), batch_size=4, seed=0, **ARGUMENTS[request.param]())


@pytest.fixture
def epochs(make):
    loader = make()
    return [take(loader) for _ in range(4)]


def restored(make, epochs, steps):
    loader, resumed = make(), make()
    for _ in range(epochs):
        take(loader)
    batches = iter(loader)
    take(batches, steps)
    resumed.load_state_dict(loader.state_dict())
    return resumed


def setter(loader):
    return getattr(loader.sampler, "set_epoch", loader.set_epoch)


def test_each_pass_is_a_new_order_of_all_rows(epochs):
    assert len({tuple(flat(batches)) for batches in epochs}) == 4
    assert all(sorted(flat(batches)) == list(range(24)) for batches in epochs)


def test_the_cursor_rolls_over_with_the_last_batch(make):
    loader = make()
    places = [(loader.epoch, loader.position, loader.remaining, len(loader)) for _ in loader]
    assert places == [(0, 4 * n, 6 - n, 6) for n in range(1, 6)] + [(1, 0, 6, 6)]
    assert loader.last_batch[:2] == (0, 5)


def test_iter_waits_for_the_first_next(make, epochs):
    loader = make()
    batches = iter(loader)
    loader.load_state_dict(restored(make, 1, 2).state_dict())
    loader.set_epoch(1)
    assert take(batches) == epochs[1][2:]


def test_a_pass_left_early_leads_to_the_next_epoch(make):
    loader = make()
    take(loader, 2)
    assert (loader.epoch, loader.position, loader.remaining) == (1, 0, 6)
    assert (loader.state_dict()["epoch"], loader.state_dict()["position"]) == (0, 8)
    assert sorted(flat(take(loader))) == list(range(24))
    assert loader.last_batch[:2] == (1, 7)


def test_a_peek_does_not_count(make, epochs):
    loader = make()
    next(iter(loader))
    assert take(loader) == epochs[0]
    assert loader.last_batch.step == 5
    next(iter(loader))  # between epochs
    assert (loader.epoch, loader.position) == (1, 0)
    assert take(loader) == epochs[1]
    assert loader.last_batch.step == 11


def test_a_loop_that_takes_each_batch_from_a_new_pass_moves_on(make, epochs):
    loader = make()
    found = [take(loader, 1)[0] for _ in range(5)]
    assert found[:2] == [epochs[0][0]] * 2
    assert len(set(map(tuple, found))) == 4
    assert loader.last_batch[:2] == (3, 3)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(("epoch", "steps"), [(0, 0), (1, 0), (1, 2), (1, 5)])
def test_a_state_does_not_count_a_peek(make, epochs, epoch, steps, named):
    loader, resumed = restored(make, epoch, steps), make()
    if named:
        loader.set_epoch(epoch)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed) == epochs[epoch][steps:]
    assert take(resumed) == epochs[epoch + 1]


@pytest.mark.parametrize("seed", range(8))
def test_the_epoch_is_always_that_of_the_next_batch(make, seed):
    loader, choose = make(), random.Random(seed)
    for _ in range(8):
        if choose.random() < 0.3:
            loader.set_epoch(choose.randrange(4))
        said, batches = loader.epoch, iter(loader)
        for _ in islice(batches, choose.choice([1, 1, 2, 3, 6, 7])):
            assert loader.last_batch.epoch == said
            said = loader.epoch
        del batches


@pytest.mark.parametrize("steps", [2, 5])
@pytest.mark.parametrize("name_epoch", [False, True])
def test_a_peek_after_a_restore_does_not_count(make, epochs, steps, name_epoch):
    loader = restored(make, 1, steps)
    next(iter(loader))
    assert loader.epoch == 1
    if name_epoch:
        loader.set_epoch(1)
    assert take(loader) == epochs[1][steps:]
    assert take(loader) == epochs[2]


def test_a_frameworks_single_batch_is_no_peek(make, epochs):
    loader = restored(make, 0, 5)
    loader.set_epoch(0)
    take(loader, 1)
    loader.set_epoch(1)
    assert take(loader) == epochs[1]
    assert loader.last_batch.step == 11


def test_set_epoch_picks_the_next_pass(make, epochs):
    loader = make()
    for epoch in (2, 2, 0, 3, 1):
        setter(loader)(epoch)
        assert take(loader) == epochs[epoch]
    take(loader, 3)
    setter(loader)(2)
    assert take(loader) == epochs[2]


@pytest.mark.parametrize("named", [0, 3])
def test_set_epoch_does_not_end_a_running_pass(make, epochs, named):
    loader, seen = make(), []
    for batch in loader:
        seen.append(batch.tolist())
        loader.set_epoch(named)
    assert seen == epochs[0]
    assert take(loader) == epochs[named]


def test_set_epoch_after_a_restore(make, epochs):
    loader = restored(make, 2, 3)
    state = loader.state_dict()
    with pytest.raises(StateError, match=r"set_epoch\(1\).*epoch 2.*loader.epochs\(n\)"):
        setter(loader)(1)
    assert loader.state_dict() == state
    setter(loader)(2)
    assert take(loader) == epochs[2][3:]
    loader.load_state_dict(state)
    setter(loader)(3)
    assert take(loader) == epochs[3]


@pytest.mark.parametrize("saved", [(0, 6), (1, 0)], ids=["inside the loop", "after it"])
def test_a_state_saved_on_the_last_step(make, epochs, saved):
    assert take(restored(make, *saved)) == epochs[1]
    loader = restored(make, *saved)
    setter(loader)(1)
    assert take(loader) == epochs[1]
    loader = restored(make, *saved)
    setter(loader)(0)
    assert (loader.remaining, take(loader)) == (0, [])
    setter(loader)(1)
    assert take(loader) == epochs[1]


def test_a_rest_too_short_for_a_step_is_not_an_empty_pass():
    loader = DataLoader(Rows(20), batch_size=2, drop_last=True)
    take(loader, 8)
    resumed = DataLoader(Rows(20), batch_size=8, drop_last=True)
    resumed.load_state_dict(loader.state_dict())
    assert resumed.epoch == 1
    assert flat(take(resumed)) == list(range(16))
    assert (resumed.epoch, resumed.indices_at(8)) == (2, list(range(8)))


def test_seek_and_skip(make, epochs):
    loader, seen = make(), []
    loader.seek(1, 4)
    for batch in loader:
        seen.append(batch.tolist())
        if len(seen) == 2:
            loader.skip(8)
    assert seen == [*epochs[1][1:3], epochs[1][5]]
    loader.skip(24 + 20)
    assert take(loader) == epochs[3][5:]
    loader.seek(0)
    assert take(loader) == epochs[0]
    expected = [*seen, epochs[3][5], *epochs[0], epochs[1][0]]
    assert [loader.indices_at(step) for step in range(11)] == expected


def test_a_skip_past_the_end_ends_the_pass(make, epochs):
    loader, seen = make(), []
    for batch in loader:
        seen.append(batch.tolist())
        loader.skip(24)
    assert seen == epochs[0][:1]
    assert take(loader) == epochs[1][1:]


def test_going_back_inside_the_loop(make, epochs):
    loader, seen = make(), []
    for batch in loader:
        seen.append(batch.tolist())
        if len(seen) == 2:
            state = loader.state_dict()
        if len(seen) == 4:
            loader.load_state_dict(state)
    assert seen == epochs[0][:4] + epochs[0][2:]


def test_two_passes_at_once_are_refused(make):
    loader = make()
    with pytest.raises(RuntimeError, match="second loader"):
        list(zip(loader, loader, strict=True))


class KnowsEpoch(Rows):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_the_epoch_reaches_everything_beneath(workers, persistent):
    class Pairs:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            return iter(data.BatchSampler(self.sampler, 2, False))

    inner, dataset = Rotating(), KnowsEpoch(24)
    loader = DataLoader(
        data.ConcatDataset([data.Subset(dataset, range(24))]),
        batch_sampler=Pairs(inner),
        num_workers=workers,
        persistent_workers=persistent,
    )
    loader.set_epoch(4)
    for epoch in (4, 5):
        assert set(flat(take(loader))) == {epoch}
        assert inner.epoch == dataset.epoch == epoch


def test_a_dataset_that_grows_between_epochs():
    dataset = Rows(4)
    loader = DataLoader(dataset, batch_size=2, shuffle=True)
    take(loader)
    dataset.size = 8
    assert len(loader) == 4
    assert sorted(flat(take(loader))) == list(range(8))
    with pytest.raises(ValueError, match="older than the oldest record"):
        loader.indices_at(0)
