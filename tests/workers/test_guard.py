"""Concurrent reads are refused if they draw shared random numbers or share a file's position."""

import asyncio
import contextlib
import io
import logging
import multiprocessing
import os
import random
import sys
import threading
import time
import zipfile
from collections import defaultdict
from functools import partial
from random import random as imported_random

import numpy as np
import pytest
import torch

from seekloader import DataLoader
from seekloader.workers import guard
from tests.support.data import Rows, flat, take
from tests.workers.test_concurrency import Augment


class Drawing(Rows):
    """Only row 37 draws."""

    def __init__(self, draw):
        super().__init__(60)
        self.draw, self.python, self.torch = draw, random.Random(), torch.Generator()
        self.numpy, self.legacy = np.random.default_rng(), np.random.RandomState()

    def __getitem__(self, index):
        if index == 37:
            self.draw(self)
        return index


class AsyncDrawing(Drawing):
    async def __getitem__(self, index):
        await asyncio.sleep(0)
        return super().__getitem__(index)


class ThreadedDrawing(Drawing):
    async def __getitem__(self, index):
        return await asyncio.to_thread(super().__getitem__, index)


def caught(_):
    with contextlib.suppress(BaseException):
        random.random()


DRAWS = {
    "random": lambda _: random.randint(0, 9),
    "imported": lambda _: imported_random(),
    "shuffle": lambda _: random.shuffle([1, 2, 3]),
    "numpy": lambda _: np.random.normal(),
    "torch": lambda _: torch.rand(2),
    "after a plain tensor": lambda _: torch.tensor([1.0]).add(torch.zeros(1)).normal_(),
    "dropout": lambda _: torch.nn.functional.dropout(torch.ones(4)),
    "in place": lambda _: torch.nn.init.uniform_(torch.ones(4)),
    "random.seed": lambda _: random.seed(1),
    "np.random.seed": lambda _: np.random.seed(1),
    "manual_seed": lambda _: torch.manual_seed(1),
    "own Random": lambda own: own.python.gauss(0, 1),
    "own Generator": lambda own: own.numpy.integers(9),
    "own RandomState": lambda own: own.legacy.rand(),
    "own torch": lambda own: torch.poisson(torch.ones(1), own.torch),
    "spawned": lambda own: own.numpy.spawn(1),
    "caught": caught,
}


def loop_draws():
    return random.random(), np.random.random(), torch.rand(()).item()


def seed_loop():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)


def train(loader, rows, draws):
    for batch in loader:
        rows += batch[:, 0].tolist()
        draws.append(loop_draws())


@pytest.mark.parametrize("kind", [Drawing, AsyncDrawing, ThreadedDrawing])
def test_one_draw_is_refused_and_the_loops_numbers_are_untouched(kind):
    for name, draw in DRAWS.items():
        rows, draws = [], []
        loader = DataLoader(kind(draw), 4, seed=0, concurrency=8, transform=Augment(), max_errors=5)
        seed_loop()
        with pytest.raises(RuntimeError, match=r"draws from.*transform=.*rng=None"):
            train(loader, rows, draws)
        draws.append(loop_draws())
        seed_loop()
        assert draws == [loop_draws() for _ in draws], name
        assert rows == list(range(loader.position)), name
        assert loader.position <= 36, name


@pytest.mark.parametrize("name", ["random", "numpy", "torch", "own Generator"])
def test_so_it_is_in_a_worker(name):
    with pytest.raises(RuntimeError, match=r"read of 37 draws from.*transform=.*rng=None"):
        take(DataLoader(Drawing(DRAWS[name]), 4, concurrency=8, num_workers=1))


def test_a_generator_that_the_first_read_makes_is_watched_too():
    class Lazy(Rows):
        generator = None

        def __getitem__(self, index):
            self.generator = self.generator or np.random.default_rng()
            return self.generator.random()

    with pytest.raises(RuntimeError, match="the dataset's generator generator"):
        next(iter(DataLoader(Lazy(8), 2, concurrency=2)))


def test_a_spawn_during_an_earlier_batchs_transform_is_refused():
    transforming, spawned = threading.Event(), threading.Event()

    def spawn(own):
        transforming.wait(10)
        own.numpy.spawn(1)
        spawned.set()

    def transform(row):
        if row == 33:
            transforming.set()
            spawned.wait(10)
        return row

    with pytest.raises(RuntimeError, match="a child of the dataset's generator"):
        take(DataLoader(Drawing(spawn), 4, concurrency=8, transform=transform))


