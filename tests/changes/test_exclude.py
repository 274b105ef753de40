import numpy as np
import pytest
import torch
from torch.utils import data

import seekloader
from seekloader import DataLoader, Driver, StateError, Topology
from seekloader.orders.keys import permute, unpermute
from tests.samplers.natives import NATIVES, is_batched, loader_around, ranks_of, sources_of
from tests.support.data import Countdown, Rows, flat, global_steps, take, through_json
from tests.support.ranks import run_ranks
from tests.support.states import forged


@pytest.mark.parametrize("size", [1, 7, 4096, 4097, 10**9 + 7, 2**62])
def test_a_permutation_can_be_undone(size):
    positions = np.random.default_rng(size).integers(size, size=500)
    assert (unpermute(permute(positions, size, 5), size, 5) == positions).all()


@pytest.mark.parametrize("name", NATIVES)
@pytest.mark.parametrize("ranks", [1, 3])
def test_the_order_goes_on_less_the_excluded_rows(name, ranks):
    join = flat if is_batched(NATIVES[name](9)) else None
    run = lambda loaders, steps=None: global_steps(loaders, steps, *filter(None, [join]))  # noqa: E731
    plain, loaders = (ranks_of(name, 101, ranks, seed=0) for _ in range(2))
    whole = [run(plain), run(plain)]
    first, bad = run(loaders, 2), set(range(0, 101, 3)) | set(whole[0][2])
    for loader in loaders:
        loader.exclude(sorted(bad))
    states = [through_json(loader.state_dict()) for loader in loaders]
    assert states == [states[0]] * ranks

    resumed = ranks_of(name, 101, 2, batch_size=3)
    for loader in resumed:
        loader.load_state_dict(states[0])
    remaining, foreseen = resumed[1].remaining, resumed[1].indices_at(3)
    rest = run(resumed)
    length, following = len(resumed[0]), run(resumed)
    assert flat(rest) == [row for row in flat(whole[0][2:]) if row not in bad]
    assert flat(following) == [row for row in flat(whole[1]) if row not in bad]
    assert (remaining, length, foreseen) == (len(rest), len(following), rest[1])
    assert join or {len(step) for step in rest[:-1] + following[:-1]} == {6}
    steps = first + rest + following
    assert [resumed[0].indices_at(step) for step in range(len(steps))] == steps


@pytest.mark.parametrize("persistent", [False, True])
def test_it_holds_from_the_next_batch_whatever_was_prefetched(persistent):
    loader = DataLoader(Rows(24), 4, num_workers=2, persistent_workers=persistent)
    seen = []
    for batch in loader:
        seen.append(batch.tolist())
        if len(seen) == 1:
            loader.exclude(torch.tensor([4, 9]))
    assert flat(seen) == [row for row in range(24) if row not in (4, 9)]
    loader.exclude(iter([0]))
    assert take(loader, 1) == [[1, 2, 3, 5]]


def test_neither_padding_nor_a_substitute_is_an_excluded_row():
    class Broken(Rows):
        def __getitem__(self, index):
            if index == 5:
                raise OSError
            return index

    loader = DataLoader(Broken(20), 2, topology=Topology(2, 3), max_errors=1)
    loader.exclude([0, 1, 2, *range(10, 20)])
    (substitute, eight), (padding,) = take(loader)
    assert eight == 8
    assert {substitute, padding} <= {3, 4, 6, 7, 8, 9}


def test_a_peek_does_not_undo_it():
    loader = DataLoader(Rows(8), 2)
    next(iter(loader))
    loader.exclude([0, 3])
    assert take(loader) == [[1, 2], [4, 5], [6, 7]] == [loader.indices_at(n) for n in range(3)]


def test_it_holds_after_a_move_back_and_for_the_sampler_alone():
    loader = DataLoader(Rows(8), 2, shuffle=True)
    first = take(loader)
    loader.exclude([3])
    loader.seek(0)
    kept = [row for row in flat(first) if row != 3]
    assert list(loader.sampler) == kept
    assert len(loader.sampler) == 7
    alone = seekloader.RandomSampler(range(8))
    alone.load_state_dict(loader.state_dict())
    assert list(alone) == kept == flat(take(loader))
    assert [loader.indices_at(step) for step in range(4)] == first


def test_excluding_at_every_step_keeps_the_past():
    loader, seen = DataLoader(Rows(600), 2, shuffle=True), []
    for batch in loader:
        seen.append(batch.tolist())
        loader.exclude(batch[:1])
    assert [loader.indices_at(step) for step in range(0, 300, 7)] == seen[::7]
    assert sorted(flat(take(loader))) == sorted(batch[1] for batch in seen)


def test_excluding_the_same_rows_again_changes_nothing():
    loader = DataLoader(Rows(8), 2)
    plain = loader.state_dict()
    loader.exclude([])
    assert loader.state_dict() == plain
    loader.exclude([3, 3])
    once = loader.state_dict()
    loader.exclude([3])
    assert loader.state_dict() == once
    assert [Driver.read(state).has_exclusions for state in (plain, once)] == [False, True]


def test_all_rows_may_go():
    loader = DataLoader(Rows(5), 2, shuffle=True)
    loader.exclude(range(5))
    assert (len(loader), take(loader), loader.epoch) == (0, [], 1)
    with pytest.raises(ValueError, match="has none"):
        loader.skip(1)


HUGE = {
    "sequential": lambda: seekloader.SequentialSampler(range(10**9)),
    "shuffled": lambda: seekloader.RandomSampler(range(10**9)),
    "blocks": lambda: seekloader.BlockShuffleSampler(range(10**9), 512),
    "mixture": lambda: seekloader.MixtureSampler(
        sources_of(9 * 10**8, 9 * 10**7, 10**7), [5, 3, 0.2]
    ),
}


