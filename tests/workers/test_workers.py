"""Workers behave as torch's do, run ahead across epochs, and are not held up by a slow row."""

import multiprocessing
import os
import random
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

from seekloader import DataLoader
from seekloader.workers import pool
from tests.support.data import Noisy, Rows, flat, take
from tests.support.ranks import run_apart


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Counted(Rows):
    """Counts reads in all processes. Row `slow` waits until there have been `until` of them."""

    def __init__(self, size, slow=None, until=0, payload=0):
        super().__init__(size)
        self.reads = multiprocessing.Value("i")
        self.slow, self.until, self.payload = slow, until, payload

    def __getitem__(self, index):
        if index == self.slow:
            eventually(lambda: self.reads.value >= self.until)
            time.sleep(0.2)  # time for a loader to run too far
            return torch.full((1 + self.payload,), self.reads.value)
        with self.reads.get_lock():
            self.reads.value += 1
        return torch.full((1 + self.payload,), index)


class Informed(Rows):
    def __getitem__(self, index):
        info = data.get_worker_info()
        assert info.dataset is self
        assert self.worker == info.id
        assert torch.get_num_threads() == 1
        draws = [random.getrandbits(30), np.random.randint(2**30), torch.randint(2**30, ()).item()]
        return torch.tensor([index, info.id, info.num_workers, info.seed, *draws])


def note_worker(worker):
    data.get_worker_info().dataset.worker = worker


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("own_generator", [False, True])
def test_with_rng_none_workers_are_seeded_and_take_turns_as_in_torch(persistent, own_generator):
    def run(kind, **more):
        torch.manual_seed(3)
        generator = torch.Generator().manual_seed(4) if own_generator else None
        more.update(num_workers=3, persistent_workers=persistent, worker_init_fn=note_worker)
        loader = kind(Informed(22), 2, generator=generator, **more)
        return [take(loader), take(loader), torch.rand(()).item()]

    assert run(DataLoader, rng=None) == run(data.DataLoader)


def test_starting_workers_leaves_the_loops_stream_alone():
    before = torch.get_rng_state()
    take(DataLoader(Noisy(8), 2, num_workers=2, seed=0))
    assert torch.equal(torch.get_rng_state(), before)


class Owning(Rows):
    generator = np.random.default_rng()  # Each process makes its own.

    def __getitem__(self, index):
        return self.generator.random()


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods(method):
    rows = data.TensorDataset(torch.arange(2**19.0).reshape(8, -1))
    dataset = data.StackDataset(Noisy(8), rows, Owning(8))
    arguments = {"num_workers": 1, "multiprocessing_context": method, "timeout": 30}
    loader = DataLoader(dataset, 4, True, seed=0, **arguments)
    for found, expected in zip(loader, DataLoader(dataset, 4, True, seed=0), strict=True):
        assert torch.equal(found[0], expected[0])
        assert torch.equal(found[1][0], expected[1][0])
        assert torch.equal(found[2], expected[2])


class FirstToUseTheDevice(Rows):
    """Each row is the seed that the fetch has left for CUDA, should it start, less the CPU's."""

    def __getitem__(self, index):
        return self.noted[-1] - torch.initial_seed()


def note_seeds_for_cuda(worker):
    data.get_worker_info().dataset.noted = noted = [-1]
    torch.cuda.manual_seed_all = noted.append


def test_an_accelerator_that_a_fetch_has_yet_to_start_is_seeded():
    loader = DataLoader(FirstToUseTheDevice(3), num_workers=1, worker_init_fn=note_seeds_for_cuda)
    assert flat(take(loader)) == [0, 0, 0]


def test_persistent_workers_run_on_into_the_next_epoch():
    dataset = Counted(20)
    loader = DataLoader(dataset, 2, True, seed=0, num_workers=2, persistent_workers=True)
    alone = DataLoader(Counted(20), 2, True, seed=0)
    for epoch in range(3):
        loader.set_epoch(epoch)
        assert take(loader) == take(alone)
        eventually(lambda: dataset.reads.value >= 20 * (epoch + 1) + 8)  # noqa: B023
    assert dataset.reads.value <= 60 + 8 * pool.MOST_AHEAD


def test_what_was_fetched_across_an_epochs_end_is_not_fetched_twice():
    dataset = Counted(20)
    loader = DataLoader(dataset, 2, num_workers=2, persistent_workers=True, rng=None)
    for _ in range(3):
        take(loader)
    eventually(lambda: dataset.reads.value >= 68)
    assert dataset.reads.value == 68


