"""Torch's arguments work as they do in torch."""

import gc
import inspect
import multiprocessing
import os
import random
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from torch.utils import data

import seekloader
from seekloader import DataLoader
from tests.support.data import Noisy, Rows, flat, take


class Many(Rows):
    def __getitems__(self, indices):
        return [{"index": index, "company": len(indices)} for index in indices]


class Whereabouts(Rows):
    note = None

    def __getitem__(self, index):
        info = data.get_worker_info()
        return info.dataset is self, info.id == self.note, info.num_workers, os.getpid()


def leave_note(worker_id):
    data.get_worker_info().dataset.note = worker_id


def test_the_signature_begins_with_torchs():
    ours, torchs = (inspect.signature(kind).parameters for kind in (DataLoader, data.DataLoader))
    for mine, theirs in zip(ours.values(), torchs.values(), strict=False):
        assert (mine.name, mine.kind, mine.default) == (theirs.name, theirs.kind, theirs.default)
    assert issubclass(DataLoader, data.DataLoader)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("dataset", "arguments"),
    [
        (Many(7), {"batch_size": 3}),
        (Many(7), {"batch_size": None}),
        (Rows(7), {"batch_size": 3, "drop_last": True}),
        (Rows(7), {"batch_size": 3, "collate_fn": tuple}),
        (Rows(7), {"batch_sampler": [[4, 2], [0], [1, 1, 6]]}),
        (Rows(0), {"batch_size": 3}),
        (np.arange(12.0).reshape(6, 2), {"batch_size": None}),
        (torch.arange(8), {"batch_size": None, "sampler": [[1, 2], [5]]}),
        (data.TensorDataset(torch.arange(5), torch.ones(5, 2)), {"batch_size": 2}),
        ([("a", 1.5), ("b", 2.5)], {"batch_size": 2}),
    ],
)
def test_the_batches_are_torchs(dataset, arguments, workers):
    ours = DataLoader(dataset, num_workers=workers, **arguments)
    torchs = data.DataLoader(dataset, **arguments)
    assert repr(list(ours)) == repr(list(torchs))
    assert len(ours) == len(iter(ours)) == len(torchs)
    assert (ours.batch_size, ours.drop_last) == (torchs.batch_size, torchs.drop_last)
    assert ours.dataset is dataset


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_find_their_own_dataset(method):
    loader = DataLoader(
        Whereabouts(6),
        num_workers=1,
        worker_init_fn=leave_note,
        multiprocessing_context=method,
        persistent_workers=True,
        collate_fn=list,
    )
    (row,) = set(flat(loader) + flat(loader))
    assert row[:3] == (True, True, 1)
    assert row[3] != os.getpid()


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_end_with_their_pass_or_their_loader(persistent):
    gc.collect()
    before = set(multiprocessing.active_children())
    loader = DataLoader(Rows(50), num_workers=2, persistent_workers=persistent)
    take(loader, 2)
    assert len(set(multiprocessing.active_children()) - before) == 2 * persistent
    del loader
    assert set(multiprocessing.active_children()) <= before


def test_settings_may_change_between_passes():
    loader = DataLoader(Rows(4), batch_size=2)
    take(loader)
    loader.collate_fn = sum
    assert list(loader) == [1, 5]
    for name in ("batch_size", "sampler", "tail"):
        with pytest.raises(ValueError, match=name):
            setattr(loader, name, None)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.newest  # Torch 2.6 gives no warning.
def test_pinning_follows_torch(workers):
    loader = DataLoader(Rows(4), batch_size=2, pin_memory=True, num_workers=workers)
    if torch.accelerator.is_available():
        assert all(batch.is_pinned() for batch in loader)
    else:
        with pytest.warns(UserWarning, match="no accelerator is found"):
            assert take(loader) == [[0, 1], [2, 3]]


