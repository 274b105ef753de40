"""Other people's samplers keep their order, and get the best guarantee that they allow."""

import itertools
import random

import numpy as np
import pytest
import torch
import torchdata.stateful_dataloader.sampler as torchdata
from torch.utils import data

import seekloader
from seekloader import DataLoader, StateError, Topology
from tests.support.data import Rows, flat, global_steps, interleave, loaders_of, take, through_json

SIZE = 23


def generator(seed=5):
    return torch.Generator().manual_seed(seed)


class Sized:
    def __len__(self):
        return SIZE


class GlobalDraws(Sized):
    """Draws lazily from all three global generators."""

    def __iter__(self):
        left = list(range(SIZE))
        while left:
            draw = random.randrange(99) + np.random.randint(99) + int(torch.randint(99, ()))
            yield left.pop(draw % len(left))


class Counting(Sized):
    """Keeps its own position, and a generator that only its state can bring back."""

    def __init__(self):
        self.random, self.order, self.given = random.Random(3), None, 0
        self.yields = 0

    def __iter__(self):
        if self.order is None:
            self.order = self.random.sample(range(SIZE), SIZE)
        while self.given < SIZE:
            self.given += 1
            self.yields += 1
            yield self.order[self.given - 1]
        self.order, self.given = None, 0

    def state_dict(self):
        return {"random": self.random.getstate(), "order": self.order, "given": self.given}

    def load_state_dict(self, state):
        self.random.setstate(state["random"])
        self.order, self.given = state["order"], state["given"]


class CountingLate(Counting):
    """Counts after the yield, so its state is always one behind."""

    def __iter__(self):
        if self.order is None:
            self.order = self.random.sample(range(SIZE), SIZE)
        while self.given < SIZE:
            yield self.order[self.given]
            self.given += 1
        self.order, self.given = None, 0


class EpochOnly(Sized):
    """Has a state, but no position in it."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(SIZE), SIZE))

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


class OwnRandom(Sized):
    """Draws from a source that has no state to be saved."""

    def __init__(self, seed=None):
        numbers = random.Random(seed)
        self.draws = iter(lambda: numbers.random(), None)

    def __iter__(self):
        return iter(sorted(range(SIZE), key=lambda _: next(self.draws)))


class Uneven:
    """A batch sampler with batches of 1, 2 and 3 in turn."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __len__(self):
        return 12

    def __iter__(self):
        indices = iter(self.sampler)
        for size in itertools.cycle([1, 2, 3]):
            if not (batch := list(itertools.islice(indices, size))):
                return
            yield batch


WITH_OWN_ORDER = {
    "sequential": lambda: data.SequentialSampler(range(SIZE)),
    "random": lambda: data.RandomSampler(range(SIZE), generator=generator()),
    "replacement": lambda: data.RandomSampler(range(SIZE), True, 50, generator()),
    "weighted": lambda: data.WeightedRandomSampler(range(1, SIZE), 30, generator=generator()),
    "torchdata": lambda: torchdata.RandomSampler(range(SIZE), generator=generator()),
    "tensor": lambda: torch.arange(SIZE).flip(0),
    "counting": Counting,
    "counting late": CountingLate,
}
SAMPLERS = {
    **WITH_OWN_ORDER,
    "no generator": lambda: data.RandomSampler(range(SIZE)),
    "global draws": GlobalDraws,
    "epoch only": EpochOnly,
}


