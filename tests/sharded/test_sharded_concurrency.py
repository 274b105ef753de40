"""`concurrency=n` over a sharded stream: lanes are read side by side, to the same result."""

import gc
import multiprocessing
import random
import threading
import time
from functools import partial

import pytest

from seekloader import ShardedStream
from tests.support.ranks import run_apart
from tests.support.shards import (
    Rows,
    count_up,
    flat,
    loader_of,
    noisy,
    samples_of,
    simulate,
    stream_of,
)

SIZES = [17, 0, 30, 9, 22, 14, 1, 25]


def jittery(shard):
    chance = random.Random()
    for sample in count_up(shard):
        time.sleep(chance.random() / 2000)
        if sample == 2013:
            raise OSError("bad block")
        yield sample


def mixture():
    streams = [stream_of(SIZES, jittery, window=4), stream_of([40], Rows, 10, transform=noisy)]
    return ShardedStream.mix(streams, [2, 1])


STREAMS = {
    "finite": lambda: stream_of(SIZES, jittery, lanes=4, window=4, transform=noisy),
    "shared shards": lambda: stream_of(SIZES[:3], jittery, lanes=5, window=4, endless=True),
    "mixture": mixture,
}


@pytest.mark.parametrize("kind", STREAMS)
@pytest.mark.parametrize("options", [{"concurrency": 3}, {"concurrency": 16, "num_workers": 2}])
def test_batches_noise_and_states_are_those_without_it(kind, options):
    run = partial(simulate, STREAMS[kind], 1, 5, max_errors=1)
    start = loader_of(STREAMS[kind]()).state_dict()
    plain, first = run(8, start), run(8, start, **options)
    assert repr(first.batches) == repr(plain.batches)
    assert run(9, first.states, **options).batches == run(9, plain.states).batches


@pytest.mark.parametrize("sequences", [False, True])
def test_lanes_are_read_at_the_same_time(sequences):
    meeting = threading.Barrier(4, timeout=20)

    class Waits(Rows):
        def __getitem__(self, row):
            meeting.wait()
            return super().__getitem__(row)

    def read(shard):
        meeting.wait()
        yield from count_up(shard)

    stream = stream_of([6] * 8, Waits if sequences else read, lanes=4)
    assert sorted(flat(loader_of(stream, 4, concurrency=4))) == samples_of([6] * 8)


def test_no_more_lanes_are_read_at_once_than_asked_and_the_next_shards_are_opened_ahead():
    inside, most, opened = set(), [], threading.Semaphore(0)

    def read(shard):
        inside.add(shard)
        time.sleep(0.005)
        most.append(len(inside))
        inside.remove(shard)
        opened.release()
        return count_up(shard)

    batches = iter(loader_of(stream_of([9] * 18, read, lanes=6, endless=True), 6, concurrency=2))
    next(batches)
    assert all(opened.acquire(timeout=20) for _ in range(12)) and max(most) == 2
    assert not opened.acquire(timeout=0.05)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_read_that_draws_is_refused(workers):
    stream = stream_of(SIZES, lambda shard: (random.random() for _ in count_up(shard)))
    with pytest.raises(RuntimeError, match=r"read of '\(.*draws.*transform="):
        list(loader_of(stream, concurrency=4, num_workers=workers, max_errors=9))


def test_an_error_comes_at_its_own_step_and_loses_nothing():
    def until_error(**options):
        seen = []
        with pytest.raises(OSError, match=r"bad block.*'\(2, 30\)'"):
            seen += loader_of(stream_of(SIZES, jittery, lanes=2, window=4), 3, **options)
        return seen

    assert until_error(concurrency=4) == until_error() != []


@pytest.mark.parametrize("options", [{}, {"concurrency": 2}, {"num_workers": 1}])
def test_the_loaders_transform_follows_the_streams(options):
    stream = stream_of(SIZES, transform=lambda sample: -sample)
    found = flat(loader_of(stream, transform=noisy, **options))
    expected = flat(loader_of(stream_of(SIZES, transform=lambda sample: noisy(-sample))))
    assert found == expected


@pytest.mark.parametrize("options", [{"concurrency": 4}, {"num_workers": 2}])
def test_dropping_the_loader_ends_its_threads_and_workers_without_the_gc(options):
    def run():
        gc.disable()
        before = threading.active_count()
        batches = iter(loader := loader_of(mixture(), max_errors=1, **options))
        next(batches), next(batches)
        assert threading.active_count() > before or multiprocessing.active_children()
        del batches, loader
        return threading.active_count() - before, multiprocessing.active_children()

    assert run_apart(run) == (0, [])
