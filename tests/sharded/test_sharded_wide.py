"""Runs of many lanes, whose ranks each keep track of their own. Here, any number is many."""

import random
import warnings
from collections import Counter
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from seekloader import DataLoader, DataWarning, StateError, Topology
from seekloader.orders.dealing import Layout
from seekloader.orders.mixture import as_shares
from seekloader.sharded import columns, front, lane_state, lengths, milestones, routes
from seekloader.sharded.filling import lend
from seekloader.sharded.front import LaneEnds
from seekloader.sharded.interleaving import Interleaving, interleaving_dealer
from seekloader.sharded.lanes import LaneDealer
from seekloader.sharded.stream import InterleavedStream
from tests.support.data import through_json
from tests.support.ranks import run_ranks
from tests.support.shards import (
    Logged,
    count_up,
    flat,
    loader_of,
    real_rows,
    samples_of,
    simulate,
    stream_of,
)
from tests.support.states import fields, forged

pytestmark = pytest.mark.filterwarnings("ignore:.*replays those lanes", "ignore:There is no proc")

STOPS = ["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"]
SIZES = [17, 0, 30, 9, 52, 14, 1, 25, 90, 12, 19, 8]


@pytest.fixture(autouse=True)
def all_are_wide(monkeypatch):
    monkeypatch.setattr(lane_state, "FEW_LANES", 0)
    monkeypatch.setattr(lengths, "_SOON_COUNTED", 0)
    monkeypatch.setattr(columns, "_ROWS", 8)
    monkeypatch.setattr(columns, "_FEW", 3)


def interleaved(sizes, weights, stop, read=count_up, **options):
    """Source `n` has the samples from 100,000 `n` on."""
    parts = [stream_of(own, read, 100 * n, **options) for n, own in enumerate(sizes)]
    return InterleavedStream(parts, Interleaving(as_shares(weights), stop, 5))


