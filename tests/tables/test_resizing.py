"""A table's batch size, assigned in a running loader, holds from the next batch."""

import random

import pytest
import torch
from torch.utils import data

from seekloader import DataLoader, Driver, Topology
from tests.samplers.natives import NATIVES
from tests.support.data import Countdown, Noisy, Resuming, Rows, flat, take, through_json
from tests.tables.test_stateful_dataset import Drawing

SIZE = 20


class Unsized:
    def __iter__(self):
        return iter(torch.randperm(SIZE).tolist())


SAMPLERS = {
    **{name: lambda make=make: make(SIZE) for name, make in NATIVES.items()},
    "torch-random": lambda: data.RandomSampler(range(SIZE)),
    "custom": lambda: Countdown(SIZE),
    "with-a-state": Resuming,
    "unsized": Unsized,
}
del SAMPLERS["token-budget"]


def ramp(loader, size_after, epochs=2):
    """The batches of each epoch, where the size is assigned after every batch."""
    found = []
    for _ in loader.epochs(epochs):
        found.append([])
        for batch in loader:
            found[-1].append(batch.tolist())
            loader.batch_size = size_after(loader.last_batch.step)
    return found


def sizes(step):
    return random.Random(step).randint(1, 6)


def cut(epochs, size, size_after, drop_last=False):
    """What `ramp` must give for these orders."""
    found, step = [], 0
    for rows in epochs:
        found.append([])
        while len(rows) >= (size if drop_last else 1):
            found[-1].append(rows[:size])
            is_last = drop_last and len(rows) < 2 * size
            rows, size, step = [] if is_last else rows[size:], size_after(step), step + 1
    return found


@pytest.mark.parametrize("name", SAMPLERS)
def test_the_order_stays_and_every_step_resumes(name):
    def make(size=3):
        return DataLoader(Rows(SIZE), size, sampler=SAMPLERS[name](), seed=1)

    plain, loader, states = make(1), make(), []
    expected = cut([flat(take(plain)) for _ in plain.epochs(2)], 3, sizes)

    def size_after(step):
        loader.batch_size = sizes(step)
        states.append(through_json(loader.state_dict()))
        return sizes(step)

    assert ramp(loader, size_after) == expected
    for step, state in enumerate(states):
        (resumed := make()).load_state_dict(state)
        assert flat(ramp(resumed, sizes)) == flat(expected)[step + 1 :]


