"""Looks at the data, extra passes and epochs that are left early, with every kind of sampler."""

import itertools
import random
from itertools import islice

import pytest
import torch
from torch.utils import data

import seekloader
from seekloader import DataLoader
from seekloader.ranks.topology import ALONE
from tests.samplers.custom import test_in_place as in_place
from tests.samplers.custom import test_same_as_torch as common
from tests.samplers.custom import test_sampler_epochs as by_epoch
from tests.support.data import Rows, flat, interleave, take, through_json
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")

SIZE, BATCH, EPOCHS = 12, 2, 3


class KeepsPlace(common.Sized):
    laps = given = 0

    def __iter__(self):
        while self.given < SIZE:
            self.given += 1
            yield by_epoch.shuffled(self.laps)[self.given - 1]
        self.laps, self.given = self.laps + 1, 0

    def state_dict(self):
        return {"laps": self.laps, "given": self.given}

    def load_state_dict(self, state):
        vars(self).update(state)


class UnsizedKeepsPlace(KeepsPlace):
    __len__ = None


class Wrapper(common.Sized):
    def __init__(self):
        self.sampler = seekloader.RandomSampler(range(SIZE))

    def __iter__(self):
        return iter(self.sampler)


class Cycles(common.Sized):
    """Goes on from pass to pass, and has no state."""

    given = 0

    def __iter__(self):
        for _ in range(SIZE):
            self.given += 1
            yield self.given


def over_a_table(kind):
    return lambda: kind(in_place.Table())


COMMON = ["numpy", "InAModule", "InPlace", "CountsItsPasses", "KeepsWhatItCounted", "OwnIterator"]
COMMON += ["Offset", "UnsizedOffset", "StateWithoutCount"]
BY_EPOCH = [by_epoch.Reseeds, by_epoch.InPlaceOwnGenerator, by_epoch.SavesAll, by_epoch.distributed]
KINDS = {
    **{name: common.KINDS[name] for name in COMMON},
    **{make.__name__: make for make in (*BY_EPOCH, KeepsPlace, UnsizedKeepsPlace)},
    **{kind.__name__: over_a_table(kind) for kind in (in_place.Rebinds, in_place.TheDatasets)},
    "torch's": lambda: data.RandomSampler(range(SIZE), generator=torch.Generator().manual_seed(1)),
    "wrapper": Wrapper,
    "cycles": Cycles,
}
ENDLESS = {
    "count": itertools.count,
    "generator": lambda: (row for row in itertools.count()),
    "list's": lambda: iter(list(range(100))),
}


def train(make, steps=None, looks=(), state=None, done=0, **keywords):
    """Yields each batch with the state after it, and with the one after its epoch if it is last."""

    def look(when):
        for count in (count for at, count in looks if at == when):
            take(loader, count)

    loader = DataLoader(Rows(1000), BATCH, sampler=make(), seed=1, **keywords)
    if state is not None:
        loader.load_state_dict(through_json(state))
    look("before")
    for _ in loader.epochs(EPOCHS):
        look("start")
        for batch in islice(loader, steps and steps - done):
            yield batch.tolist(), loader.state_dict()
        done = 0
        look("end")
        yield None, loader.state_dict()


def rows_of(run):
    return [rows for rows, _ in run if rows]


def assert_resumes(make, looks, expected):
    unbroken, count = list(train(make, None, looks)), 0
    assert rows_of(unbroken) == expected
    for number, (rows, state) in enumerate(unbroken):
        count += rows is not None
        if number in (5, 6, 8, 13):  # at an epoch's last batch, after it, and in the next
            assert rows_of(train(make, None, looks, state)) == expected[count:], (count, rows)


@pytest.mark.parametrize(
    ("name", "steps"), [*itertools.product(KINDS, [None, 4]), *itertools.product(ENDLESS, [4])]
)
def test_epochs_resume_from_anywhere_and_looks_change_nothing(name, steps):
    make = (KINDS | ENDLESS)[name]
    expected = rows_of(train(make, steps))
    assert len(set(map(tuple, map(flat, [expected[:4], expected[-4:]])))) == 2
    if not steps:
        assert_resumes(make, [("before", 2), ("start", 1), ("end", 1)], expected)
        return
    unbroken, count, done = list(train(make, steps, [("before", 2), ("end", 2)])), 0, 0
    assert rows_of(unbroken) == expected
    for rows, state in unbroken[:10]:
        count, done = count + bool(rows), done + 1 if rows else 0
        if done % 2 == 0:  # A pass that is left after one batch would be a look.
            looks = [] if name in ENDLESS and done == steps else [("before", 1)]
            done_here = done if state["position"] else 0
            assert rows_of(train(make, steps, looks, state, done_here)) == expected[count:]


@pytest.mark.parametrize("name", KINDS)
def test_extra_passes_do_not_shift_the_run(name):
    expected = rows_of(train(KINDS[name]))
    assert_resumes(KINDS[name], [("end", None)], expected)
    looks = [("before", None), ("before", 2), ("start", 3)]
    assert rows_of(train(KINDS[name], None, looks)) == expected