def check_interleaving(seen, sizes, weights, stop):
    every = [100_000 * n + sample for n, own in enumerate(sizes) for sample in samples_of(own)]
    taken = Counter(sample // 100_000 for sample in seen)
    assert any(taken[n] == sum(own) for n, own in enumerate(sizes))
    assert stop == "all_exhausted" or len(set(seen)) == len(seen)
    assert set(seen) <= set(every) and (stop == "first_exhausted" or len(set(seen)) == len(every))
    if stop == "first_exhausted" or (stop == "all_exhausted" and all(map(sum, sizes))):
        shares = as_shares(weights)
        assert all(abs(taken[n] - share * len(seen)) <= 2 for n, share in enumerate(shares))


def is_in_tail(state):
    return isinstance(fields(state)["extra"].get("uneven"), dict)


@given(st.data(), st.integers(1, 9), st.integers(1, 3))
def test_each_rank_gets_what_it_wants_and_at_home_if_it_can(data, partitions, members):
    ranks = partitions * members
    wants, left = (
        np.array(data.draw(st.lists(st.integers(0, most), min_size=size, max_size=size)))
        for most, size in ((4, ranks), (12, partitions))
    )
    left[-1] += max(wants.sum() - left.sum(), not left.any())
    found = [lend(wants, left, rank) for rank in range(ranks)]
    given = found[0][0]
    assert all((one == given).all() for one, _ in found) and (given <= left).all()
    places = [(part.partition, place) for _, own in found for part in own for place in part.places]
    assert sorted(places) == [(n, place) for n in range(partitions) for place in range(given[n])]
    assert [sum(len(part.places) for part in own) for _, own in found] == wants.tolist()
    if (wants.reshape(-1, partitions).sum(0) <= left).all():
        assert all(p.partition == n % partitions for n, (_, own) in enumerate(found) for p in own)


@pytest.mark.parametrize("seed", range(40))
def test_a_step_that_the_lanes_reach_does_not_depend_on_which_ends_are_known(seed):
    """So ranks that have heard of different ends plan the same steps."""
    chance = random.Random(seed)
    layout = Layout(chance.randint(1, 4), chance.randint(1, 6))
    dealer, firsts = LaneDealer(lanes := chance.randint(1, 12), layout, 0), lanes
    if seed % 4:
        stop, each = STOPS[seed % 4 - 1], chance.randint(1, 4)
        groups = tuple(each * chance.randint(1, 2) for _ in range(3))
        mix = Interleaving(as_shares([chance.choice([1, 1, 3]) for _ in groups]), stop, seed)
        firsts, groups = sum(groups), groups * (1 + (stop == "all_exhausted"))
        dealer = interleaving_dealer(mix, groups, layout, 0)
    every, sizes = LaneEnds(dealer.lanes), [chance.choice([0, 3, 8, 20]) for _ in range(firsts)]
    for lane, size in enumerate(sizes):
        every.add(lane, size)
    at = dealer.start(True)
    while at is not None:
        known, expected = LaneEnds(dealer.lanes), dealer.step(at, every)
        while (step := dealer.step(at, known)) is not None:
            needs = dealer.relies_on(step.after, known).counts()
            if not (short := np.flatnonzero(needs > every.limits).tolist()):
                break
            known.add(lane := chance.choice(short), sizes[lane])
        assert step == expected
        at = step and step.after


def chain(make, chance, size=4, **options):
    """An epoch over resumes on any ranks, from all ranks' states or from any one."""
    seen, state, tails = [], None, 0
    for steps in (*chance.choices(range(1, 9), k=5), None):
        job = simulate(make, chance.randint(1, 4), chance.randint(1, size), steps, state, **options)
        seen, state = seen + flat(job.steps), through_json(job.states)
        if all(one["epoch"] for one in state):
            break
        if "tail" not in options and chance.random() < 0.6:
            tails, state = tails + is_in_tail(state[0]), chance.choice(state)
    return seen, tails


def test_each_sample_comes_once_over_any_chain_of_resumes():
    tails = 0
    for seed in range(30):
        chance = random.Random(seed)
        sizes = chance.choices([0, 2, 9, 40], k=chance.randint(1, 10))
        make = partial(stream_of, sizes, lanes=chance.randint(1, 8), window=chance.randint(1, 9))
        seen, more = chain(make, chance, **({} if seed % 5 else {"tail": "exact"}))
        assert sorted(seen) == samples_of(sizes), seed
        tails += more
    assert tails > 10


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("seed", range(8))
def test_an_interleaving_keeps_its_shares_and_its_end_over_any_chain_of_resumes(stop, seed):
    chance = random.Random(seed)
    sizes = [chance.choices([0, 4, 9, 30], k=chance.randint(1, 6)) for _ in range(2 + seed % 2)]
    weights = [chance.choice([1, 1, 3]) for _ in sizes]
    make = partial(interleaved, sizes, weights, stop, lanes=chance.choice([None, 4, 6]), window=4)
    seen, _ = chain(make, chance, **({} if seed % 4 else {"tail": "exact"}))
    check_interleaving(seen, sizes, weights, stop)


@settings(max_examples=20)
@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 30), st.sampled_from([None, *STOPS]))
def test_a_ranks_own_state_gives_the_same_batches_and_only_the_last_is_short(
    ranks, size, cut, stop
):
    make = partial(stream_of, SIZES[:8], lanes=6, window=4)
    if stop:
        make = partial(interleaved, [SIZES[:4], SIZES[5:8]], [2, 1], stop, lanes=2, window=4)
    whole, first = (simulate(make, ranks, size, steps) for steps in (None, cut))
    assert all(len(step) == ranks * size for step in whole.steps[:-1])
    for rank, state in enumerate(first.states) if cut < len(whole.steps) else ():
        with warnings.catch_warnings(action="error", category=DataWarning):
            (loader := loader_of(make(), size, rank, ranks)).load_state_dict(state)
        assert first.batches[rank] + real_rows(loader) == whole.batches[rank]