@pytest.mark.parametrize("name", ["random", "mixture", "custom"])
def test_counts_and_look_ups_follow(name):
    loader, handed = DataLoader(Rows(SIZE), 3, sampler=SAMPLERS[name](), seed=1), []
    for _ in loader.epochs(2):
        for batch in loader:
            step = loader.last_batch.step
            assert not handed or handed[-1] == batch.tolist()
            handed[step:] = [batch.tolist()]
            loader.batch_size = size = sizes(step)
            assert len(loader) == -(-SIZE // size)
            assert loader.remaining == -(-(SIZE - loader.position) // size)
            assert [loader.indices_at(n) for n in range(step + 1)] == handed
            handed.append(loader.indices_at(step + 1))


@pytest.mark.parametrize("name", ["random", "custom"])
@pytest.mark.parametrize("drop_last", [False, True])
def test_what_workers_have_fetched_ahead_is_not_handed_over(name, drop_last):
    def make(size, **arguments):
        return DataLoader(Rows(SIZE), size, sampler=SAMPLERS[name](), seed=1, **arguments)

    plain, loader = make(1), make(3, num_workers=2, persistent_workers=True, drop_last=drop_last)
    orders = [flat(take(plain)) for _ in plain.epochs(3)]
    assert ramp(loader, sizes, 3) == cut(orders, 3, sizes, drop_last)


def test_the_noise_is_that_of_any_number_of_workers():
    alone, helped = (DataLoader(Noisy(SIZE), 3, True, num_workers=n, seed=1) for n in (0, 2))
    assert ramp(alone, sizes) == ramp(helped, sizes)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_with_a_state_has_read_only_what_was_handed_over(workers):
    def make():
        return DataLoader(Drawing(SIZE), 3, num_workers=workers, seed=1)

    loader, resumed = make(), make()
    batches = iter(loader)
    first = take(batches, 2)
    loader.batch_size = 5
    resumed.load_state_dict(through_json(loader.state_dict()))
    rest = take(batches)
    assert [*map(len, rest)] == [5, 5, 4] and take(resumed) == rest
    assert [row % 1000 for row in flat(first + rest)] == [*range(SIZE)]
    assert workers or flat(first + rest) == flat(take(make()))


def test_replaced_rows_count_once():
    class Flawed(Rows):
        def __getitem__(self, index):
            return index // (index % 7 != 6)

    loader = DataLoader(Flawed(SIZE), 3, num_workers=1, max_errors=2)
    rows = flat(ramp(loader, sizes, 1)[0])
    assert [n for n, row in enumerate(rows) if row != n] == [6, 13]


@pytest.mark.parametrize("whole_batches", [False, True])
@pytest.mark.parametrize("tail", ["pad", "exact"])
@pytest.mark.parametrize("name", ["random", "custom"])
def test_ranks_that_assign_alike_have_each_row_once_and_one_state(name, tail, whole_batches):
    for seed in range(12):
        chance, rows, refused = random.Random(seed), [], []
        ranks, loaders = chance.randint(2, 4), []
        for rank in range(ranks):
            cutting = {"batch_size": 2, "sampler": SAMPLERS[name]()}
            if whole_batches:
                cutting = {"batch_sampler": data.BatchSampler(cutting["sampler"], 2, False)}
            topology = Topology(rank, ranks)
            loaders.append(DataLoader(Rows(SIZE), **cutting, topology=topology, tail=tail, seed=1))
        running = {loader: iter(loader) for loader in loaders}
        while running:
            size, refused = chance.randint(1, 4), []
            for loader in list(running):
                if (batch := next(running[loader], None)) is None:
                    del running[loader]
                    continue
                rows += batch.tolist()[: len(batch) - loader.last_batch.padding]
                if not loader.position:
                    continue
                try:
                    loader.batch_size = size
                    refused.append(False)
                except RuntimeError as error:
                    refused.append('tail="pad"' in str(error))
                    assert whole_batches and tail == "exact" and refused[-1]
            assert len(set(refused)) <= 1
        assert sorted(rows) == [*range(SIZE)]
        assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)


def test_a_size_that_would_need_a_rank_that_has_finished_is_refused():
    for rank in range(2):
        batcher = data.BatchSampler(range(12), 4, False)
        loader = DataLoader(
            Rows(12), batch_sampler=batcher, topology=Topology(rank, 2), tail="exact"
        )
        next(batches := iter(loader))
        with pytest.raises(RuntimeError, match="have had their last batch"):
            loader.batch_size = 2
        assert take(batches) == ([] if rank else [[8, 9, 10, 11]])


def test_out_of_order_it_changes_only_between_epochs():
    loader = DataLoader(Rows(SIZE), 3, num_workers=2, in_order=False)
    next(iter(loader))
    loader.batch_size = 4
    first = take(batches := iter(loader), 2)
    with pytest.raises(RuntimeError, match="in_order=True"):
        loader.batch_size = 5
    assert sorted(first + take(batches)) == [[*range(n, n + 4)] for n in range(0, SIZE, 4)]
    loader.batch_size = 5
    assert sorted(take(loader)) == [[*range(n, n + 5)] for n in range(0, SIZE, 5)]


def test_a_batch_that_failed_is_cut_anew():
    class Flaky(Rows):
        fails = True

        def __getitem__(self, index):
            if index == 7 and self.fails:
                self.fails = False
                raise MemoryError
            return index

    loader = DataLoader(Flaky(12), 6)
    next(batches := iter(loader))
    with pytest.raises(MemoryError):
        next(batches)
    loader.batch_size = 3
    assert take(batches) == [[6, 7, 8], [9, 10, 11]]


def test_a_size_set_after_a_load_outlasts_a_pass_before_the_loop():
    saved, loader = DataLoader(Rows(12), 2), DataLoader(Rows(12), 2)
    take(saved, 2)
    loader.load_state_dict(saved.state_dict())
    loader.batch_size = 4
    expected = take(loader)
    assert (
        [take(loader) for _ in loader.epochs(1)] == [expected] == [[[4, 5, 6, 7], [8, 9, 10, 11]]]
    )


@pytest.mark.parametrize("steps", [4, 5])
def test_a_mixture_resumes_alike_where_the_new_size_drops_the_rest_of_the_epoch(steps):
    def make():
        return DataLoader(Rows(SIZE), 3, sampler=SAMPLERS["mixture"](), drop_last=True, seed=1)

    loader, resumed = make(), make()
    take(batches := iter(loader), steps)
    loader.batch_size = 9
    resumed.load_state_dict(loader.state_dict())
    foreseen = resumed.indices_at(steps)
    assert not take(batches)
    expected = take(loader)
    assert [take(resumed) for _ in resumed.epochs(2)] == [expected] and expected[0] == foreseen


def test_ranks_that_a_framework_gives_inside_a_pass_hold_from_the_next_batch():
    loader = DataLoader(Rows(12), 2)
    take(batches := iter(loader), 2)
    Driver(loader).bind(topology=Topology(1, 2))
    assert (loader.remaining, take(batches)) == (2, [[5, 7], [9, 11]])
