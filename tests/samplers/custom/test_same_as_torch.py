"""Samplers as other people write them give what they give in torch's loader, also when resumed."""

import itertools
import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils import data

from seekloader import DataLoader, DataWarning, StateError, Topology
from tests.support.data import Rows, flat, global_steps, loaders_of, take, through_json
from tests.support.states import forged

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")

SIZE, EPOCHS = 12, 3
shared = SimpleNamespace(numbers=None)


class Sized:
    def __len__(self):
        return SIZE


class Owns(Sized):
    def __init__(self, generator):
        self.parts = {"deep": [SimpleNamespace(generator=generator)]}

    def draw(self):
        generator = self.parts["deep"][0].generator
        if isinstance(generator, torch.Generator):
            return torch.rand((), generator=generator).item()
        return generator.random()

    def __iter__(self):
        left = list(range(SIZE))
        while left:
            yield left.pop(int(self.draw() * len(left)))


class InAModule(Sized):
    def __init__(self):
        shared.numbers = np.random.RandomState(4)

    def __iter__(self):
        return iter(shared.numbers.permutation(SIZE).tolist())


class InAClosure(Sized):
    def __init__(self):
        numbers = random.Random(4)
        self.shuffled = lambda: numbers.sample(range(SIZE), SIZE)

    def __iter__(self):
        return iter(self.shuffled())


class InPlace(Sized):
    """Each epoch's order is a shuffle of the one before."""

    def __init__(self):
        self.rows, self.numbers = list(range(SIZE)), random.Random(4)

    def __iter__(self):
        self.numbers.shuffle(self.rows)
        return iter(self.rows)


class CountsItsPasses(Sized):
    passes = 0

    def __iter__(self):
        self.passes += 1
        yield from random.Random(self.passes).sample(range(SIZE), SIZE)


class DrawsToCount(InAClosure):
    def __len__(self):
        return len(list(iter(self)))


class KeepsWhatItCounted(InAClosure):
    drawn = None

    def __len__(self):
        self.drawn = self.drawn or self.shuffled()
        return SIZE

    def __iter__(self):
        drawn, self.drawn = self.drawn or self.shuffled(), None
        return iter(drawn)


class OwnIterator:
    def __init__(self):
        self.numbers = np.random.default_rng(4)

    def __iter__(self):
        self.left = (row for row in self.numbers.permutation(SIZE).tolist())
        return self

    def __next__(self):
        return next(self.left)


class UnsizedOffset:
    """`load_state_dict` sets an offset that the next pass uses once."""

    offset = given = epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.given, self.offset = self.offset, 0
        for row in random.Random(self.epoch).sample(range(SIZE), SIZE)[self.given :]:
            self.given += 1
            yield row

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.offset = state["given"]


class Offset(UnsizedOffset, Sized):
    pass


class StateWithoutCount(Sized):
    def __init__(self):
        self.numbers = np.random.default_rng(4)

    def __iter__(self):
        return (int(self.numbers.integers(SIZE)) for _ in range(SIZE))

    def state_dict(self):
        return self.numbers.bit_generator.state

    def load_state_dict(self, state):
        self.numbers.bit_generator.state = state


KINDS = {
    "torch": lambda: Owns(torch.Generator().manual_seed(4)),
    "numpy": lambda: Owns(np.random.default_rng(4)),
    "old numpy": lambda: Owns(np.random.RandomState(4)),
    "python": lambda: Owns(random.Random(4)),
    **{
        kind.__name__: kind
        for kind in (
            *(InAModule, InAClosure, InPlace, CountsItsPasses, DrawsToCount, KeepsWhatItCounted),
            *(OwnIterator, Offset, UnsizedOffset, StateWithoutCount),
        )
    },
}