@pytest.mark.parametrize("most_legs", [2, 16])
def test_skips_and_new_sizes_are_on_the_route_until_it_is_too_long(most_legs, monkeypatch):
    monkeypatch.setattr(front, "MAX_LEGS", most_legs)
    batches = iter(loader := loader_of(make_plain(), 2, 1, 3))
    for size, samples in [(2, 0), (3, 7), (3, 20), (1, 0), (1, 1)]:
        loader.batch_size = size
        loader.skip(samples)
        list(islice(batches, 3))
    state = through_json(loader.state_dict())
    assert is_in_tail(state) == (most_legs == 16)
    (resumed := loader_of(make_plain(), 2, 1, 3)).load_state_dict(state)
    assert resumed.state_dict() == loader.state_dict()
    assert list(resumed) == list(batches) != []


def make_plain(sizes=SIZES, read=count_up):
    return stream_of(sizes, read, lanes=6, window=4)


def test_a_state_that_is_not_yet_whole_can_be_saved_moved_and_added_to():
    first = simulate(make_plain, 3, 2, 20)
    rest = sorted(flat(simulate(make_plain, 1, 2, None, first.states).steps))
    for options in ({}, {"tail": "exact"}):
        again = simulate(make_plain, 2, 2, 0, first.states[2], **options).states
        assert sorted(flat(simulate(make_plain, 2, 3, None, again, **options).steps)) == rest
    (loader := loader_of(make_plain([*SIZES, 5]))).load_state_dict(first.states[0], appended=True)
    assert sorted(flat(loader)) == rest and sorted(flat(loader)) == samples_of([*SIZES, 5])
    (loader := loader_of(make_plain())).load_state_dict(first.states[0])
    assert sorted(flat(loader.preview())) == samples_of(SIZES)
    loader.skip(5)
    assert len(set(flat(loader)) & set(rest)) == len(rest) - 5


@pytest.mark.parametrize("steps", [0, 3])
def test_one_ranks_state_serves_after_a_resume_from_ranks_that_ended_apart(steps):
    make = partial(stream_of, [10] * 8, lanes=2)
    ended, behind = (simulate(make, 2, 2, stop, tail="exact") for stop in (None, steps))
    padded = simulate(make, 2, 2, 2, [ended.states[0], behind.states[1]])
    rest = simulate(make, 1, 2, None, padded.states[1])
    seen = ended.batches[0] + behind.batches[1] + padded.steps + rest.steps
    assert sorted(flat(seen)) == samples_of([10] * 8)


def test_a_survivor_retraces_nothing(monkeypatch):
    first = simulate(make_plain, 3, 2, 20)
    list(islice(batches := iter(loader := loader_of(make_plain(), 2, 1, 3)), 20))
    monkeypatch.setattr(routes, "retraced", None)
    loader.topology = Topology(0, 1)
    assert sorted(flat(first.steps) + flat(batches)) == samples_of(SIZES)


