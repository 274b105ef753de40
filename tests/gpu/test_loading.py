"""Pinning, copies, workers, generators and collectives, on the device under test."""

import multiprocessing
import os
import signal
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.utils import data

from seekloader import DataLoader
from tests.gpu.support import apart, in_a_group
from tests.support.data import Rows, flat, take
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


class Stateful(Rows):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Stream(data.IterableDataset):
    """The rows of a map-style dataset, dealt to the workers."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        worker = data.get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return (self.rows[index] for index in range(first, len(self.rows), step))


class Pair(NamedTuple):
    rows: torch.Tensor
    name: str


class Custom:
    def __init__(self, rows):
        self.rows = rows

    def pin_memory(self):
        return Custom(self.rows.pin_memory())


def nested(rows):
    rows = torch.tensor(rows)
    return {"pair": Pair(rows + 1, "a"), "list": [rows.float(), 3], "custom": Custom(rows * 2)}


def outline(value):
    """The types, the values, and what is pinned."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist(), value.is_pinned()
    if isinstance(value, Custom):
        return Custom, outline(value.rows)
    if isinstance(value, dict):
        return {name: outline(part) for name, part in value.items()}
    return (type(value), *map(outline, value)) if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("workers", [0, 2])
@apart
def test_pinned_batches_equal_torchs(device, workers):
    for dataset in (Rows(10), Stateful(10), Stream(Rows(10))):
        for collate in (None, nested):
            arguments = {"num_workers": workers, "collate_fn": collate, "pin_memory": True}
            ours = list(DataLoader(dataset, 4, **arguments))
            assert outline(ours) == outline(list(data.DataLoader(dataset, 4, **arguments)))
            rows = ours[0]["custom"].rows if collate else ours[0]
            assert rows.is_pinned() or device == "cpu"


class Images(Rows):
    def __getitem__(self, index):
        return torch.full((3, 224, 224), float(index))


@pytest.mark.parametrize("pinned", [False, True])
@apart
def test_copies_out_of_reused_memory_stay_intact(device, pinned):
    for dataset in (Images(64), Stream(Images(64))):
        copies = []
        for batch in DataLoader(dataset, 2, num_workers=2, pin_memory=pinned):
            if device == "cuda":
                torch.cuda._sleep(50_000_000)  # The copy waits in line while the loader goes on.
            copies.append(batch.to(device, non_blocking=True, copy=True))
        rows = torch.cat(copies).flatten(1)
        assert torch.equal(rows.amin(1), rows.amax(1))
        assert sorted(rows[:, 0].tolist()) == list(range(64))


@pytest.mark.filterwarnings("ignore:.*worker")
@in_a_group
def test_a_worker_that_is_killed_after_the_device_has_started_is_replaced(device):
    for dataset in (Rows(200), Stream(Rows(200))):
        whole = take(DataLoader(dataset, 2, num_workers=2, shard=True))
        before = set(multiprocessing.active_children())
        batches = iter(DataLoader(dataset, 2, num_workers=2, pin_memory=True, shard=True))
        first = take(batches, 3)
        os.kill((set(multiprocessing.active_children()) - before).pop().pid, signal.SIGKILL)
        assert first + [batch.to(device).tolist() for batch in batches] == whole
        dist.all_reduce(total := torch.ones(1, device=device))
        assert total.item() == dist.get_world_size()


class OnDevice(Rows):
    def __init__(self, size, device):
        self.size, self.device = size, device

    def __getitem__(self, index):
        return torch.full((4,), index, device=self.device)


@apart
def test_workers_may_return_tensors_on_the_device(device):
    loader = DataLoader(OnDevice(8, device), 2, num_workers=1, multiprocessing_context="spawn")
    rows = []
    for batch in loader:  # The last one is used while its worker must still be alive.
        assert batch.device.type == device
        rows += (batch + 1)[:, 0].tolist()
    assert rows == list(range(1, 9))


class DrawnOnDevice(Rows):
    def __init__(self, size, device):
        super().__init__(size)
        self.device = device

    def __getitem__(self, index):
        return torch.rand((), device=self.device).cpu()


@apart
def test_the_fetch_that_starts_the_device_in_a_worker_is_seeded(device):
    def build():
        arguments = {"num_workers": 1, "multiprocessing_context": "spawn", "seed": 0}
        return DataLoader(DrawnOnDevice(6, device), 2, **arguments)

    resumed = build()
    resumed.skip(2)
    assert take(resumed) == take(build())[1:]


@apart
def test_a_default_device(device):
    def run():
        loaders = (
            DataLoader(Rows(12), 4, shuffle=True, seed=1),
            DataLoader(Rows(12), 4, rng=None),
            DataLoader(Stream(Rows(12)), 4),
            DataLoader(Stream(Rows(12)), 4, rng=None),
            DataLoader(Rows(12), 4, shuffle=True, seed=1, num_workers=1, collate_fn=on_cpu),
            DataLoader(Stream(Rows(12)), 4, num_workers=1, collate_fn=on_cpu),
        )
        return [take(loader) for loader in loaders]

    def on_cpu(rows):  # A forked worker cannot use CUDA.
        return torch.tensor(rows, device="cpu")

    expected = run()
    torch.set_default_device(device)
    assert run() == expected
    assert next(iter(DataLoader(Rows(4)))).device.type == device


class Augmented(OnDevice):
    def __getitem__(self, index):
        return torch.rand(2, device=self.device)


@apart
def test_the_devices_generator_is_seeded_for_a_fetch_and_put_back(device):
    def draw():
        return torch.rand(2, device=device).tolist()

    torch.manual_seed(1)
    undisturbed = [draw() for _ in range(4)]
    torch.manual_seed(1)
    loader, batches, draws, states = DataLoader(Augmented(8, device), 2, seed=0), [], [], []
    for batch in loader:
        batches.append(batch.tolist())
        draws.append(draw())
        states.append(loader.state_dict())
    assert draws == undisturbed
    assert len(set(flat(flat(batches)))) == 16

    torch.manual_seed(2)
    resumed = DataLoader(Augmented(8, device), 2)
    resumed.load_state_dict(states[1])
    assert take(resumed) == batches[2:]


@in_a_group
def test_gather_and_verify(device):
    for place in ("cpu", device):  # NCCL has no backend for the first.
        loader = DataLoader(Rows(11), 2, shard=True)
        loader.verify()
        parts = [loader.gather(batch.to(place)) for batch in loader]
        assert {part.device.type for part in parts} == {place}
        assert torch.cat(parts).tolist() == list(range(11))
    if dist.get_world_size() > 1:
        with pytest.raises(RuntimeError, match="disagree on the loader's seed"):
            DataLoader(Rows(8), shuffle=True, shard=True, seed=dist.get_rank()).verify()


def test_gather_names_the_cause_if_the_group_can_send_from_no_device_here(device):
    def check(rank):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        dist.init_process_group("cuda:gloo")
        batch = next(iter(loader := DataLoader(Rows(4), 2, shard=True)))
        with pytest.raises(RuntimeError, match=r"sends only from cuda.*cpu:gloo"):
            loader.gather(batch)
        dist.destroy_process_group()

    run_ranks(2, check, group=False)
