"""What a table costs as ranks, commits, exclusions and changes of layout grow, and its limits.

Costs are counts and sizes, and never times.
"""

import json
import random
import sys
import tracemalloc
from collections import Counter
from functools import partial
from itertools import chain, count, islice, repeat

import numpy as np
import pytest
import torch.distributed as dist

import seekloader
from seekloader import DataLoader, StateError, Topology
from seekloader.orders import edits, order
from seekloader.samplers import editing
from seekloader.state import commits
from seekloader.state.format import decode, encode
from seekloader.tools.cli.main import main
from tests.samplers.natives import NATIVES, loader_around, sources_of
from tests.support.data import Countdown, Counting, Rows, flat, take, through_json
from tests.support.ranks import run_ranks
from tests.support.states import fields, forged
from tests.support.streams import Continues


def size_of(state):
    return len(json.dumps(state))


def cost_of(function):
    """The calls that it makes, in Python and C, and the most bytes that it holds."""
    calls = count()
    tracemalloc.start()
    sys.setprofile(lambda *_: next(calls))
    try:
        function()
        return np.array([next(calls), tracemalloc.get_traced_memory()[1]])
    finally:
        sys.setprofile(None)
        tracemalloc.stop()


def by_hand(rank, ranks, kind="shuffle", batch_size=8, grown=False):
    size = 10**8 + 10**6 * grown
    arguments = {"auto_commit": False, "seed": 0, "rng": None, "collate_fn": list}
    arguments |= {"topology": Topology(rank, ranks)}
    if kind == "mixture":
        arguments["sampler"] = seekloader.MixtureSampler(sources_of(*[size // 10] * 10), [1] * 10)
    arguments |= {"shuffle": kind != "mixture", "split": "block" if kind == "blocks" else None}
    return DataLoader(range(size), batch_size, **arguments)


def with_open_steps(loader, step=7, rows=(1,)):
    batches = iter(loader)
    handed = list(islice(batches, 8))
    loader.commit(step, rows)
    return batches, handed


@pytest.mark.parametrize("kind", ["shuffle", "blocks", "mixture"])
def test_one_ranks_state_and_step_do_not_grow_with_the_ranks(kind):
    def costs(ranks):
        batches, _ = with_open_steps(loader := by_hand(3, ranks, kind))

        def steps():
            for _ in islice(batches, 8):
                loader.commit(loader.last_batch.step, [0])

        return [size_of(loader.state_dict()), *cost_of(steps), *cost_of(loader.state_dict)]

    few, many = costs(64), costs(4096)
    assert all(np.array(many) <= 2 * np.array(few)), (few, many)


def costs_with_steps_out_of_order(ranks, kind, change):
    """Sizes, calls and bytes held: in the run that saves, and in one that takes its rows over."""
    loader, resumed = by_hand(3, ranks, kind), by_hand(3, ranks, kind, grown=change == "appended")
    if change == "excluded before":
        loader.exclude(range(0, 10**6, 10**4))
    if change == "epoch's end":
        loader.seek(0, 10**8 - 8 * ranks * 8 + 5)
    batches, handed = with_open_steps(loader, rows=None)
    if change == "excluded":
        loader.exclude(handed[2])
    elif change == "batch size":
        loader.batch_size = 4
    elif change == "weights":
        loader.sampler.set_weights([2] + [1] * 9)
    next(batches, None)
    costs = [*cost_of(loader.state_dict), size_of(state := loader.state_dict())]
    costs += [*cost_of(lambda: resumed.load_state_dict(state, appended=change == "appended"))]
    return costs + costs_of_going_on(resumed, iter(resumed), None)


def costs_of_going_on(loader, batches, rows):

    def steps():
        for _ in islice(batches, 2):
            loader.commit(loader.last_batch.step, rows)

    steps(), loader.state_dict()
    return [*cost_of(steps), *cost_of(loader.state_dict), size_of(loader.state_dict())]


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        *(("shuffle", change) for change in (None, "appended", "batch size", "epoch's end")),
        *(("shuffle", change) for change in ("excluded before", "excluded")),
        *(("mixture", change) for change in (None, "weights", "excluded")),
        ("blocks", None),
    ],
)
def test_whole_steps_out_of_order_do_not_grow_with_the_ranks(kind, change):
    few, many = (costs_with_steps_out_of_order(ranks, kind, change) for ranks in (64, 4096))
    assert all(np.array(many) <= 2 * np.array(few)), (few, many)


def with_rows_left_open(ranks, share):
    """What a join gives where a random `share` of the rows of 8 steps is open."""
    _running = with_open_steps(loader := by_hand(0, ranks), rows=None)
    state = decode(loader.state_dict())
    rows = state.place.backlog
    rows = rows.only(np.flatnonzero(np.random.default_rng(0).random(rows.size) < share))
    place = state.place._replace(backlog=rows).recorded()
    return encode(state._replace(place=place, open_rows=None))


@pytest.mark.parametrize("excludes", [False, True])
def test_a_rank_that_commits_single_rows_saves_only_its_share_of_a_backlog(excludes):
    def costs(ranks):
        state = with_rows_left_open(ranks, 0.9)
        assert size_of(state) < 1000 + ranks * 8 * 7 / 5  # Nothing takes less than a bit a row.
        (loader := by_hand(3, ranks)).load_state_dict(state)
        found = costs_of_going_on(loader, batches := iter(loader), [1])
        if excludes:
            loader.exclude(next(batches))
        return [*found, size_of(loader.state_dict())]

    few, many = costs(64), costs(4096)
    assert all(np.array(many) <= 2 * np.array(few)), (few, many)


@pytest.mark.parametrize("kind", ["stateful", "stream"])
def test_data_that_is_committed_in_order_does_not_grow_with_the_ranks(kind):
    def costs(ranks):
        dataset = partial(Counting, 10**8) if kind == "stateful" else partial(Continues, 10**3)
        arguments = {"topology": Topology(3, ranks), "shard": kind == "stateful", "seed": 0}
        loader, resumed = (DataLoader(dataset(), 8, auto_commit=False, **arguments) for _ in "12")
        _running = with_open_steps(loader, 0, None)
        load = partial(resumed.load_state_dict, loader.state_dict())
        return [
            *cost_of(loader.commit),
            *cost_of(load),
            *costs_of_going_on(resumed, iter(resumed), None),
        ]

    few, many = costs(64), costs(4096)
    assert all(np.array(many) <= 2 * np.array(few)), (few, many)


def test_a_joined_state_grows_linearly_and_loses_no_row():
    def joined(ranks):
        states, open_rows = [], []
        for rank in range(ranks):
            loader = by_hand(rank, ranks)
            # Some stand behind the others, and some have committed only a whole step.
            step, rows = (7, None) if rank == 5 else (7 - rank % 3, [rank % 8])
            _running, handed = with_open_steps(loader, step, rows)
            states.append(through_json(loader.state_dict()))
            done = handed[step] if rows is None else [handed[step][rows[0]]]
            open_rows += set(flat(handed)) - set(done)
        (loader := by_hand(0, 1)).load_state_dict(states)
        state = loader.state_dict()
        assert Counter(decode(state).place.backlog.rows) == Counter(open_rows)
        return size_of(state), sum(map(size_of, states))

    assert all(np.array(joined(64)) <= 8.5 * np.array(joined(8)))


def gather_and_count(rank):
    loader = by_hand(rank, 3)
    _running = with_open_steps(loader, 7 - rank)
    exchanged, all_gather = [], dist.all_gather_object

    def counting(values, value, group):
        all_gather(values, value, group)
        exchanged.append(len(repr(values)))

    dist.all_gather_object = counting
    return loader.gather_state(), loader.state_dict(), sum(exchanged)


def test_a_gather_sends_the_states_to_one_rank_only():
    gathered, own, exchanged = zip(*run_ranks(3, gather_and_count, timeout=60), strict=True)
    assert gathered[0] == gathered[1] == gathered[2]
    assert len(decode(gathered[0]).place.backlog.rows) == 3 * 63
    assert max(exchanged) < min(map(size_of, own)) / 10


class Forgetful(Countdown):
    """Its second run of an epoch is not its first."""

    turn = 0

    def __iter__(self):
        return ((row + self.turn) % self.size for row in range(self.size))


@pytest.mark.parametrize("turn", [0, 1])
def test_a_custom_samplers_large_steps_are_found_again_or_refused(monkeypatch, turn):
    monkeypatch.setattr(commits, "_FEW_ROWS", 2)
    build = partial(DataLoader, Rows(40), 2, auto_commit=False, collate_fn=list, seed=0)
    loaders = [build(sampler=Forgetful(40), topology=Topology(rank, 2)) for rank in range(2)]
    passes = [with_open_steps(loaders[0], 5)[0], iter(loaders[1])]
    states = [loader.state_dict() for loader in loaders]
    assert all(len(step[1]) == 1 for step in fields(states[0])["listing"][3]), passes
    (sampler := Forgetful(40)).turn = turn
    resumed = build(sampler=sampler)
    if turn:
        with pytest.raises(StateError):
            resumed.load_state_dict(states)
    else:
        resumed.load_state_dict(states)
        assert sorted(flat(resumed)) == [row for row in range(40) if row != 21]


def test_a_commit_is_linear_in_its_rows():
    def cost(rows):
        batches = iter(loader := by_hand(0, 1, batch_size=rows))
        next(batches)
        return cost_of(lambda: loader.commit(0, range(rows - 1)))

    few, many = cost(200), cost(20_000)
    assert many[0] <= 100 * few[0]
    assert many[1] <= 60 * 20_000  # Each place is an int in a list, and a few bytes.


def large(kind):
    size = 3 * 10**6
    sampler = {
        "shuffle": lambda: seekloader.RandomSampler(range(size)),
        "two shuffles": lambda: seekloader.RandomSampler(range(size), num_samples=2 * size),
        "draws": lambda: seekloader.RandomSampler(range(size), True),
        "blocks": lambda: seekloader.BlockShuffleSampler(range(size), 100),
        "mixture": lambda: seekloader.MixtureSampler(sources_of(size // 3, size // 3 * 2), [1, 1]),
    }[kind]()
    return DataLoader(range(size), 8, sampler=sampler, seed=0, rng=None)


@pytest.mark.parametrize("kind", ["shuffle", "two shuffles", "draws", "blocks", "mixture"])
def test_an_exclusion_does_not_cost_by_the_rows_excluded_before(kind):
    loader, before = large(kind), 500_000
    loader.exclude(np.arange(before) * 6)
    batches = iter(loader)
    next(batches), loader.exclude([1]), next(batches)
    if kind == "mixture":  # It finds the earlier rows a part of the epoch at a time, once each.
        loader.exclude(range(2, 3 * 10**6, 6000)), next(batches)

    def exclude_and_step():
        for row in range(7, 3 * 10**6, 300_000):
            loader.exclude([row])
            next(batches)

    assert cost_of(exclude_and_step)[1] < before  # One copy of them would take 8 times that.
    (resumed := large(kind)).load_state_dict(loader.state_dict())
    assert take(resumed, 2) == take(batches, 2)


@pytest.mark.parametrize("name", NATIVES)
def test_rows_excluded_a_few_at_a_time_give_what_a_resumed_run_finds_at_once(name, monkeypatch):
    monkeypatch.setattr(edits, "_SHORT", 1)
    chance, build = random.Random(name), lambda: loader_around(NATIVES[name](300), 300, seed=0)
    loader, seen, gone = build(), [], set()
    batches = chain.from_iterable(repeat(loader))
    loader.exclude(range(0, 300, 5))
    for _ in range(40):
        for _ in range(chance.choice([0, 1, 1, 3])):
            loader.exclude(rows := chance.sample(range(300), chance.choice([1, 1, 2, 9])))
            gone.update(rows)
        (resumed := build()).load_state_dict(through_json(loader.state_dict()))
        seen += take(batches, 1)
        assert seen[-1] == take(chain(resumed, resumed), 1)[0]
        assert gone.isdisjoint(seen[-1])
    assert [resumed.indices_at(step) for step in range(40)] == seen


def test_an_epoch_becomes_too_long_to_search_at_the_same_row_however_they_come(monkeypatch):
    for module in (edits, order):
        monkeypatch.setattr(module, "MAX_FOUND", 10)

    def build():
        sampler = seekloader.RandomSampler(range(2**20), num_samples=2**21)
        return DataLoader(range(2**20), 1, sampler=sampler, seed=0)

    loader, lengths = build(), []
    for row in range(7):
        loader.exclude([row])
        (resumed := build()).load_state_dict(loader.state_dict())
        assert len(resumed) == len(loader)
        lengths.append(2**21 - len(loader))
    assert lengths == [2, 4, 6, 8, 10, 0, 0]


def test_many_exclusions_leave_a_bounded_number_of_edits():
    batches = iter(loader := large("shuffle"))
    next(batches)
    for row in range(3000):
        loader.exclude([row])
        if row > 1500:
            next(batches)
    place = decode(loader.state_dict()).place
    assert len(place.edits) < 1200
    assert edits.excluded(place.edits).tolist() == list(range(3000))


@pytest.mark.parametrize("regular", [True, False])
def test_every_step_of_a_ramp_is_found_in_a_small_state(regular, tmp_path, capsys):
    def build():
        return DataLoader(range(40_000), 1, True, seed=0, rng=None, collate_fn=list)

    chance, loader, seen = random.Random(0), build(), []
    batches = chain.from_iterable(repeat(loader))
    for change in range(1, 1001):
        seen += islice(batches, 1 if regular else chance.randint(1, 3))
        loader.batch_size = change + 1 if regular else chance.randint(1, 40) * 2 + change % 2
        if change % 100 == 0:
            loader.skip(5)
    state = through_json(loader.state_dict())
    assert size_of(state) < (5000 if regular else 8000)
    (resumed := build()).load_state_dict(state)
    assert resumed.state_dict() == state
    assert [resumed.indices_at(step) for step in range(len(seen))] == seen
    (path := tmp_path / "state.json").write_text(json.dumps(state))
    assert main(["inspect", str(path), "--step", "3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["indices"] == seen[3]
    for earlier in ("x", 7, fields(state)["earlier"][:-10]):
        with pytest.raises(StateError, match="damaged"):
            resumed.load_state_dict(forged(state, earlier=earlier))


def test_a_step_costs_no_more_after_a_ramp():
    def cost(changes):
        batches = iter(loader := DataLoader(range(10**6), 1, True, seed=0, rng=None))
        for change in range(changes):
            loader.batch_size = 2 + change % 2
            next(batches)
        return cost_of(lambda: list(islice(batches, 50)))[0]

    assert cost(1000) <= cost(2) * 1.05


def test_what_is_past_a_limit_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(editing, "MAX_EXCLUDED", 10**5)
    _running = with_open_steps(loader := by_hand(0, 1))
    state = loader.state_dict()
    for call, message in [
        (lambda: loader.exclude(count()), "at most"),
        (lambda: loader.exclude(repeat(1)), "at most"),
        (lambda: loader.exclude(range(10**30)), "at most"),
        (lambda: loader.commit(0, count()), "no row 8"),
        (lambda: loader.commit(0, repeat(1)), "twice"),
        (lambda: loader.commit(0, range(10**10)), "no row 8"),
        (lambda: next(iter(DataLoader(range(10**13), 10**12))), "limit"),
        (lambda: next(iter(DataLoader(range(9), 10**12, sampler=count()))), "limit"),
        (lambda: setattr(loader, "batch_size", 10**12), "limit"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert loader.state_dict() == state


def test_more_ranks_than_a_state_can_hold_are_refused():
    with pytest.raises(ValueError, match="at most 16777216"):
        Topology(0, 10**9)


def test_one_batch_of_all_rows_may_be_asked_for_by_any_size():
    loader, resumed = (DataLoader(range(5), sys.maxsize) for _ in "12")
    assert take(loader) == [[0, 1, 2, 3, 4]]
    resumed.load_state_dict(loader.state_dict())
    assert resumed.indices_at(0) == [0, 1, 2, 3, 4]


def test_a_mixture_skips_any_distance_at_once_unless_its_epochs_must_be_counted():
    loader = loader_around(NATIVES["mixture"](100), 100, seed=0)
    loader.skip(10**15)
    assert (loader.epoch, sum(loader.sampler.consumed)) == (10**13, 10**15)
    take(loader, 2)
    loader.exclude([3])
    state = loader.state_dict()
    for call in (loader.skip, loader.indices_at):
        with pytest.raises(ValueError, match="limit"):
            call(10**15)
    assert loader.state_dict() == state