@pytest.mark.parametrize("name", WITH_OWN_ORDER)
def test_the_samplers_own_order_is_kept(name):
    sampler, other = SAMPLERS[name](), SAMPLERS[name]()
    loader = DataLoader(Rows(SIZE), batch_size=4, sampler=sampler)
    assert loader.sampler is sampler
    for _ in range(3):
        assert flat(take(loader)) == [int(index) for index in other]


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize(("epoch", "steps"), [(0, 2), (2, 0), (2, 1), (2, 5), (1, 6)])
def test_resume_in_any_epoch_on_another_layout(name, epoch, steps):
    def make(world_size, batch_size):
        sampler = SAMPLERS[name]
        return loaders_of(
            world_size, Rows(SIZE), lambda: {"sampler": sampler()}, batch_size=batch_size, seed=0
        )

    (whole,), first, second = make(1, 5), make(2, 2), make(3, 1)
    expected = flat(flat(take(whole) for _ in range(4)))
    join = interleave if name == "sequential" else flat
    seen = flat(flat(global_steps(first, join=join) for _ in range(epoch)))
    seen += flat(global_steps(first, steps, join))
    state = through_json(first[0].state_dict())
    assert state == first[1].state_dict()
    torch.rand(3)
    for loader in second:
        loader.load_state_dict(state)
    seen += flat(flat(global_steps(second) for _ in range(second[0].epoch, 4)))
    assert seen == expected


def test_a_generator_that_the_user_seeds_for_each_epoch():
    sampler = data.RandomSampler(range(SIZE), generator=generator())
    loader = DataLoader(Rows(SIZE), sampler=sampler)
    for seed, steps in ((10, SIZE), (11, 3), (12, SIZE)):
        sampler.generator.manual_seed(seed)
        expected = torch.randperm(SIZE, generator=generator(seed)).tolist()
        assert flat(take(loader, steps)) == expected[:steps]


@pytest.mark.parametrize("draws", [3000, 10**12])
def test_reading_ahead_in_a_pass_left_early_does_not_change_the_next(draws):
    def second_pass(steps):
        sampler = data.RandomSampler(range(SIZE), True, draws, generator())
        loader = DataLoader(Rows(SIZE), sampler=sampler)
        first = take(loader, steps)
        second = take(loader, 20)
        assert second != first[:20]
        return second

    assert second_pass(20) == second_pass(2999)


def test_a_state_is_as_of_the_batch_handed_over_and_spares_the_replay():
    loader = DataLoader(Rows(SIZE), batch_size=2, sampler=Counting(), num_workers=2)
    batches = iter(loader)
    take(batches, 4)
    sampler = Counting()
    resumed = DataLoader(Rows(SIZE), batch_size=2, sampler=sampler)
    resumed.load_state_dict(loader.state_dict())
    assert sampler.given == 8
    assert take(resumed) == take(batches)
    assert sampler.yields == SIZE - 8


def test_a_stateful_sampler_starts_afresh_after_a_pass_left_early():
    loader = DataLoader(Rows(SIZE), batch_size=2, sampler=Counting())
    take(loader, 3)
    loader.set_epoch(1)
    resumed, other = DataLoader(Rows(SIZE), batch_size=2, sampler=Counting()), Counting()
    resumed.load_state_dict(loader.state_dict())
    list(other)
    assert flat(take(loader)) == flat(take(resumed)) == list(other)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_endless_stateful_sampler_loses_nothing_to_reading_ahead(workers):
    class Endless(Counting):
        __len__ = None

        def __iter__(self):
            while True:
                self.given += 1
                yield self.given - 1

    loader = DataLoader(Rows(100), batch_size=2, sampler=Endless(), num_workers=workers)
    assert flat(take(loader, 3) + take(loader, 3) + take(loader, 3)) == list(range(18))


def test_a_replay_that_differs_is_refused_until_the_user_decides():
    loader = DataLoader(Rows(SIZE), batch_size=4, sampler=OwnRandom(1))
    take(loader, 3)
    resumed = DataLoader(Rows(SIZE), batch_size=4, sampler=OwnRandom(2))
    resumed.load_state_dict(loader.state_dict())
    for _ in range(2):
        with pytest.raises(StateError, match=r"OwnRandom.*checksum.*seek\(0\)"):
            take(resumed)
    assert resumed.state_dict() == loader.state_dict()
    resumed.seek(0)
    assert sorted(flat(take(resumed))) == list(range(SIZE))


