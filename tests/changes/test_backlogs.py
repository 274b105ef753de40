"""Open rows that a state names by their positions, or of which it holds only a rank's share."""

import copy
import json
import pickle
import random
from collections import Counter
from itertools import chain, islice, repeat

import pytest
from torch.utils import data

import seekloader
from seekloader import DataLoader, StateError, Topology
from seekloader.orders.backlog import Backlog
from seekloader.state import backlogs
from seekloader.state.format import decode
from tests.samplers.natives import NATIVES, loader_around
from tests.support.backlogs import as_if_large
from tests.support.data import Countdown, Rows, flat, take, through_json
from tests.support.ranks import run_ranks
from tests.support.states import fields, forged

SAMPLERS = NATIVES | {
    "custom": Countdown,
    "torch's batches": lambda size: data.BatchSampler(Countdown(size), 3, False),
}


def build(name, size, rank=0, ranks=1, batch_size=2, **arguments):
    arguments |= {"topology": Topology(rank, ranks), "auto_commit": False, "seed": 0}
    arguments |= {"collate_fn": list, "rng": None}
    if name == "torch's batches":
        arguments.pop("split", None)
        return DataLoader(Rows(size), batch_sampler=SAMPLERS[name](size), **arguments)
    return loader_around(SAMPLERS[name](size), size, batch_size, **arguments)


def rows_trained_over_resumes(name, seed):
    """Each run commits in one way, on a layout of its own. Also gives the kinds of saved parts."""
    chance, state, trained, saved = random.Random(seed), None, [], ""
    for runs_left in reversed(range(7)):
        ranks, size = chance.randint(1, 4), chance.randint(1, 3)
        layout = {"tail": chance.choice(["pad", "exact"])}
        if name == "random":
            layout["split"] = chance.choice(["stride", "block"])
        loaders = [build(name, 60, rank, ranks, size, **layout) for rank in range(ranks)]
        way = chance.choice(["same steps", "steps", "rows", "rows"]) if runs_left else "all"
        ahead, steps = chance.randint(2, 6), chance.sample(range(6), chance.randint(0, 2))
        for loader in loaders:
            if state is not None:
                loader.load_state_dict(state)
            count = {"same steps": ahead, "all": None}.get(way, chance.randint(2, 6))
            batches = chain.from_iterable(repeat(loader, 2 - loader.epoch))
            for number, batch in enumerate(islice(batches, count)):
                places = range(len(batch) - loader.last_batch.padding)
                if way == "rows":
                    places = [place for place in places if chance.random() < 0.25]
                elif way != "all" and not (
                    chance.random() < 0.3 if way == "steps" else number in steps
                ):
                    continue
                loader.commit(loader.last_batch.step, places if way == "rows" else None)
                trained += [batch[place] for place in places]
            loader.saved = through_json(loader.state_dict())
        state = [loader.saved for loader in loaders]
        saved += json.dumps([*map(fields, state)])
        if way == "same steps" and layout["tail"] == "pad":
            assert state == [state[0]] * ranks
            state = state[0]
    return trained, saved


@pytest.mark.parametrize("name", SAMPLERS)
def test_each_row_comes_once_however_the_ranks_commit(name, monkeypatch):
    as_if_large(monkeypatch)
    loader = build(name, 60)
    expected, saved = Counter(flat(list(loader) + list(loader))), ""
    for seed in range(6):
        trained, text = rows_trained_over_resumes(name, seed)
        assert Counter(trained) == expected, seed
        saved += text
    assert '"unsaved"' in saved
    assert name not in ("random", "mixture", "token-budget") or '"chosen"' in saved


def out_of_order(loader):
    """Its state with 15 steps open before one that is committed."""
    list(islice(batches := iter(loader), 16))
    loader.commit(15)
    return through_json(loader.state_dict()), batches


@pytest.mark.parametrize("name", NATIVES)
def test_positions_and_lists_go_on_alike_over_appended_and_excluded_rows(name, monkeypatch):
    def rest():
        first = build(name, 240, 1, 2)
        first.exclude([5, 6])
        _running = out_of_order(first)
        first.exclude(range(0, 240, 7))
        if name in ("random-long", "subset", "weighted-distinct"):  # These grow between epochs.
            second = build(name, 240, 1, 3)
        else:
            second = build(name, 300, 1, 3)
        second.load_state_dict(through_json(first.state_dict()), appended=True)
        second.exclude([1, 2, 3])
        third = build(name, len(second.dataset))
        third.load_state_dict(through_json(second.state_dict()))
        twins = copy.deepcopy(third), pickle.loads(pickle.dumps(third))
        return [list(loader) for loader in (second, third, *twins)]

    found = rest()
    monkeypatch.setattr(backlogs, "_LISTED_ROWS", 10**9)
    assert found == rest()


def test_redrawn_rows_and_a_distributed_samplers_come_again():
    for make in (
        lambda: seekloader.RandomSampler(range(99), True, 10**9),
        lambda: data.DistributedSampler(range(99), 1, 0),
    ):
        first, second = (
            DataLoader(Rows(99), 4, sampler=make(), seed=0, auto_commit=False) for _ in "12"
        )
        first.exclude([3, 4])
        steps = take(batches := iter(first), 16)
        first.commit(15)
        first.exclude(gone := range(0, 99, 5))
        second.load_state_dict(state := through_json(first.state_dict()))
        left = [row for row in flat(steps[:15]) if row not in gone] + flat(take(batches, 4))
        assert flat(take(second, 20))[: len(left)] == left
        assert "epoch" in str(fields(state)["backlogs"]) or "bitmaps" in fields(state)


