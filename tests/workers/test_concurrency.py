"""`concurrency=` gives the batches of a loader without it, from reads that overlap."""

import _thread
import asyncio
import contextlib
import gc
import linecache
import logging
import multiprocessing
import os
import random
import signal
import threading
import time
from itertools import count

import numpy as np
import pytest
import torch
from torch.utils import data

from seekloader import DataLoader, check_loader
from seekloader.workers import concurrency, event_loop
from tests.loader.test_interrupts import traced_next
from tests.support.data import Countdown, Rows, flat, take, through_json
from tests.workers.test_workers import eventually

_JITTER = random.SystemRandom()


class Late(Rows):
    """Rows come back in any order. Those in `bad` raise."""

    def __init__(self, size, bad=()):
        super().__init__(size)
        self.bad = bad

    def row(self, index):
        if index in self.bad:
            raise OSError(f"row {index} is lost")
        return index

    def __getitem__(self, index):
        time.sleep(_JITTER.random() / 500)
        return self.row(index)


class AsyncLate(Late):
    async def __getitem__(self, index):
        await asyncio.sleep(_JITTER.random() / 500)
        return self.row(index)


class Batched(Late):
    def __getitems__(self, indices):
        time.sleep(_JITTER.random() / 500)
        return [self.row(index) for index in indices]


class AsyncBatched(Late):
    async def __getitems__(self, indices):
        await asyncio.sleep(_JITTER.random() / 500)
        return [self.row(index) for index in indices]


class Augment:
    """It draws from the global generators and its own, and fails for row 9 if `picky`."""

    def __init__(self, picky=False):
        self.own, self.picky = np.random.default_rng(), picky

    def __call__(self, row):
        noise = [random.random(), np.random.random(), torch.rand(()).item(), self.own.random()]
        if self.picky and row == 9:
            raise ValueError("cannot decode")
        return torch.tensor([row, *noise], dtype=torch.float64)


def shaken(rows):
    return torch.stack(rows) + random.random()


def ours():
    return [thread for thread in threading.enumerate() if thread.name.startswith("seekloader-")]


@pytest.fixture
def hang(monkeypatch):
    """An event for reads to wait on, which is set when the test is over."""
    monkeypatch.setattr(concurrency, "GRACE", 0.05)
    yield (event := threading.Event())
    event.set()
    eventually(lambda: not ours(), 10)


@pytest.mark.parametrize("rng", ["batch", "sample"])
@pytest.mark.parametrize(
    ("kind", "plain"),
    [(Late, Late), (AsyncLate, Late), (Batched, Batched), (AsyncBatched, Batched)],
)
def test_batches_noise_and_substitutes_are_those_of_a_plain_loader(kind, plain, rng):
    def run(kind, **more):
        more.update(transform=Augment(picky=True), collate_fn=shaken, rng=rng, max_errors=3)
        loader = DataLoader(kind(22, bad=(3, 14)), 4, True, seed=0, **more)
        return take(loader) + take(loader)

    expected = run(plain)
    assert run(kind, concurrency=1) == run(kind, concurrency=50) == expected
    assert run(kind, concurrency=6, num_workers=2, persistent_workers=True) == expected


@pytest.mark.parametrize("rng", ["batch", "sample"])
def test_a_transform_is_seeded_as_the_dataset_would_be(rng):
    def noise(row):
        return torch.tensor([row, random.random(), np.random.random(), torch.rand(()).item()])

    class Inside(Rows):
        def __getitem__(self, index):
            return noise(index)

    before = torch.get_rng_state()
    found = take(DataLoader(Rows(9), 2, seed=0, rng=rng, transform=noise))
    assert found == take(DataLoader(Inside(9), 2, seed=0, rng=rng))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_transform_sees_each_row_of_any_table_once():
    class Counting(Augment):
        calls = 0

        def __call__(self, row):
            self.calls += 1
            return super().__call__(row[0])[0]

    table, transform = data.TensorDataset(torch.arange(6.0)), Counting()
    transform.calls = 0
    for dataset, size in [(table, 4), (data.Subset(table, range(6)), 4), (table, None)]:
        found = take(DataLoader(dataset, size, transform=transform, concurrency=2))
        assert (flat(found) if size else found) == list(range(6))
    assert transform.calls == 18