MOVES = {
    "seek": lambda loader, _: loader.seek(5, 7),
    "skip": lambda loader, _: loader.skip(3),
    "set_epoch": lambda loader, _: loader.set_epoch(9),
    "restore": lambda loader, state: loader.load_state_dict(state),
}


@pytest.mark.parametrize("move", MOVES)
def test_moving_the_cursor_discards_what_was_fetched_ahead(move):
    def run(**arguments):
        loader, found = DataLoader(Noisy(24), 2, True, seed=0, **arguments), []
        state = loader.state_dict()
        for moved_at in (3, 12, 11):  # in mid-epoch, between epochs, and just before the end
            for step, batch in enumerate(loader, 1):
                found.append(batch.tolist())
                if step == moved_at:
                    MOVES[move](loader, state)
        return found + take(loader)

    assert run(num_workers=2, persistent_workers=True) == run()


@pytest.mark.parametrize(("payload", "depth"), [(0, 4 * pool.MOST_AHEAD), (20_000, 4 + 6)])
def test_others_go_on_behind_a_slow_row_up_to_a_bound(monkeypatch, payload, depth):
    monkeypatch.setattr(pool, "EXTRA_BYTES", 1_000_000)
    dataset = Counted(200, slow=0, until=depth // 2, payload=payload)
    first, *rest = (int(batch[0, 0]) for batch in DataLoader(dataset, num_workers=2))
    assert first == depth // 2  # all that is the other worker's turn
    assert rest == list(range(1, 200))


def test_out_of_order_batches_overtake_a_slow_row():
    loader = DataLoader(Counted(40, slow=1, until=20), num_workers=2, in_order=False)
    handed = [loader.last_batch.indices[0] for _ in loader]
    assert handed.index(1) >= 10
    assert sorted(handed) == list(range(40))
    assert (loader.epoch, loader.position) == (1, 0)


def test_requests_larger_than_the_channel_get_through():
    size = 150_000
    loader = DataLoader(range(4 * size), size, num_workers=2, collate_fn=sum)
    assert sum(loader) == sum(range(4 * size))


def test_a_samplers_error_comes_after_the_batches_before_it():
    class Failing:
        def __iter__(self):
            yield from range(6)
            raise KeyError("sampler")

    def run(**arguments):
        found = []
        with pytest.raises(KeyError, match="sampler"):
            found.extend(
                batch.item() for batch in DataLoader(Rows(9), sampler=Failing(), **arguments)
            )
        return found

    assert run(num_workers=2) == run()


class Process(Rows):
    def __getitem__(self, index):
        return os.getpid()


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_end_with_their_pass_or_their_loader(persistent):
    loader = DataLoader(Process(50), num_workers=2, persistent_workers=persistent)
    pids = set(flat(take(loader, 4)))
    assert len(pids) == 2
    assert all(map(psutil.pid_exists, pids)) == persistent
    del loader
    assert not any(map(psutil.pid_exists, pids))


def test_a_forked_process_starts_its_own_workers():
    loader = DataLoader(Process(4), num_workers=1, persistent_workers=True)
    ours = take(loader)
    assert set(flat(run_apart(take, loader))).isdisjoint(flat(ours))
    assert take(loader) == ours


def test_a_loader_can_be_read_from_another_thread():
    found = []
    thread = threading.Thread(target=lambda: found.extend(take(DataLoader(Rows(6), num_workers=2))))
    thread.start()
    thread.join()
    assert flat(found) == list(range(6))


class Pinnable:
    def __init__(self, rows):
        self.rows, self.thread = rows, None

    def pin_memory(self):
        if 7 in self.rows:
            raise MemoryError("cannot pin")
        self.thread = threading.current_thread().name
        return self


@pytest.mark.parametrize(("count", "thread"), [(0, "MainThread"), (2, "seekloader-pin_0")])
@pytest.mark.usefixtures("pretended_accelerator")
def test_pinning_calls_a_custom_types_method(count, thread):
    loader = DataLoader(Rows(8), 2, num_workers=count, collate_fn=Pinnable, pin_memory=True)
    found = []
    with pytest.raises(MemoryError):
        found.extend((batch.rows, batch.thread) for batch in loader)
    assert found == [([0, 1], thread), ([2, 3], thread), ([4, 5], thread)]
    assert loader.position == 6


@pytest.mark.newest  # Torch 2.6 says nothing.
@pytest.mark.parametrize("count", [0, 1])
def test_pinning_without_an_accelerator_warns_as_in_torch(monkeypatch, count):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="no accelerator"):
        assert flat(take(DataLoader(Rows(2), num_workers=count, pin_memory=True))) == [0, 1]
