"""What all kinds of data have from sharing one iterator and one pool of workers."""

import multiprocessing
import os
import random
import signal
import threading
import time
from dataclasses import dataclass
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils import data

import seekloader.ranks.store
from seekloader import DataLoader
from tests.support import streams
from tests.support.data import Rows, flat, take, through_json
from tests.support.ranks import run_apart, run_ranks
from tests.workers.test_recovery import FAULTS, gone
from tests.workers.test_workers import Process, eventually


@pytest.mark.parametrize("stream", [streams.Noisy, streams.ContinuesNoisily])
@pytest.mark.parametrize(("saved", "loaded"), [(2, 0), (2, 4), (0, 2), (3, 1)])
@pytest.mark.filterwarnings("error::seekloader.DataWarning")
def test_a_streams_epoch_is_finished_under_any_num_workers(stream, saved, loaded):
    loader = DataLoader(stream(29), 3, num_workers=saved, seed=0)
    batches = iter(loader)
    take(batches, 3)
    resumed = DataLoader(stream(29), 3, num_workers=loaded)
    resumed.load_state_dict(through_json(loader.state_dict()))
    rest = iter(resumed)
    assert take(rest, 2) == take(batches, 2)
    assert resumed.state_dict() == loader.state_dict()
    assert take(rest) == take(batches)
    fresh = DataLoader(stream(29), 3, num_workers=loaded, seed=0)
    fresh.set_epoch(1)
    assert take(resumed) == take(fresh)


def test_an_epoch_that_depends_on_earlier_ones_is_finished_by_a_worker():
    loader = DataLoader(streams.CountsPasses(12), 2)
    take(loader)
    take(batches := iter(loader), 2)
    resumed = DataLoader(streams.CountsPasses(12), 2, num_workers=2)
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed) == take(batches)


@pytest.mark.parametrize(
    ("stream", "fault", "arguments"),
    [
        (streams.Noisy, "kill", {}),
        (streams.Noisy, "exit", {"rng": None}),
        (streams.ContinuesNoisily, "hang", {"timeout": 1}),
        (streams.Restarts, "kill", {"persistent_workers": True}),
    ],
)
def test_a_streams_worker_is_replaced_and_the_order_kept(stream, fault, arguments):
    epoch = multiprocessing.RawValue("i", -1)

    class Faulty(stream):
        def __iter__(self):
            for number, row in enumerate(super().__iter__()):
                if (number, epoch.value, data.get_worker_info().id) == (9, 1, 1):
                    epoch.value = -1
                    FAULTS[fault][0]()
                yield row

    def run(kind):
        torch.manual_seed(0)
        loader = DataLoader(kind(30), 2, num_workers=2, **arguments)
        first = take(loader)
        epoch.value = 1
        return first, take(loader)

    with pytest.warns(UserWarning, match="It is replaced"):
        found = run(Faulty)
    assert epoch.value == -1
    assert found == run(stream)


def test_a_blocked_streams_worker_ends_with_its_job():
    class Blocks(data.IterableDataset):
        def __iter__(self):
            yield from [os.getpid()] * 6
            time.sleep(600)

    def job(report):
        batches = iter(DataLoader(Blocks(), num_workers=1))
        report.send(int(next(batches)))
        os.kill(os.getpid(), signal.SIGKILL)

    def watch():
        listen, report = multiprocessing.Pipe(duplex=False)
        multiprocessing.get_context("fork").Process(target=job, args=(report,)).start()
        pid = listen.recv()
        eventually(lambda: gone(pid))

    run_apart(watch)


def test_a_collate_fn_may_reuse_a_buffer_that_grows():
    memory = [torch.zeros(1, dtype=torch.int64)]

    def collate(rows):
        if rows[0] == 4:
            memory[0] = torch.zeros(8, dtype=torch.int64)
        return memory[0].fill_(rows[0])

    loader = DataLoader(streams.Plain(20), 4, collate_fn=collate)
    assert [int(batch[0]) for batch in loader] == [0, 4, 8, 12, 16]


@dataclass
class Episode:
    number: int


def test_a_stream_may_reuse_an_object_from_any_batch_on_and_others_arrive_as_themselves():
    own = [Episode(number) for number in range(8)]

    class Episodes(data.IterableDataset):
        def __iter__(self):
            yield from own
            reused = Episode(0)
            for reused.number in range(8, 16):
                yield reused

    seen = [(row, row.number) for row in DataLoader(Episodes(), None)]
    assert [number for _, number in seen] == list(range(16))
    assert all(row is mine for (row, _), mine in zip(seen, own, strict=False))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("stream", [streams.Continues, streams.Sticky])