def test_out_of_order_delivery_has_no_state(tmp_path):
    class WaitsForTheLoop(Rows):
        def __getitem__(self, index):
            while index == 0 and not (tmp_path / "go").exists():
                time.sleep(0.01)
            return index

    loader, seen = DataLoader(WaitsForTheLoop(8), num_workers=2, in_order=False, timeout=60), []
    for batch in loader:
        (tmp_path / "go").touch()
        assert loader.last_batch.indices == batch.tolist()
        seen += batch.tolist()
    assert seen[0] != 0
    assert (sorted(seen), loader.epoch) == (list(range(8)), 1)
    with pytest.raises(RuntimeError, match="in_order=True"):
        loader.state_dict()


def test_where_the_seed_comes_from():
    def order(**arguments):
        return take(DataLoader(Rows(30), batch_size=30, **arguments))

    generator, sampler = torch.Generator().manual_seed(4), seekloader.RandomSampler
    assert order(shuffle=True, seed=0) == order(shuffle=True, seed=0) != order(shuffle=True, seed=4)
    torch.manual_seed(4)
    assert order(shuffle=True) == order(shuffle=True, generator=generator)
    assert order(sampler=sampler(range(30), seed=5), generator=generator) == order(
        shuffle=True, seed=5, generator=generator
    )


@pytest.mark.parametrize("workers", [0, 1])
def test_the_loops_generators_give_one_seed_and_are_else_left_alone(workers):
    def draws(batches, seeds=0):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        torch.empty(seeds, dtype=torch.int64).random_()
        return [(random.gauss(), np.random.randn(), torch.randn(()).item()) for _ in batches]

    for seed in (None, 1):
        loader = DataLoader(Noisy(5), shuffle=True, num_workers=workers, seed=seed)
        assert draws(loader) == draws(range(5), seeds=int(seed is None))


def test_noise_differs_by_row_epoch_and_seed():
    loaders = [DataLoader(Noisy(20), batch_size=2, seed=seed) for seed in (0, 1)]
    noise = flat(row[1:] for loader in loaders * 2 for row in flat(take(loader)))
    assert len(set(noise)) == len(noise) == 240


def test_without_seeding_the_dataset_draws_from_the_loops_generators():
    torch.manual_seed(0)
    expected = [row[3] for row in flat(take(torch.utils.data.DataLoader(Noisy(3))))]
    torch.manual_seed(0)
    assert [row[3] for row in flat(take(DataLoader(Noisy(3), rng=None)))] == expected


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"tail": "drop"}, ValueError, "tail must be one of"),
        ({"rng": True}, ValueError, "rng must be one of"),
        ({"checks": None}, ValueError, "checks must be one of"),
        ({"shard": 1}, ValueError, "shard must be one of"),
        ({"seed": "1"}, TypeError, "seed must be an integer"),
        ({"max_errors": -1}, ValueError, "max_errors"),
        ({"topology": 2}, TypeError, "topology must be"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"shuffle": True, "sampler": [0]}, ValueError, "mutually exclusive"),
        ({"batch_size": 2, "batch_sampler": [[0]]}, ValueError, "mutually exclusive"),
        ({"persistent_workers": True}, ValueError, "num_workers"),
        ({"batch_sampler": seekloader.RandomSampler([0])}, ValueError, "as sampler="),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        DataLoader(Rows(4), **arguments)


def test_bad_moves_change_nothing():
    loader = DataLoader(Rows(10))
    take(loader, 3)
    state = loader.state_dict()
    for move, *arguments in [("seek", 0, 11), ("seek", -1), ("skip", -1), ("set_epoch", 1.0)]:
        with pytest.raises((TypeError, ValueError), match=r"must be|past the end"):
            getattr(loader, move)(*arguments)
    assert loader.state_dict() == state


def test_the_library_imports_no_framework():
    frameworks = {"accelerate", "datasets", "lightning", "torchdata", "transformers", "verl"}
    code = (
        "import sys; from seekloader import *; list(DataLoader([1]));"
        f"sys.exit(sorted({frameworks} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