@pytest.mark.parametrize("name", HUGE)
def test_many_rows_of_a_billion(name):
    plain, loader = (DataLoader(Rows(10**9), 100, sampler=HUGE[name](), seed=0) for _ in range(2))
    plain.seek(0, 5 * 10**8)
    coming = flat(take(plain, 10))
    bad = {*np.random.default_rng(0).integers(10**9, size=100_000).tolist(), *coming[::2]}
    loader.exclude(bad)
    loader.seek(0, 5 * 10**8)
    resumed = DataLoader(Rows(10**9), 100, sampler=HUGE[name]())
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert flat(take(resumed, 4)) == [row for row in coming if row not in bad][:400]
    if name != "mixture":
        assert len(resumed) == -(-(10**9 - len(bad)) // 100)


@pytest.mark.parametrize("replacement", [False, True])
def test_an_epoch_too_long_to_search_keeps_its_length(replacement):
    def build():
        return DataLoader(
            Rows(9), 50, sampler=seekloader.RandomSampler(range(9), replacement, 10**9, seed=0)
        )

    loader, plain = build(), flat(take(build(), 3))
    loader.exclude([0, 1, 2, 3])
    rows = flat(take(loader, 3))
    assert len(loader) == 10**9 // 50
    assert set(rows) == {4, 5, 6, 7, 8}
    assert all(now == then for now, then in zip(rows, plain, strict=True) if then > 3)
    loader.exclude(range(9))
    with pytest.raises(ValueError, match="Nearly all"):
        loader.indices_at(5)


def test_torchs_distributed_sampler():
    sampler = data.DistributedSampler(range(10), 1, 0)
    kept = [row for row in sampler if row != 4]
    loader = DataLoader(Rows(10), 3, sampler=sampler)
    loader.exclude([4])
    assert flat(take(loader)) == kept


@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        ([8], ValueError, "8 rows"),
        ([-1], ValueError, "-1"),
        ([1.5], TypeError, "integers"),
        (torch.tensor([True, False]), TypeError, "mask"),
        (3, TypeError, "integers"),
        ([[1], [2]], TypeError, "flat"),
        (range(10**12), ValueError, "at most"),
    ],
)
def test_bad_indices_change_nothing(indices, error, message):
    loader = loader_around(NATIVES["random"](8), 8)
    with pytest.raises(error, match=message):
        loader.exclude(indices)
    assert not Driver.read(loader.state_dict()).has_exclusions


def test_what_cannot_be_exact_is_refused():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(range(3))

    with pytest.raises(TypeError, match="native sampler"):
        DataLoader(Rows(8), sampler=Countdown(8)).exclude([1])
    with pytest.raises(TypeError, match="stream"):
        DataLoader(Stream()).exclude([1])


@pytest.mark.parametrize(
    "damage",
    [
        {"excluded": [3, 0]},
        {"excluded": [-3]},
        {"excluded": [3.0]},
        {"gone": [3]},
        {"appended": [0, 1, 99]},
    ],
)
def test_a_damaged_list_is_refused(damage):
    loader = DataLoader(Rows(8), 2)
    loader.exclude([3])
    state = loader.state_dict()
    with pytest.raises(StateError, match="damaged"):
        loader.load_state_dict(forged(state, edits=[damage]))
    assert loader.state_dict() == state


def test_a_mixture_with_many_excluded_rows_over_several_laps():
    def build():
        sampler = seekloader.MixtureSampler(sources_of(5000, 700, 0, 3), [5, 3, 0, 0.01], 12_001)
        return DataLoader(Rows(5703), 500, sampler=sampler, rng=None, seed=0)

    plain, loader = build(), build()
    for each in (plain, loader):
        take(each, 2)
        each.sampler.set_weights([1, 2, 0, 0.1])
        each.seek(0, 1000)
    loader.exclude(range(0, 5703, 2))
    for _ in range(2):
        remaining, batches = loader.remaining, take(loader)
        assert flat(batches) == [row for row in flat(take(plain)) if row % 2]
        assert remaining == len(batches)


def gather_without(rank):
    loader = DataLoader(Rows(12), 2, shard=True)
    loader.exclude([0, 5, 6])
    loader.verify()
    gathered = [loader.gather(batch).tolist() for batch in loader]
    loader.exclude([1 + rank])
    with pytest.raises(RuntimeError, match="excluded rows"):
        loader.verify()
    return gathered


def test_ranks_gather_what_is_left_and_must_exclude_alike():
    assert run_ranks(2, gather_without) == [[[1, 2, 3, 4], [7, 8, 9, 10], [11]]] * 2


@pytest.mark.filterwarnings("error::seekloader.DataWarning")
def test_a_load_brings_the_states_exclusions_and_keeps_this_runs():
    saved, resumed = DataLoader(Rows(8), 2), DataLoader(Rows(8), 2)
    plain = saved.state_dict()
    saved.exclude([3, 5])
    resumed.exclude([3])
    resumed.load_state_dict(saved.state_dict())
    assert flat(take(resumed)) == [0, 1, 2, 4, 6, 7]
    resumed.load_state_dict(plain)
    assert flat(take(resumed)) == [0, 1, 2, 4, 5, 6, 7]


@pytest.mark.parametrize("rows", [([8], [9]), ([], [9])])
def test_a_list_of_states_cannot_lose_one_ranks_exclusions(rows):
    loaders = [DataLoader(Rows(12), 2, topology=Topology(rank, 2), seed=0) for rank in range(2)]
    for loader, own in zip(loaders, rows, strict=True):
        loader.exclude(own)
    with pytest.raises(StateError, match="differ in their excluded rows"):
        DataLoader(Rows(12), 2).load_state_dict([loader.state_dict() for loader in loaders])