def in_torch(sampler, batch_size=2, steps=None):
    found = []
    for epoch in range(EPOCHS):
        getattr(sampler, "set_epoch", int)(epoch)
        rows = list(
            itertools.islice(
                data.DataLoader(Rows(SIZE), None, sampler=sampler), steps and steps * batch_size
            )
        )
        found += [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    return found


@pytest.mark.parametrize("name", KINDS)
def test_the_order_is_torchs_and_any_state_resumes_it(name):
    expected, seen, states = in_torch(KINDS[name]()), [], []
    loader = DataLoader(Rows(SIZE), 2, sampler=KINDS[name]())
    for _ in range(EPOCHS):
        for batch in loader:
            seen.append(batch.tolist())
            states.append(through_json(loader.state_dict()))
    assert seen == expected
    for done, state in enumerate(states[:-1], 1):
        resumed = DataLoader(Rows(SIZE), 2, sampler=KINDS[name]())
        resumed.load_state_dict(state)
        assert flat(take(resumed) for _ in range(resumed.epoch, EPOCHS)) == expected[done:]


@pytest.mark.parametrize("name", [name for name in KINDS if name != "InAModule"])
def test_two_ranks_share_the_order_of_one_and_resume_on_three(name):
    def make(ranks, size):
        return loaders_of(
            ranks, Rows(SIZE), lambda: {"sampler": KINDS[name]()}, batch_size=size, seed=0
        )

    first, second = make(2, 3), make(3, 1)
    seen = global_steps(first, join=flat) + global_steps(first, 1, flat)
    assert first[0].state_dict() == first[1].state_dict()
    for loader in second:
        loader.load_state_dict(through_json(first[0].state_dict()))
    seen += global_steps(second) + global_steps(second)
    assert flat(seen) == flat(in_torch(KINDS[name]()))


@pytest.mark.parametrize("name", KINDS)
def test_looking_at_a_loader_changes_nothing(name):
    expected = in_torch(KINDS[name]())
    loader = DataLoader(Rows(SIZE), 2, sampler=KINDS[name](), topology=Topology(0, 2), seed=0)
    seen = []
    for _ in range(EPOCHS):
        assert (
            loader._batch_source.identity() == loader._batch_source.identity()
        )  # verify() sends these
        assert not hasattr(loader.sampler, "__len__") or len(loader) == 3
        seen += take(loader)
    assert seen == expected[::2]


@pytest.mark.parametrize("name", ["torch", "InAModule", "OwnIterator"])
def test_past_and_coming_steps_can_be_looked_up(name):
    expected = in_torch(KINDS[name]())
    loader = DataLoader(Rows(SIZE), 2, sampler=KINDS[name]())
    seen = take(loader)
    batches = iter(loader)
    seen += take(batches, 2)
    assert [loader.indices_at(step) for step in (1, 7, 10, 15)] == [
        expected[s] for s in (1, 7, 10, 15)
    ]
    assert seen + take(batches) + take(loader) == expected


@pytest.mark.parametrize("kind", [Offset, UnsizedOffset, InPlace, CountsItsPasses])
def test_each_epoch_is_left_after_three_batches(kind):
    expected, seen, states = in_torch(kind(), steps=3), [], []
    loader = DataLoader(Rows(SIZE), 2, sampler=kind())
    for epoch in range(EPOCHS):
        for batch in itertools.islice(loader, 3):
            seen.append(batch.tolist())
            if len(seen) % 3 == 0:
                loader.set_epoch(epoch + 1)
            states.append(through_json(loader.state_dict()))
    assert seen == expected
    for done, state in enumerate(states[:-1], 1):
        resumed = DataLoader(Rows(SIZE), 2, sampler=kind())
        resumed.load_state_dict(state)
        rest = take(resumed, 3 - done % 3)
        for epoch in range(done // 3 + 1, EPOCHS):
            resumed.set_epoch(epoch)
            rest += take(resumed, 3)
        assert rest == expected[done:]


@pytest.mark.parametrize("kind", [InPlace, CountsItsPasses])
def test_a_rank_with_an_order_of_its_own_resumes_from_the_state_of_another(kind):
    first, second = (
        loaders_of(2, Rows(SIZE), lambda: {"sampler": kind()}, batch_size=2, shard=False, seed=0)
        for _ in range(2)
    )
    for steps in (None, None, 2):
        take(first[0], steps)
    second[1].load_state_dict(first[0].state_dict())
    assert take(second[1]) == in_torch(kind())[-4:]


def test_the_state_of_a_rank_whose_generators_are_seeded_otherwise_is_refused():
    first, second = (
        DataLoader(
            Rows(SIZE),
            2,
            sampler=Owns(random.Random(n)),
            topology=Topology(n, 2),
            shard=False,
            seed=0,
        )
        for n in range(2)
    )
    take(first, 2)
    with pytest.raises(StateError, match=r"another rank's generators.*gather_state"):
        second.load_state_dict(first.state_dict())


def test_a_generator_that_the_sampler_never_draws_from_is_left_alone():
    def make():
        sampler = KINDS["python"]()
        sampler.trainer = SimpleNamespace(noise=random.Random(1))
        return DataLoader(Rows(SIZE), 2, sampler=sampler), sampler.trainer.noise

    (loader, _), (resumed, noise) = make(), make()
    take(loader, 2)
    noise.seed(7)
    resumed.load_state_dict(loader.state_dict())
    take(resumed)
    assert noise.random() == random.Random(7).random()


@dataclass
class Cut:
    name: str


class Cuts(Sized):
    def __init__(self, seed):
        self.seed = seed

    def __iter__(self):
        return (Cut(str(row)) for row in random.Random(self.seed).sample(range(SIZE), SIZE))


class ByCut(Rows):
    def __getitem__(self, cut):
        return int(cut.name)


def test_indices_that_are_objects_are_checked_by_what_they_hold():
    loader, same, other, older = (DataLoader(ByCut(SIZE), 2, sampler=Cuts(s)) for s in (1, 1, 2, 1))
    batches = iter(loader)
    take(batches, 2)
    state, rest = through_json(loader.state_dict()), take(batches)
    same.load_state_dict(state)
    other.load_state_dict(state)
    assert take(same) == rest
    with pytest.raises(StateError, match="checksum"):
        take(other)
    older.load_state_dict(
        forged(state, extra={"epoch": 0, "through": [4, 0, 2028885735], "generators": []})
    )
    assert take(older) == rest


class Overstates:
    def __init__(self, eager):
        self.eager = eager

    def __len__(self):
        return 100

    def __iter__(self):
        batches = ([row] for row in range(93))
        return iter(list(batches)) if self.eager else batches


@pytest.mark.parametrize("eager", [False, True])
def test_a_length_that_is_wrong_is_warned_of_once(eager):
    loader = DataLoader(Rows(100), batch_sampler=Overstates(eager))
    with pytest.warns(DataWarning, match="length of 100, but yielded 93") as told:
        assert flat(take(loader)) == list(range(93))
        assert (loader.epoch, loader.position) == (1, 0)
        assert len(take(loader, 93)) == 93
    assert (len(told), loader.epoch) == (1, 2)


class Pairs:
    def __iter__(self):
        return (2 * pair + side for pair in random.sample(range(8), 8) for side in range(2))


def pairs(**keywords):
    return loaders_of(2, Rows(16), lambda: {"sampler": Pairs()}, batch_size=2, seed=0, **keywords)


def test_neighbours_stay_together_unless_strides_are_asked_for():
    whole = take(DataLoader(Rows(16), 4, sampler=Pairs(), seed=0))
    assert global_steps(pairs(), join=flat) == global_steps(pairs(split="stride")) == whole


def test_a_run_that_dealt_in_strides_goes_on_so():
    strided, resumed = pairs(split="stride"), pairs()
    take(batches := iter(strided[1]), 2)
    resumed[1].load_state_dict(strided[1].state_dict())
    assert take(resumed[1]) + take(resumed[1]) == take(batches) + take(strided[1])


def test_the_loaders_own_samplers_are_of_torchs_classes():
    kinds = (data.SequentialSampler, data.RandomSampler)
    for shuffle in (False, True):
        sampler = DataLoader(Rows(SIZE), shuffle=shuffle).sampler
        assert [isinstance(sampler, kind) for kind in kinds] == [not shuffle, shuffle]


def test_batch_size_follows_the_batch_sampler():
    loader = DataLoader(Rows(SIZE), batch_size=4)
    loader.batch_sampler.batch_size = 8
    assert loader.batch_size == len(take(loader)[0]) == 8
    assert DataLoader(Rows(SIZE), batch_sampler=loader.batch_sampler).batch_size is None


def test_a_dataset_with_no_length_fails_only_where_it_does_in_torch():
    class Keyed(data.Dataset):
        def __getitem__(self, index):
            return index

    loader = DataLoader(Keyed(), batch_size=2)
    for use in (len, take):
        with pytest.raises(TypeError, match="__len__"):
            use(loader)
    assert take(DataLoader(Keyed(), batch_size=2, sampler=[3, 1])) == [[3, 1]]