def test_between_epochs_an_unrepeatable_sampler_gets_a_warning():
    loader, resumed = (DataLoader(Rows(SIZE), sampler=OwnRandom(1)) for _ in range(2))
    take(loader), take(loader)
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="No sample is lost"):
        assert sorted(flat(take(resumed))) == list(range(SIZE))
    with pytest.raises(ValueError, match="cannot be looked up"):
        loader.indices_at(3)


def test_a_sampler_leaves_the_loops_generators_alone():
    def draws(batches):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return [(random.random(), np.random.randn(), torch.rand(()).item()) for _ in batches]

    assert draws(DataLoader(Rows(SIZE), sampler=GlobalDraws(), seed=0)) == draws(range(SIZE))


def test_an_endless_sampler():
    class Endless:
        def __iter__(self):
            return (random.randrange(SIZE) for _ in itertools.count())

    loader, resumed = (DataLoader(Rows(SIZE), batch_size=3, sampler=Endless()) for _ in range(2))
    batches = iter(loader)
    take(batches, 40)
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed, 5) == take(batches, 5)
    with pytest.raises(TypeError, match="no __len__"):
        len(loader)


def test_a_peek_at_a_one_shot_iterator_loses_nothing():
    loader = DataLoader(Rows(SIZE), batch_size=4, sampler=iter(range(SIZE)))
    next(iter(loader))
    assert flat(take(loader)) == list(range(SIZE))


def test_keys_need_not_be_integers():
    table = {key: number for number, key in enumerate(["a", ("b", 1), "c", "d"])}
    loader, resumed = (DataLoader(table, sampler=list(table)) for _ in range(2))
    take(loader, 2)
    assert loader.last_batch.indices == [("b", 1)]
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed) == [[2], [3]]


@pytest.mark.parametrize("inner", [GlobalDraws, lambda: seekloader.RandomSampler(range(SIZE))])
def test_a_batch_samplers_batches_are_dealt_whole(inner):
    def make(world_size):
        return loaders_of(
            world_size, Rows(SIZE), lambda: {"batch_sampler": Uneven(inner())}, seed=0
        )

    (whole,), first, second = make(1), make(2), make(5)
    take(whole)
    batches = take(whole)
    assert [len(batch) for batch in batches] == [1, 2, 3] * 3 + [1, 2, 2]
    global_steps(first)
    assert [take(loader, 2) for loader in first] == [batches[0:4:2], batches[1:4:2]]
    for loader in second:
        loader.load_state_dict(first[0].state_dict())
    assert [(loader.remaining, len(loader)) for loader in second] == [(2, 3)] * 5
    assert flat(global_steps(second, join=flat)) == flat(batches[4:])
    assert [loader.last_batch.padding > 0 for loader in second] == [False] * 3 + [True] * 2
    assert second[0].indices_at(8) == flat(batches[4:9])