class Gate(Rows):
    """No read ends until `width` rows are being read, in each process."""

    def __init__(self, size, width):
        super().__init__(size)
        self.width, self.now, self.most, self.lock = width, 0, 0, threading.Lock()

    def count(self, change):
        with self.lock:
            self.now += change
            self.most = max(self.most, self.now)
        return self.most < self.width

    def read(self, rows):
        self.count(rows)
        eventually(lambda: not self.count(0), 20)
        time.sleep(0.002)
        self.count(-rows)
        return self.most

    def __getitem__(self, index):
        return self.read(1)


class AsyncGate(Gate):
    async def __getitem__(self, index):
        self.count(1)
        while self.count(0):
            await asyncio.sleep(0.002)
        await asyncio.sleep(0.002)
        self.count(-1)
        return self.most


class BatchedGate(Gate):
    def __getitems__(self, indices):
        return [self.read(len(indices))] * len(indices)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "prefetch_factor": 1}], ids=str)
@pytest.mark.parametrize(
    "make",
    [
        Gate,
        AsyncGate,
        BatchedGate,
        lambda *sizes: data.Subset(Gate(*sizes), range(200)),
        lambda *sizes: data.Subset(AsyncGate(*sizes), range(200)),
        lambda *sizes: data.ConcatDataset([AsyncGate(*sizes)]),
    ],
)
def test_just_so_many_rows_are_in_flight_across_batches(make, workers):
    assert set(flat(take(DataLoader(make(200, 40), 4, concurrency=40, **workers)))) == {40}
    assert not ours()


def test_reads_go_on_while_the_loop_trains_up_to_a_bound():
    read = []

    class Noted(Rows):
        def __getitem__(self, index):
            read.append(index)
            return index

    next(batches := iter(DataLoader(Noted(100), 4, concurrency=8)))
    eventually(lambda: len(read) >= 20, 10)
    time.sleep(0.05)
    assert sorted(read) == list(range(20))
    del batches


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_that_the_loop_may_steer_is_read_no_further_ahead(workers):
    class Steered(Countdown):
        level = 0

        def __iter__(self):
            return (self.level for _ in range(self.size))

    def run(**more):
        sampler, found = Steered(40), []
        for batch in DataLoader(Late(40), 2, sampler=sampler, num_workers=workers, **more):
            found.append(batch.tolist())
            sampler.level += 1
        return found

    assert run(concurrency=32) == run()


@pytest.mark.parametrize("workers", [0, 1])
def test_moves_commits_and_resumes_are_as_without_it(workers):
    def run(**more):
        def build():
            arguments = {"transform": Augment(), "auto_commit": False, "seed": 0}
            return DataLoader(Late(60), 3, True, **arguments, **more)

        loader, found = build(), []
        for step, batch in enumerate(loader):
            found.append(batch.tolist())
            if step == 8:
                break
            loader.commit()
            if step == 2:
                loader.exclude(range(0, 60, 4))
            if step == 5:
                loader.skip(4)
        resumed = build()
        resumed.load_state_dict(state := through_json(loader.state_dict()))
        return found, state, take(resumed)

    assert run(concurrency=20, num_workers=workers) == run()


@pytest.mark.parametrize("kind", [Late, AsyncLate, Batched, AsyncBatched])
def test_an_error_names_its_row_after_the_batches_before_it(kind):
    batches = iter(DataLoader(kind(16, bad=(9,)), 4, concurrency=16))
    assert flat(take(batches, 2)) == list(range(8))
    with pytest.raises(OSError, match=r"row 9 is lost.*index 9 at step 2"):
        next(batches)
    assert not ours()
    assert take(batches) == [[12, 13, 14, 15]]


def test_a_samplers_error_comes_after_the_batches_before_it():
    class Indices:
        def __iter__(self):
            return iter([0, 1, 2, 3, 99])

    found = []
    with pytest.raises(IndexError, match="index 99"):
        found.extend(map(int, DataLoader([5, 6, 7, 8], sampler=Indices(), concurrency=8)))
    assert found == [5, 6, 7, 8]


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_no_row_is_read_before_the_dataset_knows_its_epoch(workers):
    class Seasonal(Late):
        def set_epoch(self, epoch):
            self.season = epoch

        def row(self, index):
            return self.season

    loader = DataLoader(Seasonal(40), 2, concurrency=16, **workers)
    for epoch in loader.epochs(4):
        assert set(flat(take(loader, 5 if epoch % 2 else None))) == {epoch}


