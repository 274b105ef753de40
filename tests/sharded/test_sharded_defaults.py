"""What a sharded stream gives by default: well mixed, unrepeated, and in bounded memory."""

import os
import random
import weakref
from collections import Counter
from functools import partial
from itertools import count, islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from seekloader import DataLoader, ShardedStream, StateError
from tests.support.ranks import outcome, run_ranks
from tests.support.shards import (
    Logged,
    count_up,
    flat,
    loader_of,
    noisy,
    real_rows,
    samples_of,
    simulate,
    stream_of,
)
from tests.support.states import fields


def shards_in(samples):
    return len({sample // 1000 for sample in samples})


def arranged(make, ranks, workers):
    """The state with which a job on this layout begins. It can be read on without the workers."""
    return loader_of(make(), 1, 0, ranks, num_workers=workers).state_dict()


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
class TestOnAnyLayout:
    layouts = (st.integers(1, 4), st.integers(0, 4))

    @settings(max_examples=40)
    @given(st.integers(1, 45), *layouts, st.booleans())
    def test_a_step_draws_on_ten_shards_or_on_all(self, shards, ranks, workers, endless):
        make = partial(stream_of, [120] * shards, endless=endless)
        job = simulate(make, ranks, 24 // ranks, 3, arranged(make, ranks, workers))
        assert min(map(shards_in, job.steps)) >= min(shards, 10)

    @pytest.mark.parametrize(("shards", "workers"), [(4, 8), (10, 10), (16, 16), (13, 16)])
    @pytest.mark.parametrize("endless", [False, True])
    def test_so_does_a_step_that_is_smaller_than_the_lanes(self, shards, workers, endless):
        make = partial(stream_of, [120] * shards, transform=abs, endless=endless)
        job = simulate(make, 4, 3 if shards > 4 else 1, 8, arranged(make, 4, workers))
        assert min(map(shards_in, job.steps)) >= min(shards, 10)

    @settings(max_examples=25)
    @given(st.integers(1, 25), st.integers(0, 4), st.integers(1, 9), st.integers(0, 99))
    def test_on_one_rank_a_small_source_repeats_nothing_early(self, shards, workers, weight, seed):
        rows = -(-100 // shards)

        def make():
            small, large = stream_of([rows] * shards), stream_of([999] * 40, first=30)
            return ShardedStream.mix([small, large], [weight, 5])

        state = loader_of(make(), num_workers=workers, seed=seed).state_dict()
        seen = [row for row in flat(simulate(make, 1, 20, 40, state).batches[0]) if row < 30_000]
        first = seen[: int(0.94 * rows * shards)]
        assert len(set(first)) == len(first) < len(seen)

    @settings(max_examples=40)
    @given(st.integers(1, 25), st.none() | st.integers(1, 12), *layouts, st.booleans())
    def test_equal_shards_repeat_nothing_until_nearly_all_has_come(
        self, shards, lanes, ranks, workers, shuffle
    ):
        rows = -(-400 // shards)
        make = partial(stream_of, [rows] * shards, lanes=lanes, shuffle=shuffle, endless=True)
        steps = int(0.94 * rows * shards) // 12
        seen = flat(simulate(make, ranks, 12 // ranks, steps, arranged(make, ranks, workers)).steps)
        assert len(set(seen)) == len(seen) == 12 * steps

    @settings(max_examples=40)
    @given(
        st.lists(st.integers(0, 30), min_size=1, max_size=6),
        st.none() | st.integers(1, 12),
        *layouts,
        st.integers(1, 5),
    )
    def test_an_epoch_repeats_fewer_samples_than_there_are_ranks(
        self, sizes, lanes, ranks, workers, size
    ):
        make = partial(stream_of, sizes, lanes=lanes, window=5)
        job = simulate(make, ranks, size, None, arranged(make, ranks, workers))
        assert sorted(flat(job.steps)) == samples_of(sizes)
        dealt = sum(ranks * max(map(len, step)) for step in zip(*job.batches, strict=True))
        assert dealt - sum(sizes) < ranks

    @settings(max_examples=25)
    @given(st.lists(st.integers(1, 13), min_size=2, max_size=3), *layouts, st.integers(1, 4))
    def test_a_mixture_resumes_on_other_ranks(self, counts, ranks, workers, later):
        def make():
            streams = [stream_of([9] * n, first=20 * at, window=4) for at, n in enumerate(counts)]
            return ShardedStream.mix(streams, range(1, len(counts) + 1))

        run = partial(simulate, make, ranks, 12 // ranks, state=arranged(make, ranks, workers))
        first = run(steps=7)
        rest = simulate(make, later, 12 // later, 7, first.states)
        assert first.steps + rest.steps == run(steps=14).steps


@pytest.mark.parametrize("shards", [10, 12, 25, 40])
def test_every_whole_batch_of_an_epoch_has_ten_shards(shards):
    batches = list(loader_of(stream_of([64] * shards), 32))
    assert min(map(shards_in, batches)) >= 10


def test_an_endless_stream_with_shards_left_over_stays_mixed():
    assert (
        min(
            map(
                shards_in,
                real_rows(loader_of(stream_of([30] * 13, lanes=10, endless=True), 10), 90),
            )
        )
        == 10
    )


def test_each_source_of_a_mixture_has_the_lanes_that_it_would_have_alone(tmp_path):
    read = Logged(count_up, tmp_path / "read")
    streams = [stream_of([99] * 40), stream_of([999], read, 50), stream_of([99] * 3, first=60)]
    batch = next(iter(loader_of(ShardedStream.mix(streams, [2, 1, 1]), 32)))
    assert shards_in(batch) == 10 + 1 + 3 and read.calls() == [50]


def test_torchs_own_loader_gets_mixed_batches_too():
    batch = next(iter(torch.utils.data.DataLoader(stream_of([50] * 30), 32)))
    assert shards_in(batch.tolist()) == 10


def test_on_real_ranks_nothing_repeats():
    def one_file_in_a_mixture():
        one = ShardedStream(["one"], lambda _: iter(range(-20_000, 0)))
        mixture = ShardedStream.mix([stream_of([999] * 16), one], [1, 3])
        rows = flat(real_rows(DataLoader(mixture, 256, num_workers=2, collate_fn=list), 22))
        return [row for row in rows if row < 0]

    def run(rank):
        uneven = list(DataLoader(stream_of([100, 901]), 4, collate_fn=list))
        few = real_rows(DataLoader(stream_of([50, 31, 7]), 4, num_workers=2, collate_fn=list))
        return one_file_in_a_mixture(), flat(uneven), flat(few)

    mixed, uneven, few = map(flat, zip(*run_ranks(2, run, timeout=60), strict=True))
    assert len(set(mixed)) == len(mixed) > 8192
    assert sorted(set(uneven)) == samples_of([100, 901]) and len(uneven) == 1002
    assert sorted(few) == samples_of([50, 31, 7])


def with_process(sample):
    return sample, os.getpid()


@pytest.mark.parametrize("shuffle", [False, True])
def test_one_file_keeps_two_workers_busy(shuffle):
    stream = stream_of([100], transform=with_process, shuffle=shuffle, window=16)
    batches = list(loader_of(stream, 10, num_workers=2))
    assert all([*Counter(pid for _, pid in batch).values()] == [5, 5] for batch in batches)
    samples = [sample for sample, _ in flat(batches)]
    assert sorted(samples) == [*range(100)] and shuffle == (samples != sorted(samples))


def test_a_samples_noise_does_not_depend_on_who_shares_its_shard():
    noise = (flat(loader_of(stream_of([9, 5], transform=noisy, lanes=n))) for n in (2, 5))
    assert sorted(next(noise)) == sorted(next(noise))


@pytest.mark.parametrize("cut", [1, 3, 4])
def test_a_shared_shard_that_broke_ends_there_after_a_resume(cut):
    def breaks(shard):
        return (sample // (sample != 22) for sample in count_up(shard))

    make = partial(stream_of, [40], lanes=3, window=8)
    first = simulate(partial(make, breaks), 1, 5, cut, max_errors=1)
    read = count_up if cut == 4 else breaks  # By then, every lane has come to the break.
    rest = simulate(partial(make, read), 2, 2, None, first.states, max_errors=1)
    assert sorted(flat(first.steps + rest.steps)) == [*range(22)]


def test_lanes_that_share_a_shard_must_find_it_in_one_order():
    def make(generator=None, **options):
        def read(shard):
            return iter((generator or random.Random()).sample(range(200), 200))

        return DataLoader(ShardedStream([0], read, lanes=2), 4, collate_fn=list, **options)

    with pytest.raises(RuntimeError, match=r"share a shard.*another order"):
        list(make())
    assert len(flat(make(checks=False))) == 200
    assert sorted(flat(make(random))) == [*range(200)]  # The global generators are seeded.
    found = run_ranks(2, lambda _: outcome(real_rows, make(), 5), timeout=50)
    assert "share a shard" in str(found)


@pytest.mark.parametrize("options", [{}, {"endless": True}, {"lanes": 32}, {"window": 1024}])
def test_a_process_holds_no_more_samples_than_with_one_lane(options):
    alive = Counter()

    class Sample:
        def __init__(self):
            alive["now"] += 1
            alive["most"] = max(alive["most"], alive["now"])

        def __del__(self):
            alive["now"] -= 1

    stream = ShardedStream(range(32), lambda _: (Sample() for _ in range(1100)), **options)
    assert sum(islice(loader_of(stream, 32, collate_fn=len), 120)) == 3840
    assert 1000 < alive["most"] <= 1.25 * 1024


def test_the_samples_of_a_list_are_let_go_as_they_are_given():
    alive = weakref.WeakSet()

    def read(_):
        alive.update(samples := [torch.zeros(()) for _ in range(100)])
        return samples

    held = [len(alive) for _ in loader_of(ShardedStream(range(20), read), 50, collate_fn=len)]
    assert held[10] < 600 and max(held) <= 1100


def test_a_resume_replays_only_the_lanes_of_the_batch_that_is_due(tmp_path):
    make = partial(stream_of, [500] * 16, read := Logged(count_up, tmp_path / "read"))
    first = simulate(make, 1, 4, 100)
    read.calls()
    assert sorted(row // 1000 for row in simulate(make, 1, 4, 1, first.states).steps[0]) == sorted(
        read.calls()
    )


def test_a_loaded_states_window_wins_unless_one_is_given():
    make = partial(stream_of, [300] * 10)
    whole, first = simulate(make, 2, 8, 60), simulate(make, 2, 8, 30)
    assert fields(first.states[0])["params"]["window"] == [1024 // 5]
    assert simulate(make, 1, 16, 30, first.states).steps == whole.steps[30:]
    with pytest.raises(StateError, match="window"):
        simulate(partial(make, window=1024), 1, 16, 1, first.states)


def test_a_window_that_lanes_have_divided_must_stay_as_it_was_passed():
    make = partial(stream_of, [300] * 10, window=100)
    whole, first = simulate(make, 2, 8, 60), simulate(make, 2, 8, 30)
    for window in (100, None):
        rest = simulate(partial(make, window=window), 1, 16, 30, first.states)
        assert rest.steps == whole.steps[30:]
    with pytest.raises(StateError, match="window"):
        simulate(partial(make, window=20), 1, 16, 1, first.states)


def test_what_would_never_end_is_refused_at_once():
    with pytest.raises(ValueError, match=r"too many for 4 shard.*at most 16384"):
        stream_of([5] * 4, lanes=2**20)
    with pytest.raises(ValueError, match=r"too many for 1 rank.*at most 4096"):
        next(iter(loader_of(ShardedStream(range(10**5), range, lanes=10**5))))
    for shards in (range(10**12), range(10**30), count(), (f"{n}.tar" for n in count())):
        with pytest.raises(ValueError, match="too many shards"):
            ShardedStream(shards, range)
    for stream in (ShardedStream.mix([stream_of([5])] * 2, [1, 2]), stream_of([5], endless=True)):
        batches = iter(loader := loader_of(stream))
        next(batches), next(batches)
        for move in (loader.skip, partial(loader.seek, 0), partial(loader.seek, 3)):
            with pytest.raises(ValueError, match=r"at most 10+ samples for each rank"):
                move(10**15)
        assert loader.position == 4
