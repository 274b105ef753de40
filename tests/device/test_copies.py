"""The order of copies, waits and frees, against GPUs that put off all that they may."""

import threading
import time
from itertools import islice

import pytest
import torch
from torch.utils import data

from seekloader import DataLoader, ShardedStream
from seekloader.workers.device import DeviceCopier
from tests.device.pretended import OnGpu, Stream
from tests.device.test_batches import InPlace
from tests.support.data import Counting, Rows, flat, take


class Dealt(data.IterableDataset):
    """With a state, so that a resume begins with whichever worker's turn it is."""

    done = 0

    def __iter__(self):
        worker = data.get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        for row in range(first + self.done * step, 48, step):
            self.done += 1
            yield row
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


KINDS = {
    "table": lambda: Rows(48),
    "stateful": lambda: Counting(48),
    "stream": Dealt,
    "sharded": lambda: ShardedStream(range(4), lambda shard: range(12 * shard, 12 * shard + 12)),
}
everywhere = pytest.mark.parametrize(("kind", "workers"), [(k, w) for k in KINDS for w in (0, 2)])


def build(kind, workers, **more):
    return DataLoader(KINDS[kind](), 4, num_workers=workers, seed=0, **more)


def let_arrive(loader):
    """As a step that takes longer than a read does."""
    pool, deadline = loader._batch_source.run.executor._pool, time.monotonic() + 20
    while pool and any(pool.queues) and time.monotonic() < deadline:
        pool.collect(0.01)


def steps(gpus, loader, count=None):
    """Each step queues a kernel and drops its batch."""
    for batch in islice(loader, count):
        values = gpus.read(batch)
        del batch
        let_arrive(loader)
        yield values


@everywhere
@pytest.mark.parametrize("copies_first", [False, True])
def test_the_steps_read_the_right_values_whichever_stream_is_ahead(
    gpus, kind, workers, copies_first
):
    read = list(steps(gpus, build(kind, workers, device="cuda")))
    assert not any(read)  # The loader never waited for a step...
    gpus.finish(copies_first)
    assert read == take(build(kind, workers))
    assert gpus.copies == [rows[0] for rows in read]  # ...and copied each batch once, on the side.
    assert gpus.blocking_copies == 0
    assert len(gpus.sides) == 1
    assert gpus.current is gpus.defaults[0]


@pytest.mark.parametrize(
    ("missing", "copies_first"), [((Stream, "wait_event"), False), ((OnGpu, "record_stream"), True)]
)
def test_the_pretence_shows_a_missing_call(gpus, monkeypatch, missing, copies_first):
    monkeypatch.setattr(*missing, lambda *_: None)
    read = list(steps(gpus, build("table", 0, device="cuda")))
    gpus.finish(copies_first)
    assert read != take(build("table", 0))


@pytest.mark.parametrize("kind", ["table", "stateful", "stream"])
@pytest.mark.parametrize("saved_at", [0, 3])
def test_the_next_batch_is_copied_during_the_step_and_is_not_counted(gpus, kind, saved_at):
    plain, loader = build(kind, 2), build(kind, 2, device="cuda")
    whole, states = zip(*((batch.tolist(), plain.state_dict()) for batch in plain), strict=True)
    if saved_at:
        loader.load_state_dict(states[saved_at - 1])
    for step, _ in enumerate(steps(gpus, loader), saved_at):
        assert loader.state_dict() == states[step]
        if step > saved_at:
            assert gpus.copies == [rows[0] for rows in whole[saved_at : step + 2]]
    assert threading.current_thread() not in gpus.pinned_in


def test_the_samples_that_a_sharded_streams_workers_send_are_not_copied(gpus):
    stream = ShardedStream(range(4), lambda shard: iter(torch.arange(8) + 8 * shard))
    read = list(steps(gpus, DataLoader(stream, 4, num_workers=2, device="cuda")))
    gpus.finish()
    assert gpus.copies == [rows[0] for rows in read]
    assert gpus.pinned_in == {threading.current_thread()}


def seek(loader):
    loader.seek(0, 8)


def resize(loader):
    loader.batch_size = 3


def reload(loader):
    loader.load_state_dict(loader.state_dict())


MOVES = [seek, resize, lambda loader: loader.exclude([12, 13, 40]), lambda loader: loader.skip(4)]


@pytest.mark.parametrize("move", [*MOVES, lambda loader: next(loader.preview()), reload])
def test_a_move_discards_what_was_copied_ahead(gpus, move):
    def run(loader, read):
        seen = []
        while loader.epoch == 0:
            for batch in loader:
                seen.append((read(batch), loader.state_dict()))
                let_arrive(loader)
                if len(seen) == 3:
                    move(loader)
                    if move is reload:
                        break
        return seen

    seen = run(build("table", 2, device="cuda"), gpus.read)
    gpus.finish(copies_first=True)
    assert seen == run(build("table", 2), torch.Tensor.tolist)


@everywhere
def test_commits_count_only_what_the_loop_has_committed(gpus, kind, workers):
    loader = build(kind, workers, device="cuda", auto_commit=False)
    running = steps(gpus, loader)
    list(islice(running, 4))
    loader.commit(), loader.commit()
    resumed = build(kind, workers)
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed) == take(build(kind, workers))[2:]