@pytest.mark.parametrize("name", ["kill", "hang"])
@pytest.mark.filterwarnings("ignore:DataLoader worker")
def test_a_worker_that_dies_is_replaced_and_the_right_batch_is_blamed(name):
    left = multiprocessing.RawValue("i", 3)

    class Deadly(Late):
        def __getitem__(self, index):
            if index == 13 and left.value:
                left.value -= 1
                time.sleep(600) if name == "hang" else os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.02)
            return index

    loader = DataLoader(Deadly(24), 4, num_workers=1, concurrency=24, timeout=int(name == "hang"))
    found = []
    with pytest.raises(RuntimeError, match=r"indices \[12, 13, 14, 15\] at step 3"):
        found.extend(batch.tolist() for batch in loader)
    assert flat(found + take(loader)) == list(range(24))


@pytest.mark.parametrize("kind", [DataLoader, data.DataLoader])
@pytest.mark.filterwarnings("error:DataLoader worker")
def test_workers_forked_in_the_middle_of_a_pass_get_no_lock_that_a_read_holds(kind):
    lock = threading.Lock()

    class Locking(Rows):
        def __getitem__(self, index):
            with lock:
                time.sleep(0.01)
            return index

    next(training := iter(DataLoader(Locking(20), 2, concurrency=8)))
    assert take(kind(Locking(2), num_workers=1, timeout=10)) == [[0], [1]]
    assert flat(take(training)) == list(range(2, 20))


def test_out_of_order_workers_lose_nothing():
    loader = DataLoader(Late(50), 3, num_workers=2, concurrency=12, in_order=False)
    assert sorted(flat(take(loader))) == list(range(50))


def test_reads_know_their_worker():
    class Informed(Rows):
        def __getitem__(self, index):
            return getattr(data.get_worker_info(), "id", -1)

    assert flat(take(DataLoader(Informed(4), concurrency=2, num_workers=2))) == [0, 1, 0, 1]
    assert flat(take(DataLoader(Informed(2), concurrency=2))) == [-1, -1]


def test_a_read_that_hangs_is_logged_and_times_out(hang, monkeypatch, caplog):
    monkeypatch.setattr(concurrency, "LONG_WAIT", 0.2)

    class Hanging(Rows):
        def __getitem__(self, index):
            if index == 5:
                hang.wait()
            return index

    loader, found = DataLoader(Hanging(8), 2, concurrency=4, timeout=1, max_errors=3), []
    with caplog.at_level(logging.WARNING), pytest.raises(RuntimeError, match=r"timed out.*\[5\]"):
        found.extend(batch.tolist() for batch in loader)
    assert "hang.wait()" in caplog.text
    hang.set()
    assert flat(found + take(loader)) == list(range(8))


def test_ctrl_c_ends_a_wait_and_loses_nothing(hang, request):
    # A shell starts a job in the background with this signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    class Hanging(Rows):
        def __getitem__(self, index):
            if index == 4 and not hang.is_set():
                eventually(lambda: len(found) == 2)
                time.sleep(0.1)
                _thread.interrupt_main()
                hang.wait()
            return index

    loader, found = DataLoader(Hanging(8), 2, concurrency=4), []
    with pytest.raises(KeyboardInterrupt):
        found.extend(batch.tolist() for batch in loader)
    hang.set()
    assert flat(found + take(loader)) == list(range(8))


def test_async_reads_keep_their_loop_and_their_tasks_end_with_the_loader():
    class Client(Rows):
        keeper = None

        async def __getitem__(self, index):
            self.keeper = self.keeper or asyncio.create_task(asyncio.Event().wait())
            assert self.keeper.get_loop() is asyncio.get_running_loop()
            assert not self.keeper.done()
            if index > 7:
                await asyncio.Event().wait()
            return await asyncio.to_thread(int, index)

    dataset = Client(20)
    loaders = [DataLoader(dataset, 2, concurrency=4, seed=0) for _ in range(2)]
    for loader in (*loaders, *loaders):
        loader.seek(0, 0)
        assert flat(take(loader, 4)) == list(range(8))
        assert not ours()
    assert asyncio.all_tasks(event_loop.EventLoop.of_process().loop) == {dataset.keeper}
    del loader, loaders
    gc.collect()
    assert dataset.keeper.cancelled()
    assert not ours()