@pytest.mark.parametrize("seed", range(8))
def test_a_mixtures_open_rows_stay_whatever_becomes_of_its_weights(seed):
    chance, loader = random.Random(seed), build("mixture", 3000, batch_size=40)
    loader.exclude(range(0, 3000, 9) if seed % 2 else [])
    batches, handed = iter(loader), []
    for _ in range(chance.choice([6, 40])):
        handed += next(batches)
        if chance.random() < 0.1:  # The same positions get other rows.
            loader.seek(0, max(loader.position - 70, 1))
        loader.sampler.set_weights([chance.randint(1, 9) for _ in range(3)])
    next(batches), loader.commit(loader.last_batch.step)
    (resumed := build("mixture", 3000, batch_size=40)).load_state_dict(loader.state_dict())
    assert flat(islice(resumed, len(handed) // 40)) == handed


def after_single_rows(ranks, size=10**4):
    """The states of ranks that have each committed rows at random, and the rows that are open."""
    chance, states, left = random.Random(0), [], []
    for rank in range(ranks):
        loader = build("random", size, rank, ranks, 64)
        for step, batch in enumerate(islice(batches := iter(loader), 8)):
            loader.commit(step, done := chance.sample(range(64), 20))
            left += [row for place, row in enumerate(batch) if place not in done]
        states.append(loader.state_dict())
        del batches
    return states, left


def test_a_run_stops_saving_what_it_took_over_once_that_is_well_behind():
    states, left = after_single_rows(16, 10**5)
    (loader := build("random", 10**5, 0, 128, 4)).load_state_dict(states)
    batches, rows = iter(loader), []
    for step in range(8, 100):
        next(batches), loader.commit()
        rows += loader.indices_at(step)
        if step == 30:
            soon = loader.state_dict()
    assert sorted(rows[: len(left)]) == sorted(left)
    assert "bitmaps" in fields(soon) and "bitmaps" not in fields(loader.state_dict())
    (again := build("random", 10**5, 0, 128, 4)).load_state_dict(loader.state_dict())
    assert next(iter(again)) == next(batches)
    assert again.indices_at(30) == loader.indices_at(30)
    with pytest.raises(ValueError, match="earlier checkpoint"):
        again.indices_at(8)


def test_shares_of_different_runs_are_refused(monkeypatch):
    as_if_large(monkeypatch)
    states = []
    for rank in range(2):
        first, loader = build("random", 99, rank, 2), build("random", 99, rank, 2)
        first.exclude([98] * rank)
        loader.load_state_dict(out_of_order(first)[0])
        loader.exclude([98])
        list(islice(batches := iter(loader), 2))
        loader.commit(16, [0])
        states.append(loader.state_dict())
        del batches
    with pytest.raises(StateError, match="do not fit together"):
        build("random", 99).load_state_dict(states)
    with pytest.raises(StateError, match="gather_state"):
        build("random", 99).load_state_dict(states[0])


@pytest.mark.parametrize(
    "part",
    [
        {"epoch": [0, 0, 0, 100]},
        {"epoch": [0, 1, 0, 60]},
        {"epoch": [0, 0, 60, 60]},
        {"epoch": [0, 0, 60]},
        {"chosen": [0, 0, 0, 60, 0]},
        {"chosen": [0, 0, 0, 60, 1]},
        {"unsaved": [0, 0, 60, 0, 0, 60]},
        {"listed": [[], []]},
        {"other": []},
        7,
    ],
)
def test_a_damaged_part_is_refused(part):
    state, _ = out_of_order(build("random", 99, 0, 2))
    assert fields(state)["backlogs"] == [[16, [{"epoch": [0, 0, 0, 60]}]]]
    assert len(decode(state).place.backlog.rows) == 60
    with pytest.raises(StateError, match="damaged"):
        damaged = forged(state, backlogs=[[16, [part]]], bitmaps=[[0, "x"]])
        build("random", 99).load_state_dict(damaged)


def resume_from_own_states(rank):
    loader, resumed = (DataLoader(Rows(400), 4, shard=True, auto_commit=False) for _ in "12")
    list(islice(batches := iter(loader), 16))
    loader.commit(15), loader.commit(rank)
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="open, appended and excluded rows"):
        list(resumed)
    return next(batches) is not None


def test_ranks_that_have_committed_differently_cannot_go_on_from_their_own_states():
    assert run_ranks(2, resume_from_own_states, timeout=60) == [True, True]


def test_one_rank_saves_a_backlog_that_takes_more_room_than_its_list(monkeypatch):
    """Rows that lie far apart do."""
    monkeypatch.setattr(Backlog, "cost", 10**6)
    state, trained = None, []
    for places, steps in ([0], 20), ([1], 3), (None, None):
        loader = build("random", 200, batch_size=4)
        if state is not None:
            loader.load_state_dict(state)
        for batch in islice(batches := iter(loader), steps):
            loader.commit(loader.last_batch.step, places)
            trained += batch if places is None else [batch[place] for place in places]
        state = through_json(loader.state_dict())
        del batches
    assert sorted(trained) == list(range(200))