@pytest.mark.parametrize("name", [*KINDS, "list's"])
def test_a_look_between_epochs_and_before_a_save(name):
    make = (KINDS | ENDLESS)[name]
    plain = DataLoader(Rows(100), BATCH, sampler=make(), seed=1)
    expected = [take(plain) for _ in range(EPOCHS if name in KINDS else 1)]
    looking = DataLoader(Rows(100), BATCH, sampler=make(), seed=1)
    for epoch, batches in enumerate(expected):
        next(iter(looking))
        state = through_json(looking.state_dict())
        assert take(looking) == batches
        if name != "InAModule":  # A new one would reset the generator that they share.
            resumed = DataLoader(Rows(100), BATCH, sampler=make(), seed=1)
            resumed.load_state_dict(state)
            assert (resumed.epoch, take(resumed)) == (epoch, batches)


@pytest.mark.parametrize("name", ["cycles", "count", "numpy"])
def test_epochs_that_are_left_with_batches_on_their_way(name):
    make = (KINDS | ENDLESS)[name]
    unbroken = list(train(make, 2, num_workers=1))
    assert rows_of(train(make, 2, (), unbroken[5][1], num_workers=1)) == rows_of(unbroken)[4:]


@pytest.mark.parametrize("name", ENDLESS)
def test_an_endless_iterator_loses_nothing_at_a_break(name):
    assert flat(rows_of(train(ENDLESS[name], 4))) == list(range(4 * BATCH * EPOCHS))


def test_what_the_loop_changes_after_a_look_stays():
    loader = DataLoader(Rows(100), BATCH, sampler=in_place.InPlace(None))
    take(loader, 2)
    for _ in loader.epochs(1):
        loader.sampler.rows = list(range(50, 62))
        assert sorted(flat(take(loader))) == list(range(50, 62))
    loader = DataLoader(Rows(2), sampler=data.WeightedRandomSampler([1, 0], 6))
    for row in (1, 0):
        next(iter(loader))
        loader.sampler.weights[:] = torch.tensor([1 - row, row])
        assert flat(take(loader)) == [row] * 6


def test_rank_0_alone_looks_at_a_sampler_and_the_seed_is_drawn_again():
    def run(rank):
        found = {}
        for name, make in KINDS.items():
            torch.manual_seed(rank)
            loader = DataLoader(Rows(100), BATCH, sampler=make(), shard=True)
            if rank == 0:
                next(iter(loader))
            torch.distributed.barrier()
            torch.manual_seed(5 + rank)
            if rank == 1:
                next(batches := iter(loader))
                torch.distributed.barrier()
                rows = [loader.last_batch.indices, *take(batches)]
            else:
                torch.distributed.barrier()
                rows = take(loader)
            rows += flat(take(loader) for _ in range(2))
            alone = DataLoader(
                Rows(100), 2 * BATCH, sampler=make(), seed=loader.seed, topology=ALONE
            )
            found[name] = rows, flat(take(alone) for _ in range(3))
        return found

    first, second = run_ranks(2, run, timeout=50)
    for name, (rows, alone) in first.items():
        join = interleave if name == "distributed" else flat
        assert [*map(join, zip(rows, second[name][0], strict=True))] == alone, name


@pytest.mark.parametrize("name", ["cycles", "wrapper", "KeepsWhatItCounted", "SavesAll", "torch's"])
def test_a_length_is_not_the_loaders_first_use(name):
    def seed(asks):
        loader = DataLoader(Rows(100), BATCH, sampler=KINDS[name]())
        assert not asks or len(loader) == 6
        torch.manual_seed(7)
        return loader.seed, take(loader)

    assert seed(asks=True) == seed(asks=False)


def test_a_length_that_follows_the_seed_is_that_of_the_pass():
    class Batches:
        def __len__(self):
            self.drawn = getattr(self, "drawn", None) or [[0]] * random.randrange(1, 1000)
            return len(self.drawn)

        def __iter__(self):
            return iter(self.drawn)

    loaders = [DataLoader(Rows(1), batch_sampler=Batches()) for _ in range(2)]
    assert len({*map(len, loaders)}) == 2
    assert len(loaders[0]) == len(take(loaders[0]))


def test_a_native_sampler_with_no_seed_takes_the_loaders_wherever_it_is_held():
    class Builds:
        def __iter__(self):
            return iter(seekloader.RandomSampler(range(SIZE)))

    for make, seed in itertools.product((Wrapper, Builds), (1, 2)):
        loader = DataLoader(Rows(SIZE), sampler=make(), seed=seed)
        assert flat(take(loader)) == list(seekloader.RandomSampler(range(SIZE), seed=seed))


@pytest.mark.parametrize("name", ["UnsizedKeepsPlace", "UnsizedOffset"])
def test_the_epoch_is_the_next_batchs_with_a_sampler_that_has_no_length(name):
    loader = DataLoader(Rows(SIZE), 4, sampler=KINDS[name]())
    assert [(loader.epoch, loader.position) for _ in loader] == [(0, 4), (0, 8), (1, 0)]
    assert [len(take(loader, 3)) for _ in range(3)] == [3] * 3