def test_torchs_batch_sampler_may_change_its_batch_size():
    def make(size):
        sampler = data.RandomSampler(range(SIZE))
        return DataLoader(Rows(SIZE), batch_sampler=data.BatchSampler(sampler, size, False))

    loader, resumed = make(4), make(3)
    batches = iter(loader)
    take(batches, 2)
    resumed.load_state_dict(loader.state_dict())
    assert flat(take(resumed)) == flat(take(batches))
    assert resumed.sampler is resumed.batch_sampler.sampler


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("drops", list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("size", [1, 11, 12, 13])
def test_torchs_distributed_sampler_deals_as_in_torch(shuffle, drops, size):
    for rank in range(3):
        ours, torchs = (
            kind(
                Rows(size),
                batch_size=2,
                drop_last=drops[0],
                sampler=data.DistributedSampler(range(size), 3, rank, shuffle, 7, drops[1]),
            )
            for kind in (DataLoader, data.DataLoader)
        )
        for epoch in range(2):
            torchs.sampler.set_epoch(epoch)
            assert (len(ours), take(ours)) == (len(torchs), take(torchs))


@pytest.mark.parametrize("kind", [data.DistributedSampler, torchdata.StatefulDistributedSampler])
def test_torchs_distributed_sampler_resumes_on_other_ranks(kind):
    def make(world_size):
        samplers = (kind(range(SIZE), world_size, rank) for rank in range(world_size))
        return [DataLoader(Rows(SIZE), batch_size=2, sampler=sampler) for sampler in samplers]

    first, second = make(4), make(2)
    global_steps(first)
    seen = flat(global_steps(first, 2))
    for loader in second:
        loader.load_state_dict(first[0].state_dict())
    seen += flat(global_steps(second))
    assert seen == torch.randperm(SIZE, generator=generator(1)).tolist()


class Halves:
    def __init__(self, rank, world_size):
        self.rank, self.world_size = rank, world_size

    def __iter__(self):
        return iter(range(self.rank, 24, self.world_size))


def self_sharded(rank, world_size, wrap=None, **arguments):
    sampler = Halves(rank, world_size)
    arguments |= {"batch_sampler": wrap(sampler)} if wrap else {"sampler": sampler}
    return DataLoader(Rows(24), topology=Topology(rank, world_size), seed=0, **arguments)


def test_a_sampler_that_may_shard_itself_is_asked_about():
    with pytest.raises(ValueError, match=r"Halves has an attribute 'rank'.*shard=False"):
        take(self_sharded(0, 2))
    assert flat(take(self_sharded(1, 2, shard=False))) == list(range(1, 24, 2))
    assert flat(take(self_sharded(0, 1))) == list(range(24))
    with pytest.raises(ValueError, match="twice"):
        DataLoader(Rows(8), sampler=data.DistributedSampler(range(8), 2, 0), shard=True)


@pytest.mark.parametrize("wrap", [None, Uneven])
@pytest.mark.filterwarnings("ignore:Uneven has a length")
def test_a_self_sharded_sampler_resumes_on_its_own_ranks_only(wrap):
    first, second = (self_sharded(rank, 2, wrap, shard=False) for rank in range(2))
    take(first, 3)
    expected = take(second)[3:]
    resumed = self_sharded(1, 2, wrap, shard=False)
    resumed.load_state_dict(first.state_dict())  # Frameworks keep only rank 0's.
    assert take(resumed) == expected
    with pytest.raises(StateError, match="ranks that it was saved on"):
        self_sharded(0, 3, wrap, shard=False).load_state_dict(first.state_dict())


def test_a_distributed_sampler_may_be_given_a_new_seed_between_epochs():
    sampler = data.DistributedSampler(range(SIZE), 1, 0)
    loader = DataLoader(Rows(SIZE), sampler=sampler)
    for sampler.seed in (10, 20):
        assert flat(take(loader)) == list(sampler)


def test_an_epoch_set_before_the_loader_was_built_is_kept():
    sampler = data.DistributedSampler(range(SIZE), 1, 0)
    sampler.set_epoch(3)
    expected = list(sampler)
    assert flat(take(DataLoader(Rows(SIZE), sampler=sampler))) == expected


@pytest.mark.parametrize("lag", [0, 2, 4])
@pytest.mark.parametrize("stateful", [False, True])
def test_commits_that_lag_over_the_end_of_an_epoch_of_unknown_length(stateful, lag):
    class Unsized(Counting if stateful else GlobalDraws):
        __len__ = None

    def make():
        return DataLoader(Rows(SIZE), 1, sampler=Unsized(), seed=0, auto_commit=False)

    def rest(loader):
        return flat(flat(take(loader) for _ in loader.epochs(2)))

    whole, loader, handed = rest(make()), make(), 0
    for _ in loader.epochs(2):
        for _ in loader:
            if (handed := handed + 1) > lag:
                loader.commit()
            if -1 <= handed - SIZE <= lag + 1:
                resumed = make()
                resumed.load_state_dict(through_json(loader.state_dict()))
                assert rest(resumed) == whole[handed - lag :]