def test_with_rng_none_nothing_is_refused():
    loader = DataLoader(Drawing(DRAWS["torch"]), 4, concurrency=8, rng=None)
    assert flat(take(loader)) == list(range(60))


@pytest.mark.parametrize("workers", [0, 1])
def test_no_false_alarm_while_all_others_draw(workers):
    class Private(Rows):
        """Reads draw from generators of their own, and the transform from the dataset's."""

        def __init__(self, size):
            super().__init__(size)
            self.generator = np.random.default_rng()

        def __getitem__(self, index):
            time.sleep(0.001)
            values = torch.rand(1, 1, 2, 2, generator=torch.Generator().manual_seed(index))
            values = torch.nn.functional.scaled_dot_product_attention(values, values, values)
            value = torch.nn.functional.dropout(values, training=False).sum().item()
            return value + random.Random(index).random() + np.random.default_rng(index).random()

        def augment(self, row):
            return torch.tensor([row + sum(loop_draws()) + self.generator.spawn(1)[0].random()])

    def run(**more):
        dataset, rows, draws = Private(80), [], []
        seed_loop()
        train(DataLoader(dataset, 2, seed=0, transform=dataset.augment, **more), rows, draws)
        return rows, draws

    assert run(concurrency=16, num_workers=workers) == run()


def test_a_file_is_shared_only_in_ways_that_are_safe(tmp_path):
    (path := tmp_path / "rows").write_bytes(bytes(range(40)))

    def seeking(file, index):
        file.seek(index)
        time.sleep(0.002)
        return file.read(1)[0]

    def locked(lock, file, index):
        with lock:
            return seeking(file, index)

    def run(read):
        class Stored(Rows):
            def __getitem__(self, index):
                return read(file, index)

        with path.open("rb") as file:
            for batch in DataLoader(Stored(40), 4, concurrency=8):
                found.extend(batch.tolist())

    for read in (
        partial(locked, threading.Lock()),
        partial(locked, multiprocessing.Lock()),
        lambda file, index: os.pread(file.fileno(), 1, index)[0],
        lambda _, index: seeking(io.BytesIO(bytes(range(40))), index),
    ):
        found = []
        run(read)
        assert found == list(range(40))
    found = []
    with pytest.raises(RuntimeError, match=r"seeks in .*rows.*os\.pread"):
        run(seeking)
    assert found == list(range(len(found)))


class Reading(Rows):
    def __init__(self, read):
        super().__init__(24)
        self.read = read

    def __getitem__(self, index):
        return self.read(index)


class PythonFile(io.RawIOBase):
    """As fsspec's files, it keeps its position in Python, and uses locks while it waits."""

    def seek(self, position):
        self.position = position

    def read(self, size):
        threading.Event().wait(0.002)
        return bytes([self.position])


def after_a_log(file, index):
    file.seek(index)
    logging.getLogger(__name__).critical("reading %d", index)
    time.sleep(0.002)
    return file.read(1)[0]


async def across_an_await(file, index):
    file.seek(index)
    await asyncio.sleep(0.002)
    return file.read(1)[0]


async def in_helpers(file, index):
    await asyncio.get_running_loop().run_in_executor(None, partial(file.seek, index))
    await asyncio.sleep(0.002)
    return (await asyncio.to_thread(file.read, 1))[0]


@pytest.mark.parametrize("make", [PythonFile, partial(io.BytesIO, bytes(range(24)))])
@pytest.mark.parametrize("read", [after_a_log, across_an_await, in_helpers])
def test_no_read_goes_on_from_anothers_position(read, make):
    found = []
    with pytest.raises(RuntimeError, match="seeks in"):
        found.extend(map(int, DataLoader(Reading(partial(read, make())), concurrency=8)))
    assert found == list(range(len(found)))


