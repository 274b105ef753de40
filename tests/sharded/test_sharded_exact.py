"""Ranks that share lanes, and that tail="exact" lets stand at different places."""

import json
import random
import warnings
from functools import partial

import pytest

from seekloader import DataLoader, DataWarning, StateError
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


def unless(bad, sample):
    return sample // (sample not in bad)


@pytest.mark.parametrize("seed", range(25))
def test_batches_lost_to_errors_leave_each_other_sample_once_over_any_resumes(seed):
    chance = random.Random(seed)
    sizes = chance.choices(range(12), k=5)
    bad = {sample for sample in samples_of(sizes) if chance.random() < 0.3}
    options = {"transform": partial(unless, bad), "lanes": chance.randint(1, 4), "window": 3}
    make, seen, states = partial(stream_of, sizes, **options), [], None
    for steps in (*chance.choices(range(6), k=3), None):
        tail = "exact" if steps is not None else chance.choice(["exact", "pad"])
        layout = chance.randint(1, 4), chance.randint(1, 2)
        job = simulate(make, *layout, steps, states, tail=tail, max_errors=99)
        seen, states = seen + flat(job.steps), json.loads(json.dumps(job.states))
        if all(state["epoch"] for state in states):
            break
    assert sorted(seen) == sorted(set(samples_of(sizes)) - bad)


@pytest.mark.parametrize(("ranks", "lanes"), [(2, 1), (2, 3), (4, 2)])
@pytest.mark.parametrize("size", [8, 9, 11])
@pytest.mark.parametrize("late", [0, 1])
def test_a_last_step_that_only_some_ranks_committed_comes_once(ranks, lanes, size, late):
    make, seen, states = partial(stream_of, [size, 6, 6], lanes=lanes), [], []
    unbroken = simulate(make, ranks, 2, tail="exact").states
    for rank in range(ranks):
        loader = loader_of(make(), 2, rank, ranks, tail="exact", auto_commit=False)
        batches = list(loader)
        in_last_step = len(batches) == unbroken[rank]["step"]
        for batch in batches[: -1 if rank == late and in_last_step else None]:
            loader.commit()
            seen += batch
        states.append(loader.state_dict())
    if not all(state["epoch"] for state in states):
        seen += flat(simulate(make, 3, 1, None, states, tail="exact").steps)
    assert sorted(seen) == samples_of([size, 6, 6])


def test_a_rank_that_has_ended_the_epoch_still_saves_the_others_a_replay(tmp_path):
    read, states = Logged(count_up, tmp_path / "read"), []
    make = partial(stream_of, [4] * 30, read, lanes=3)
    for rank in range(2):
        real_rows(loader := loader_of(make(), 3, rank, 2, tail="exact"), 20 - rank)
        states.append(loader.state_dict())
    read.calls()
    assert len(flat(simulate(make, 1, 3, None, states).steps)) == 3 and len(read.calls()) <= 3


@pytest.mark.parametrize("endless", [False, True])
@pytest.mark.parametrize("tail", ["pad", "exact"])
def test_a_rank_that_has_left_the_epoch_early_is_not_in_step(endless, tail):
    make = partial(stream_of, [9] * 6, lanes=3, endless=endless)
    states = simulate(make, 2, 2, 3, tail=tail).states
    loader = loader_of(make(), 2, 0, 2, tail=tail)
    loader.load_state_dict(states)
    loader.seek(1, 4 * endless)
    with pytest.raises(StateError, match="share lanes"):
        loader.load_state_dict([loader.state_dict(), states[1]])


def one_rank_has_ended(steps):
    """The samples so far and the states, with rank 1 some steps into the epoch."""
    make = partial(stream_of, [10] * 8, lanes=2)
    ended, behind = (simulate(make, 2, 2, stop, tail="exact") for stop in (None, steps))
    return flat(ended.batches[0] + behind.batches[1]), [ended.states[0], behind.states[1]]


@pytest.mark.parametrize("steps", [0, 3])
def test_shards_appended_once_a_rank_has_ended_wait_for_the_next_epoch(steps):
    seen, states = one_rank_has_ended(steps)
    loader = loader_of(stream_of([10] * 10), tail="exact")
    loader.load_state_dict(states, appended=True)
    assert sorted(seen + flat(loader)) == samples_of([10] * 8)
    assert sorted(flat(loader)) == samples_of([10] * 10)
    with pytest.raises(StateError, match="any rank has begun"):
        loader_of(stream_of([10] * 10), 2, 0, 2).load_state_dict(states[0], appended=True)


@pytest.mark.parametrize("steps", [0, 3])
def test_going_back_gives_the_shards_of_a_rank_that_had_ended(steps):
    loader = loader_of(stream_of([10] * 8), tail="exact")
    loader.load_state_dict(one_rank_has_ended(steps)[1])
    assert sorted(flat(loader.preview())) == samples_of([10] * 8)
    loader.seek(0, 0)
    assert sorted(flat(loader)) == samples_of([10] * 8)


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("rank", [0, 1])
def test_every_later_state_knows_of_the_rank_that_had_ended(steps, rank):
    (seen, states), make = one_rank_has_ended(steps), partial(stream_of, [10] * 8)
    padded = simulate(make, 2, 2, 2, states)
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # of the replay
        rest = simulate(make, 1, 2, None, padded.states[rank])
    assert sorted(seen + flat(padded.steps + rest.steps)) == samples_of([10] * 8)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_between_epochs_does_not_speak_for_the_others(rank):
    state = one_rank_has_ended(0)[1][rank]
    with pytest.raises(StateError, match=r"only some ranks.*checks=False"):
        loader_of(stream_of([10] * 8)).load_state_dict(state)
    (loader := loader_of(stream_of([10] * 8), checks=False)).load_state_dict(state)
    assert sorted(flat(loader)) == samples_of([10] * 8)


def test_one_ranks_state_does_not_speak_for_those_that_share_its_lanes():
    make = partial(stream_of, [9] * 6, lanes=3)
    state = simulate(make, 2, 2, 3, tail="exact").states[1]
    loader_of(make(), 2, 1, 2, tail="exact").load_state_dict(state)
    for layout in ((2, 0, 2), (3, 1, 2), (2, 0, 1)):
        with pytest.raises(StateError, match=r"only some ranks.*gather_state"):
            loader_of(make(), *layout, tail="exact").load_state_dict(state)


@pytest.mark.parametrize("saved_with", ["exact", "pad"])
def test_no_rank_waits_for_one_that_resumes_with_nothing_left(saved_with):
    make = partial(stream_of, [4, 40], lanes=2, shuffle=False)
    first = simulate(make, 2, 2, 4, tail=saved_with)

    def run(rank):
        loader = DataLoader(make(), 2, collate_fn=list, tail="exact")
        loader.load_state_dict(first.states)
        return flat(loader), flat(loader)

    rest, second = zip(*run_ranks(2, run, timeout=30), strict=True)
    assert not rest[0]
    assert sorted(flat(first.steps) + rest[1]) == sorted(flat(second)) == samples_of([4, 40])
