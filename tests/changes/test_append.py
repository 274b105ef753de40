import json
from collections import Counter

import pytest
from torch.utils import data

import seekloader
from seekloader import DataLoader, MixtureSampler, StateError
from tests.samplers.natives import NATIVES, loader_around
from tests.support.data import Countdown, Rows, flat, take, through_json

GROWING = {
    name: NATIVES[name]
    for name in ("sequential", "random", "blocks", "length-grouped", "token-budget")
} | {"distributed": lambda size: data.DistributedSampler(range(size), 1, 0)}


def grown(loader, build, *arguments):
    longer = build(*arguments)
    longer.load_state_dict(through_json(loader.state_dict()), appended=True)
    return longer


@pytest.mark.parametrize("name", GROWING)
def test_the_epoch_ends_with_the_unread_rows_and_the_new_ones(name):
    def build(size):
        return loader_around(GROWING[name](size), size, seed=0)

    loader = build(60)
    steps = take(loader, 3)
    for size in (75, 75, 76, 120):
        loader = grown(loader, build, size)
        steps += take(loader, 2)
    loader = grown(loader, build, 120)
    remaining, rest = loader.remaining, take(loader)
    assert sorted(flat(steps + rest)) == list(range(120))
    assert remaining == len(rest)
    fresh = build(120)
    fresh.set_epoch(1)
    steps += rest + (following := take(loader))
    assert following == take(fresh)
    assert [loader.indices_at(step) for step in range(len(steps))] == steps


@pytest.mark.parametrize("name", GROWING)
def test_rows_are_excluded_before_and_after(name):
    def build(size):
        return loader_around(GROWING[name](size), size)

    loader = build(60)
    loader.exclude(range(0, 60, 5))
    seen = flat(take(loader, 2))
    loader = grown(loader, build, 90)
    loader.exclude(range(60, 90, 5))
    assert sorted(seen + flat(take(loader))) == [row for row in range(90) if row % 5]


def shuffled(size):
    return DataLoader(Rows(size), 100, shuffle=True)


def test_new_rows_are_mixed_in_evenly():
    loader = shuffled(10_000)
    take(loader, 50)
    batches = take(grown(loader, shuffled, 15_000))
    assert all(30 < sum(row >= 10_000 for row in batch) < 70 for batch in batches)


def test_again_and_again_with_a_small_state():
    loader, seen = shuffled(10**12), []
    for more in range(1, 41):
        seen += flat(take(loader, 2))
        loader = grown(loader, shuffled, 10**12 + more * 10**9)
    assert len(set(seen)) == len(seen)
    assert len(json.dumps(loader.state_dict())) < 5000


def test_a_longer_dataset_is_refused_with_the_keyword_named():
    state = shuffled(100).state_dict()
    with pytest.raises(StateError, match="appended=True"):
        shuffled(101).load_state_dict(state)
    with pytest.raises(StateError, match="length 99") as refusal:
        shuffled(99).load_state_dict(state, appended=True)
    assert "appended=True" not in str(refusal.value)
    with pytest.raises(StateError, match="order"):
        DataLoader(Rows(101)).load_state_dict(state, appended=True)


def test_old_rows_must_keep_their_lengths():
    def build(lengths):
        return loader_around(seekloader.TokenBudgetBatchSampler(lengths, 9), len(lengths))

    loader = build([3] * 20)
    take(loader, 2)
    with pytest.raises(StateError, match="lengths"):
        grown(loader, build, [2] * 30)


OTHERS = {name: NATIVES[name] for name in ("random-long", "subset", "weighted-distinct")}


@pytest.mark.parametrize("make", [*OTHERS.values(), Countdown], ids=[*OTHERS, "custom"])
def test_other_orders_grow_between_epochs_only(make):
    def build(size):
        return loader_around(make(size), size, seed=0)

    loader = build(30)
    batches = iter(loader)
    next(batches), next(batches)
    with pytest.raises(StateError, match="between two epochs"):
        grown(loader, build, 40)
    list(batches)
    fresh = build(40)
    fresh.set_epoch(1)
    assert take(grown(loader, build, 40)) == take(fresh)