def test_a_stream_that_was_moved_before_the_first_batch_is_saved_there(stream, workers):
    dataset = stream(6)
    dataset.load_state_dict({"done": 4})
    state = through_json(DataLoader(dataset, 2, num_workers=workers).state_dict())
    resumed = DataLoader(stream(6), 2, num_workers=workers)
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state
    assert take(resumed) == [[4, 5]]


def test_a_constant_tensor_in_a_datasets_state_is_no_change():
    class Scaled(Rows):
        def state_dict(self):
            self.kept = [*getattr(self, "kept", []), torch.ones(3)]  # each at a new address
            return {"scale": self.kept[-1]}

        def load_state_dict(self, state):
            pass

    for saved, loaded in [(2, 0), (0, 3)]:
        loader, resumed = (DataLoader(Scaled(12), 2, num_workers=n) for n in (saved, loaded))
        take(loader, 3)
        resumed.load_state_dict(loader.state_dict())
        assert flat(take(resumed)) == list(range(6, 12))


@pytest.mark.parametrize("size", [2**8, 2**18])
def test_a_view_outlasts_its_batchs_move_into_a_queue(size):
    class Blocks(Rows):
        def __getitem__(self, index):
            return torch.full((size,), float(index))

    def run():
        queue, held = torch.multiprocessing.SimpleQueue(), []
        for batch in DataLoader(Blocks(12), num_workers=1):
            view = batch.numpy()
            queue.put(batch)
            held.append((view, batch, queue.get()))
        return [[(float(part.min()), float(part.max())) for part in parts] for parts in held]

    assert run_apart(run) == [[(index, index)] * 3 for index in range(12)]


def test_spawned_workers_outlive_the_use_of_the_last_batch():
    for pid in DataLoader(Process(2), num_workers=1, multiprocessing_context="spawn"):
        assert not gone(int(pid))
    assert not psutil.pid_exists(int(pid))


@pytest.mark.parametrize("dataset", [Rows(20), streams.Plain(20)], ids=["rows", "stream"])
@pytest.mark.usefixtures("pretended_accelerator")
def test_batches_are_pinned_as_they_arrive(monkeypatch, dataset):
    monkeypatch.setattr(Episode, "pin_memory", lambda self: pinned.append(self) or self, False)
    pinned, threads = [], threading.active_count()
    batches = iter(DataLoader(dataset, num_workers=2, collate_fn=Episode, pin_memory=True))
    next(batches)
    eventually(lambda: len(pinned) >= 5)  # while the loop asks for nothing
    assert len(list(batches)) == 19
    eventually(lambda: threading.active_count() <= threads)


def test_a_datasets_own_generator_does_not_depend_on_timing():
    class Uneven(Rows):
        generator = random.Random(7)

        def __getitem__(self, index):
            time.sleep(0.02 * (random.SystemRandom().random() < 0.2))
            return self.generator.random()

    expected = take(data.DataLoader(Uneven(40), num_workers=2))
    assert take(DataLoader(Uneven(40), num_workers=2, rng=None)) == expected


def _over_a_kept_store(rank, lengths, port, start, crash):
    store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=30))
    meeting_place = dist.PrefixStore(f"gloo {start}", store)
    dist.init_process_group("gloo", store=meeting_place, rank=rank, world_size=len(lengths))
    # Gloo cannot itself start twice over the same keys.
    backend, _ = dist.distributed_c10d._world.pg_map[dist.group.WORLD]
    dist.distributed_c10d._world.pg_map[dist.group.WORLD] = backend, store
    if crash:
        seekloader.ranks.store._timeout_of = lambda group, store: 0.1
    loader = DataLoader(streams.Plain(lengths[rank]), shard=False, tail="pad")
    if crash:
        if rank == 0:
            with pytest.raises(TimeoutError):
                take(loader)
        return None
    time.sleep(0.2 * (rank == start % 2))
    return len(take(loader))


def test_a_restart_over_the_same_store_hears_nothing_of_earlier_starts():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    starts = [(6, 8, 10), (9, 15), None, (4, 3), (20, 5), (1, 7)]
    for start, lengths in enumerate(starts):
        arguments = (lengths or (5, 5), store.port, start, lengths is None)
        steps = run_ranks(len(arguments[0]), _over_a_kept_store, *arguments, group=False)
        assert lengths is None or steps == [max(lengths)] * len(lengths)