def test_no_false_alarm_for_a_file_that_a_lock_protects(tmp_path):
    file, lock, turns, opened = io.BytesIO(bytes(range(24))), threading.Lock(), asyncio.Lock(), []
    with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive:
        for index in range(24):
            archive.writestr(str(index), str(index))

    def failing_under_the_lock(index):
        with contextlib.suppress(ValueError), lock:
            file.seek(index)
            raise ValueError
        time.sleep(0.002)
        return index

    def opening_late(index):
        if index == 0:
            opened.append(zipfile.ZipFile(tmp_path / "rows.zip"))
            time.sleep(0.05)
        while not opened:
            time.sleep(0.001)
        return int(opened[0].read(str(index)))

    async def taking_turns(index):
        async with turns:
            return await in_helpers(file, index)

    async def waiting_afterwards(index):
        file.seek(index)
        return await asyncio.sleep(0.002, file.read(1)[0])

    for read in (failing_under_the_lock, opening_late, taking_turns, waiting_afterwards):
        assert flat(take(DataLoader(Reading(read), 4, concurrency=8))) == list(range(24))
    opened[0].close()


@pytest.mark.parametrize(
    ("library", "owner", "name", "stand_in"),
    [
        ("random", sys, "setprofile", lambda _: None),
        ("NumPy", guard, "_watch_lock", lambda *_: None),
        ("torch", guard, "_parameters_if_random", lambda _: None),
        ("torch", torch._C, "_push_on_torch_dispatch_stack", None),
    ],
)
def test_a_library_that_cannot_be_watched_is_refused(library, owner, name, stand_in, monkeypatch):
    monkeypatch.setattr(guard, "_unseen_draws", guard._unseen_draws.__wrapped__)
    monkeypatch.setattr(owner, name, stand_in)
    with pytest.raises(RuntimeError, match=f"generator of {library} would go unnoticed.*rng=None"):
        take(DataLoader(Rows(4), concurrency=2, max_errors=9))
    assert flat(take(DataLoader(Rows(4), concurrency=2, rng=None))) == [0, 1, 2, 3]


def test_a_thread_is_unwatched_before_it_ends(monkeypatch):
    left, run = [], threading.Thread.run

    def noting(thread):
        run(thread)
        left.append((sys.getprofile(), torch._C._len_torch_dispatch_stack()))

    monkeypatch.setattr(threading.Thread, "run", noting)
    for kind in (Drawing, ThreadedDrawing):
        take(DataLoader(kind(id), 20, concurrency=2))
    assert set(left) == {(None, 0)}


def test_a_dataset_that_holds_a_draw_which_cannot_be_seen_is_refused():
    own = random.Random(0)
    for hidden, draw in [
        (partial(random.random), lambda it: it.hidden()),
        (partial(own.getrandbits, 8), lambda it: it.hidden()),
        (iter(random.random, None), lambda it: next(it.hidden)),
        (defaultdict(random.random), lambda it: it.hidden[0]),
    ]:
        (dataset := Drawing(draw)).hidden = hidden
        with pytest.raises(RuntimeError, match=r"can draw from .* through hidden.*transform="):
            next(iter(DataLoader(dataset, 4, concurrency=8, max_errors=5)))
        assert flat(take(DataLoader(dataset, 4, concurrency=8, rng=None))) == list(range(60))
    noise = partial(random.random)
    loader = DataLoader(Rows(8), 4, concurrency=8, transform=lambda row: row + noise())
    assert [*map(int, flat(take(loader)))] == list(range(8))


def test_a_descriptor_is_shared_only_in_ways_that_are_safe(tmp_path):
    (path := tmp_path / "rows").write_bytes(bytes(range(24)))
    lock = threading.Lock()

    def seeking(descriptor, index):
        os.lseek(descriptor, index, os.SEEK_SET)
        time.sleep(0.002)
        return os.read(descriptor, 1)[0]

    async def awaiting(descriptor, index):
        os.lseek(descriptor, index, os.SEEK_SET)
        await asyncio.sleep(0.002)
        return os.read(descriptor, 1)[0]

    def locked(descriptor, index):
        with lock:
            return seeking(descriptor, index)

    def opening(_, index):
        with path.open("rb") as own:
            return seeking(own.fileno(), index)

    with path.open("rb") as file:
        for read in (locked, opening):
            loader = DataLoader(Reading(partial(read, file.fileno())), 4, concurrency=8)
            assert flat(take(loader)) == list(range(24))
        for read in (seeking, awaiting):
            loader, found = DataLoader(Reading(partial(read, file.fileno())), concurrency=8), []
            with pytest.raises(RuntimeError, match=r"seeks in a descriptor.*os\.pread"):
                found.extend(map(int, loader))
            assert found == list(range(len(found)))