def test_lanes_of_other_lengths_are_not_taken_for_the_saved_ones():
    state = simulate(make_plain, 3, 2, 30).states[0]
    own = {sample // 1000 for sample in flat(simulate(make_plain, 3, 2, tail="exact").batches[0])}

    def read(shard):
        return count_up(shard if shard[0] in own else (shard[0], shard[1] + 1))

    (loader := loader_of(make_plain(read=read))).load_state_dict(state)
    with pytest.raises(StateError, match=r"lengths that they had.*gather_state"):
        next(iter(loader))


@pytest.mark.parametrize(
    "damage", [{"legs": []}, {"legs": [[0, 3, 120]]}, {"since": 120}, {"digest": 1}, {"since": "x"}]
)
def test_a_damaged_route_is_refused(damage):
    states = simulate(make_plain, 3, 2, 20).states
    extra = fields(states[0])["extra"]
    extra = extra | {"uneven": extra["uneven"] | damage}
    with pytest.raises(StateError):
        loader_of(make_plain()).load_state_dict([forged(state, extra=extra) for state in states])


def test_a_run_that_began_narrow_stays_so(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(lane_state, "FEW_LANES", 32)
        first, whole = (simulate(make_plain, 3, 2, steps) for steps in (1, None))
    assert first.steps + simulate(make_plain, 3, 2, None, first.states).steps == whole.steps
    assert simulate(make_plain, 3, 2).steps != whole.steps


LONG = [5 * size for size in SIZES]
JOBS = {
    "plain": partial(stream_of, LONG, lanes=6, window=16),
    "shared lanes": partial(stream_of, LONG, lanes=4, window=16),
    **{
        stop: partial(interleaved, [LONG[2:6], LONG[7:]], [1, 2], stop, lanes=3, window=16)
        for stop in STOPS
    },
}


def meet_at_each_step(loader, steps):
    rows = []
    for batch in islice(loader, steps):
        rows.append(batch[: len(batch) - loader.last_batch.padding])
        dist.barrier()
    return rows


@pytest.mark.parametrize(("job", "workers"), [*((job, 0) for job in JOBS), ("plain", 2)])
def test_real_ranks_resume_from_their_own_states_by_telling_each_other(job, workers, monkeypatch):
    """Any wait for a rank that has nothing more to say would time out."""
    monkeypatch.setattr(lengths, "PATIENCE", dict.fromkeys(lengths.PATIENCE, 100) | {"gone": 0})
    monkeypatch.setattr(routes, "retraced", None)
    met, found = milestones.Targets.met, []
    monkeypatch.setattr(
        milestones.Targets, "met", lambda *args: found.append(met(*args)) or found[-1]
    )
    whole = simulate(JOBS[job], 3, 4)

    def run(rank):
        warnings.simplefilter("error", DataWarning)
        rows, state, tails, part = [], None, 0, len(whole.steps) // 4
        for steps in (part, part, part + part // 2, None):
            loader = DataLoader(JOBS[job](), 4, collate_fn=list, seed=0, num_workers=workers)
            if state is not None:
                loader.load_state_dict(state)
                tails += is_in_tail(state)
            rows += meet_at_each_step(loader, steps)
            state = through_json(loader.state_dict())
        return rows, tails, sum(one is not None for one in found)

    batches, tails, targets = zip(*run_ranks(3, run, timeout=60), strict=True)
    assert list(batches) == whole.batches and min(tails) > 0 and min(targets) > 0


def test_real_ranks_replay_no_lane_from_their_own_states(tmp_path, monkeypatch):
    monkeypatch.setattr(lengths, "PATIENCE", dict.fromkeys(lengths.PATIENCE, 100) | {"gone": 0})
    sizes, read = [10] * 30 + [100, 200], Logged(count_up, tmp_path / "read")
    make = partial(stream_of, sizes, read, lanes=3, window=4, shuffle=False)
    first = simulate(make, 3, 2, 60)
    read.calls()

    def run(rank):
        (loader := DataLoader(make(), 2, collate_fn=list)).load_state_dict(first.states[rank])
        return meet_at_each_step(loader, None)

    rest = flat(flat(run_ranks(3, run, timeout=50)))
    assert is_in_tail(first.states[0]) and set(read.calls()) == {30, 31}
    assert sorted(flat(first.steps) + rest) == samples_of(sizes)


def test_real_ranks_retrace_one_ranks_state_together(monkeypatch):
    monkeypatch.setattr(lengths, "PATIENCE", dict.fromkeys(lengths.PATIENCE, 100) | {"gone": 0})
    firsts = {
        job: simulate(make, 2, 12, len(simulate(make, 2, 12).steps) - 4)
        for job, make in JOBS.items()
    }

    def run(rank):
        found = {}
        for job, make in JOBS.items():
            loader = DataLoader(make(), 4, collate_fn=list)
            loader.load_state_dict(firsts[job].states[1])
            found[job] = meet_at_each_step(loader, 3), loader.gather_state()
        return found

    found = run_ranks(3, run, timeout=60)
    for job, make in JOBS.items():
        expected = simulate(make, 3, 4, 3, firsts[job].states)
        assert is_in_tail(firsts[job].states[1])
        assert [own[job][0] for own in found] == expected.batches
        rests = (simulate(make, 1, 9, None, state) for state in (found[0][job][1], expected.states))
        assert next(rests).steps == next(rests).steps