def test_a_sampler_that_the_loop_steers_is_read_no_sooner(gpus):
    class Steered(data.Sampler):
        row = 0

        def __iter__(self):
            for _ in range(8):
                yield self.row

    def run(read, **more):
        sampler, seen = Steered(), []
        for batch in DataLoader(Rows(48), sampler=sampler, **more):
            seen.append(read(batch))
            sampler.row += 3
        return seen

    for workers in (0, 1):
        seen = run(gpus.read, device="cuda", num_workers=workers)
        gpus.finish()
        assert seen == run(torch.Tensor.tolist, num_workers=workers)


@everywhere
def test_a_copy_that_fails_raises_at_its_own_step_and_loses_nothing(gpus, kind, workers):
    whole, loader, read = take(build(kind, workers)), build(kind, workers, device="cuda"), []
    gpus.fails_on = whole[4][0]
    with pytest.raises(torch.OutOfMemoryError):
        read.extend(steps(gpus, loader))
    assert len(read) == loader.state_dict()["step"] == 4
    gpus.fails_on = None
    read.extend(steps(gpus, loader))
    gpus.finish()
    assert read == whole


def test_a_row_that_fails_raises_at_its_own_step(gpus):
    class Broken(Rows):
        def __getitem__(self, index):
            return index // (index != 17)

    read = []
    with pytest.raises(ZeroDivisionError):
        read.extend(steps(gpus, DataLoader(Broken(48), 4, num_workers=2, device="cuda")))
    gpus.finish()
    assert flat(read) == list(range(16))


def test_a_workers_shared_memory_may_be_reused_while_copies_wait(gpus):
    class Large(Rows):
        def __getitem__(self, index):
            return torch.full((2**17,), float(index))

    batches = list(DataLoader(Large(24), num_workers=1, device="cuda"))
    gpus.finish()
    assert [batch.memory.unique().tolist() for batch in batches] == [[row] for row in range(24)]


@pytest.mark.parametrize("pinned", [False, True])
def test_a_dataset_may_fill_its_buffer_again(gpus, pinned):
    buffer = torch.zeros(1).pin_memory() if pinned else torch.zeros(1)

    class Refilled(Rows):
        def __getitem__(self, index):
            return buffer.fill_(index)

    read = list(steps(gpus, DataLoader(Refilled(6), None, device="cuda")))
    assert not any(read)
    gpus.finish()
    assert flat(read) == list(range(6))


def test_the_current_device_and_stream_are_the_loops_own(gpus):
    batch = next(iter(DataLoader(Rows(4), 2, device="cuda:1")))
    assert (batch.gpu, batch.users, gpus.current) == (1, [gpus.defaults[1]], gpus.defaults[0])

    loader = DataLoader(Rows(4), 2, device="cuda")  # A framework chooses the GPU only later.
    torch.accelerator.set_stream(own := Stream(torch.device("cuda:1")))
    values = gpus.read(batch := next(iter(loader)))
    own.run()
    assert (values, batch.gpu, batch.users, gpus.current) == ([0, 1], 1, [own], own)


class Moves:
    calls = 0

    def __init__(self, rows):
        self.x = torch.tensor(rows)

    def to(self, device):
        Moves.calls += 1
        self.x = self.x.to(device=device)
        return self


def test_an_objects_to_is_called_once_and_finds_its_tensors_copied(gpus, monkeypatch):
    monkeypatch.setattr(Moves, "calls", 0)
    loader, read = build("table", 2, device="cuda", collate_fn=Moves), []
    for batch in loader:
        read.append(gpus.read(batch.x))
        assert Moves.calls == len(read)
        let_arrive(loader)
    gpus.finish(copies_first=True)
    assert flat(read) == list(range(48))
    assert gpus.blocking_copies == 1  # The first batch shows what the class moves.


def test_what_an_objects_to_leaves_on_the_host_is_never_copied(gpus):
    batches = list(build("table", 2, device="cuda", collate_fn=lambda r: InPlace(torch.tensor(r))))
    assert not gpus.copies
    assert all(type(b.parts["x"]) is OnGpu and type(b.lengths) is not OnGpu for b in batches)


def test_odd_tensors(gpus):
    ids, there = torch.arange(3), torch.ones(1).to(torch.device("cuda"))
    batch = [ids, ids, torch.tensor([5]).expand(3), torch.ones(2, requires_grad=True), there]
    batch = DeviceCopier(torch.device("cuda")).deliver(batch)
    read = [gpus.read(tensor) for tensor in batch]
    gpus.finish()
    assert read == [[0, 1, 2], [0, 1, 2], [5, 5, 5], [1, 1], [1]]
    assert batch[0].memory is not batch[1].memory  # The loop may write into its labels.
    assert batch[4] is there


def test_a_pass_that_is_left_holds_no_memory_on_the_device(gpus):
    loader = build("table", 2, device="cuda")
    list(steps(gpus, loader, 3))
    assert len(gpus.copies) == len(gpus.sides[0].free) == 4