@pytest.mark.parametrize("name", ["weighted", "random-replacement"])
def test_draws_go_on_over_all_rows(name):
    def build(size):
        return loader_around(NATIVES[name](size), size, seed=0)

    loader = build(30)
    take(loader, 2)
    longer = grown(loader, build, 60)
    assert take(longer) == take(build(60))[2:]
    with pytest.raises(ValueError, match="older"):
        longer.indices_at(0)


def mixture(sizes, weights, samples=None):
    """Its rows are (source, row), which stay the same when the indices shift."""
    dataset = data.ConcatDataset([[(n, row) for row in range(s)] for n, s in enumerate(sizes)])
    return DataLoader(
        dataset, 5, sampler=MixtureSampler(dataset, weights, samples), collate_fn=list, seed=0
    )


def read(loader, steps):
    rows = []
    while len(rows) < 5 * steps:
        for batch in loader:
            rows += batch
            if len(rows) >= 5 * steps:
                break
    return rows


def of(source, rows):
    return [row for number, row in rows if number == source]


@pytest.mark.parametrize("samples", [None, 40])
def test_a_mixtures_sources_go_on_from_their_places(samples):
    loader = mixture([20, 15], [1, 1], samples)
    before = read(loader, 10)
    loader = grown(loader, mixture, [30, 15, 5], [1, 1, 1], samples)
    assert loader.sampler.consumed == [25, 25, 0]
    middle = read(loader, 3)
    loader = grown(loader, mixture, [35, 15, 5], [1, 1, 1], samples)
    after = read(loader, 50)
    rows = before + middle + after
    assert all(
        abs(count - 265 / 3) <= 2 for count in Counter(n for n, _ in middle + after).values()
    )
    assert of(1, rows)[:100] == of(1, read(mixture([20, 15], [1, 1], samples), 42))[:100]
    passes = of(0, rows)
    assert sorted(passes[:20]) == list(range(20))
    assert sorted(passes[20:55]) == sorted(passes[55:90]) == list(range(35))
    assert sorted(of(2, rows)[:5]) == list(range(5))
    looked = [loader.dataset[row] for step in range(63) for row in loader.indices_at(step)]
    assert looked == rows


def test_a_mixture_keeps_its_weights_and_its_excluded_rows():
    loader = mixture([10, 10], [1, 1])
    read(loader, 2)
    loader.sampler.set_weights([1, 3])
    loader.exclude([3, 14])
    longer = grown(loader, mixture, [17, 10], [1, 1])
    assert longer.sampler.weights == (0.25, 0.75)
    assert set(read(longer, 60)) == set(longer.dataset) - {(0, 3), (1, 4)}


def test_a_mixture_may_only_grow():
    loader = mixture([10, 10], [1, 1])
    with pytest.raises(StateError, match="sizes"):
        grown(loader, mixture, [9, 20], [1, 1])
    with pytest.raises(StateError, match="appended=True"):
        mixture([10, 10, 5], [1, 1, 1]).load_state_dict(loader.state_dict())


def test_a_mixture_of_a_billion_rows_grows():
    def build(*sizes):
        dataset = data.ConcatDataset(map(range, sizes))
        return DataLoader(dataset, 8, sampler=MixtureSampler(dataset, [1, 1]))

    loader = build(10**9, 10**9)
    loader.seek(0, 10**9)
    rows = flat(take(grown(loader, build, 2 * 10**9, 10**9), 50))
    assert 100 < sum(10**9 <= row < 2 * 10**9 for row in rows) < 170


def test_a_mixture_grows_behind_the_open_rows_of_a_finished_epoch():
    first, loader = (loader_around(NATIVES["mixture"](n), n, auto_commit=False) for n in (14, 26))
    steps = take(first)
    first.commit(3)
    loader.load_state_dict(first.state_dict(), appended=True)
    assert [len(loader.indices_at(step)) for step in range(4)] == list(map(len, steps))
    assert [len(flat(take(loader))) for _ in range(2)] == [12, 26]


def test_a_source_whose_old_rows_have_moved_is_refused():
    def build(first):
        dataset = data.ConcatDataset([list(first), list("ABCDEF")])
        return DataLoader(dataset, 2, sampler=MixtureSampler(dataset, [1, 1]))

    grown(build("abcd"), build, "abcdef")
    with pytest.raises(StateError, match="other rows"):
        grown(build("abcd"), build, "efabcd")