@pytest.mark.parametrize("arguments", [{}, {"collate_fn": list}, {"transform": str}], ids=str)
@pytest.mark.parametrize("dataset", [AsyncLate(4), data.Subset(AsyncBatched(4), [0, 1])])
def test_an_async_dataset_asks_for_concurrency(dataset, arguments):
    with pytest.raises(TypeError, match=r"async def.*concurrency="):
        list(DataLoader(dataset, 2, **arguments))


def test_async_parts_of_a_row_are_awaited():
    dataset = data.StackDataset(one=AsyncLate(4), other=Late(4), third=AsyncLate(4))
    (batch,) = DataLoader(dataset, 4, concurrency=4)
    assert [part.tolist() for part in batch.values()] == [[0, 1, 2, 3]] * 3
    with pytest.raises(TypeError, match="async def"):
        list(DataLoader(dataset, 4))


@pytest.mark.parametrize("kind", [Late, AsyncLate])
def test_the_audit_follows_its_rows(kind):
    def build():
        return DataLoader(kind(24), 4, True, seed=0, shard=True, concurrency=8, transform=Augment())

    report = check_loader(build)
    assert report.ok, report
    assert "not checked" not in str(report)


def test_a_collate_fn_may_still_run_the_coroutines_itself():
    def collate(rows):
        return [asyncio.run(row) for row in rows]

    assert list(DataLoader(AsyncLate(4), 2, collate_fn=collate)) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_whose_reads_change_its_state_is_refused(workers):
    class Saved(Rows):
        reads = 0

        def state_dict(self):
            return {"reads": self.reads}

        def load_state_dict(self, state):
            self.reads = state["reads"]

    class Counting(Saved):
        def __getitem__(self, index):
            self.reads += index > 3
            return index

    arguments, found = {"concurrency": 4, "num_workers": workers}, []
    assert flat(take(DataLoader(Saved(6), 2, **arguments))) == list(range(6))
    with pytest.raises(ValueError, match=r"changes the state_dict\(\) of Counting.*num_workers"):
        found.extend(batch.tolist() for batch in DataLoader(Counting(8), 2, **arguments))
    assert found == [[0, 1], [2, 3]]


def test_arguments_are_checked_and_may_change_between_passes():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(range(3))

    with pytest.raises(ValueError, match=r"Stream is a stream.*num_workers"):
        DataLoader(Stream(), concurrency=2)
    for wrong in (0, 10**9, 1.5, True):
        with pytest.raises((ValueError, TypeError), match="concurrency must be"):
            DataLoader(Rows(2), concurrency=wrong)
    with pytest.raises(ValueError, match=r"seed_fn.*transform="):
        DataLoader(Rows(2), concurrency=2, seed_fn=print)
    with pytest.raises(TypeError, match="transform must be"):
        DataLoader(Rows(2), transform=asyncio.sleep)
    loader = DataLoader(Gate(8, 4), 8)
    loader.concurrency, loader.transform = 4, float
    assert take(loader) == [[4.0] * 8]


def test_a_subclasss_own_transform_is_not_ours():
    class Own(DataLoader):
        def __init__(self, dataset):
            super().__init__(dataset)
            self.transform, self.concurrency, self.stats = torch.neg, "high", {}

        def __iter__(self):
            return map(self.transform, super().__iter__())

    assert take(Own(Rows(3))) == [[0], [-1], [-2]]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("step", [0, 2], ids=["as it starts", "as it stops"])
@pytest.mark.parametrize("kind", [Late, AsyncLate])
def test_ctrl_c_at_any_line_of_the_pool_leaves_no_thread(kind, step, monkeypatch):
    monkeypatch.setattr(concurrency, "GRACE", 0.2)
    files = (concurrency.__file__, event_loop.__file__)
    for point in count():
        loader, lines = DataLoader(kind(6), 2, concurrency=2, rng=None, seed=0), count()
        batches = iter(loader)
        seen = take(batches, step)

        def interrupt(frame):
            # A signal cannot land between the end of a `with` block and its `__exit__`.
            file = frame.f_code.co_filename
            is_with = linecache.getline(file, frame.f_lineno).lstrip().startswith("with ")
            if file in files and not is_with and next(lines) == point:  # noqa: B023
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            seen.append(traced_next(batches, interrupt, opcodes=False).tolist())
        assert flat(seen + take(batches)) == list(range(6)), point
        del loader, batches
        eventually(lambda: not ours(), 5)
        if next(lines) <= point:
            break
    assert point > 20
