"""`loader.stats` says where the time went, and a profiler sees the loader as it sees torch's."""

import time
from functools import partial

import pytest
import torch
from torch.utils import data

from seekloader import DataLoader, ShardedStream
from seekloader.sources import iterator
from seekloader.workers import stats
from tests.support.data import Rows, take


class Clock:
    """Time passes only when it is told to."""

    def __init__(self):
        self.now = self.cpu = 0.0

    def wait(self, seconds, value=None):
        self.now += seconds
        return value

    def work(self, seconds, value=None):
        self.cpu += seconds
        return self.wait(seconds, value)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (stats, iterator):
        monkeypatch.setattr(module, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(stats, "_busy_time", lambda _: clock.cpu)
    return clock


def rows_of(kind, read):
    class Table(Rows):
        def __getitem__(self, index):
            return read(index)

    class Stream(data.IterableDataset):
        def __iter__(self):
            return map(read, range(40))

    sharded = ShardedStream([range(20), range(20, 40)], lambda shard: map(read, shard))
    return {"table": Table(40), "stream": Stream(), "sharded": sharded}[kind]


KINDS = ["table", "stream", "sharded"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_second_is_counted_where_it_was_spent(clock, kind):
    def collate(rows):
        return clock.work(2, torch.tensor(rows))

    loader = DataLoader(rows_of(kind, lambda row: clock.work(1, row)), 4, collate_fn=collate)
    assert str(loader.stats).startswith("0 batches")
    for _ in loader:
        clock.work(18)
    clock.work(1000)  # between passes
    found = loader.stats
    assert (found.batches, found.read_seconds, found.collate_seconds) == (10, 40, 20)
    assert (found.wait_seconds, found.wait_share) == (60, 0.25)


def advice(clock, spend, step, kind="table", **arguments):
    loader = DataLoader(rows_of(kind, lambda row: spend(1, row)), 4, **arguments)
    for _ in loader:
        clock.work(step)
    assert loader.stats.advice in str(loader.stats)
    return loader.stats.advice


def test_the_advice_follows_what_was_measured(clock):
    for_cpu, for_waiting = advice(clock, clock.work, 1), advice(clock, clock.wait, 1)
    assert ("num_workers" in for_cpu, "concurrency" in for_cpu) == (True, False)
    assert ("workers" in for_waiting, "concurrency=" in for_waiting) == (False, True)
    assert advice(clock, clock.work, 100) == advice(clock, clock.wait, 100) == ""
    assert "concurrency" not in advice(clock, clock.wait, 1, "stream")  # It would be refused.


def test_a_slow_sampler_is_not_put_down_to_reading(clock):
    class Slow:
        def __iter__(self):
            return (clock.work(100, index) for index in range(40))

    assert "sampler" in advice(clock, clock.work, 1, sampler=Slow())


def test_the_advice_counts_a_call_of_getitems_as_a_batch(clock):
    class Batched(Rows):
        def __getitems__(self, indices):
            return clock.wait(1, indices)

    take(loader := DataLoader(Batched(800), 100))
    assert "concurrency=8 * batch_size" in loader.stats.advice
    take(loader := DataLoader(data.Subset(rows_of("table", partial(clock.wait, 1)), range(9))))
    assert "concurrency=64" in loader.stats.advice


@pytest.mark.parametrize("kind", KINDS)
def test_workers_report_their_time(kind):
    def read(row):
        time.sleep(0.01)
        return row

    def collate(rows):
        return read(torch.tensor(rows))

    take(loader := DataLoader(rows_of(kind, read), 4, num_workers=1, collate_fn=collate))
    assert loader.stats.batches == 10
    assert loader.stats.read_seconds >= 0.4
    assert loader.stats.collate_seconds >= 0.1


@pytest.mark.parametrize("workers", [0, 1])
def test_the_system_tells_waiting_from_working(workers):
    def work(row):
        until = time.thread_time() + 0.005
        while time.thread_time() < until:
            pass
        return row

    for read, words in [(work, "CPU"), (lambda row: time.sleep(0.03) or row, "concurrency")]:
        loader = DataLoader(rows_of("table", read), 2, num_workers=workers)
        take(loader, 12)
        assert words in loader.stats.advice


@pytest.mark.parametrize("workers", [0, 1])
def test_a_profiler_sees_torchs_span(workers):
    def spans(kind):
        with torch.profiler.profile() as profile:
            take(kind(Rows(6), 2, num_workers=workers))
        return [event.name for event in profile.events() if "DataLoader" in event.name]

    assert spans(DataLoader) == spans(data.DataLoader) != []
