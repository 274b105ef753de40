"""A script that varies its order or noise under torch's loader does so under ours, or is told."""

import copy
import os
import pickle
import queue
import random
import signal
import threading
import time
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils import data

from seekloader import DataLoader, DataWarning, Topology
from tests.support import streams
from tests.support.data import Noisy, Rows, flat, take
from tests.support.ranks import run_apart, run_ranks

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")


@pytest.mark.parametrize("arguments", [{"shuffle": True}, {"sampler": data.RandomSampler(Rows(9))}])
def test_a_sweep_over_manual_seed_is_told_and_seed_torch_follows_it(arguments):
    def order(manual, **more):
        torch.manual_seed(manual)
        return take(DataLoader(Rows(9), 3, **arguments, **more))

    with pytest.warns(DataWarning, match=r'manual_seed\(1\).*seed="torch"'):
        assert order(1) == order(0) == order(2, seed=0)
    assert order(1, seed="torch") == order(1, seed="torch") != order(2, seed="torch")
    torch.manual_seed(1)
    take(DataLoader(Rows(9), 3))
    take(DataLoader(Rows(9), 3, shuffle=True, generator=torch.Generator()))


def test_a_drawn_seed_differs_by_loader_and_yields_to_a_states():
    first, second = (DataLoader(Noisy(12), 3, shuffle=True, seed="torch") for _ in range(2))
    assert first.seed != second.seed
    take(batches := iter(first), 2)
    second.load_state_dict(first.state_dict())
    assert take(second) == take(batches)


def _drawn_on_ranks(rank):
    torch.manual_seed(10 + rank)
    loader = DataLoader(Rows(24), 3, shuffle=True, seed="torch")
    if rank == 0:
        next(iter(loader))
        take(DataLoader(Rows(5), shuffle=True, seed="torch", shard=False))
    dist.barrier()
    unseeded = DataLoader(Rows(24), 3, shuffle=True)  # Ranks that seed themselves are not told.
    found = loader.seed, flat(take(loader)), flat(take(unseeded))
    torch.manual_seed(5)
    with warnings.catch_warnings(record=True, action="always") as told:
        for _ in DataLoader(Rows(24), 3, shuffle=True):
            dist.barrier()
    assert ["manual_seed(5)" in str(warning.message) for warning in told] == [True]
    return found


def test_ranks_take_the_seed_that_rank_0_drew():
    (seed, first, a), (other, second, b) = run_ranks(2, _drawn_on_ranks)
    torch.manual_seed(10)
    assert seed == other == DataLoader(Rows(24), seed="torch").seed
    assert sorted(first + second) == sorted(a + b) == list(range(24))
    with pytest.warns(DataWarning, match="no process group"):
        take(DataLoader(Rows(4), seed="torch", topology=Topology(0, 2)))


@pytest.mark.parametrize("dataset", [lambda: Rows(12), lambda: list(range(12))])
@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_a_loader_that_repeats_anothers_order_is_told(dataset, generator):
    def build(rows, **arguments):
        return DataLoader(rows, 3, shuffle=True, generator=generator, **arguments)

    rows = dataset()
    next(iter(build(rows)))  # a look
    take(build(rows))
    with pytest.warns(DataWarning, match=r'same order.*set_epoch.*seed="torch"'):
        take(build(rows))
    rows = dataset()
    with pytest.warns(DataWarning, match="same order"):
        list(zip(build(rows), build(rows), strict=True))
    for epoch in range(2):
        for loader in (build(rows, seed=4), build(rows, seed="torch"), DataLoader(rows, 3)):
            take(loader)
        named = build(rows)
        named.set_epoch(epoch)
        take(named)


class OwnNoise(Rows):
    def __init__(self, size):
        super().__init__(size)
        self.generator = random.Random(7)

    def __getitem__(self, index):
        return self.generator.random()


class OwnNoiseStream(streams.Continues):
    generator = random.Random(7)

    def make(self, row):
        return self.generator.random()


@pytest.mark.parametrize("kind", [OwnNoise, OwnNoiseStream])
@pytest.mark.parametrize(("workers", "rng"), [(0, "batch"), (2, "batch"), (0, "sample")])
def test_seed_fn_makes_a_datasets_own_generator_resume(kind, workers, rng):
    def make():
        arguments = {"num_workers": workers, "rng": rng}
        return DataLoader(kind(12), 2, seed_fn=lambda ds, n: ds.generator.seed(n), **arguments)

    seen = streams.check_resumes(make, 2, lambda steps: [2, 8])
    assert len(set(flat(step[0] for step in seen))) == 24
    with pytest.raises(ValueError, match="seed_fn"):
        DataLoader(kind(12), seed_fn=print, rng=None)


def test_what_persistent_workers_drew_for_a_pass_left_early_is_what_torchs_drew():
    class Uneven(OwnNoise):
        def __getitem__(self, index):
            time.sleep(0.2 * (index == 2))
            return super().__getitem__(index)

    def run(kind):
        loader = kind(Uneven(60), num_workers=2, persistent_workers=True)
        return take(loader, 4), take(loader, 4)

    assert run(DataLoader) == run(data.DataLoader)


@pytest.mark.parametrize("arguments", [{}, {"rng": "sample"}, {"sampler": np.arange(6)}])
def test_ranks_with_rows_of_their_own_draw_their_own_noise(arguments):
    def noise(rank):
        loader = DataLoader(Noisy(6), 2, shard=False, topology=Topology(rank, 3), **arguments)
        return flat(row[1:] for row in flat(take(loader)))

    assert len({*noise(0), *noise(1), *noise(2)}) == 54
    assert noise(1) == noise(1)


@pytest.mark.parametrize("loop_draws", [False, True])
def test_a_thread_that_fetches_while_the_loop_draws_is_told(loop_draws):
    loader, batches = DataLoader(Noisy(40), 2), queue.Queue(2)
    with warnings.catch_warnings(record=True, action="always") as told:
        thread = threading.Thread(target=lambda: [batches.put(batch) for batch in loader])
        thread.start()
        for _ in range(20):
            batches.get(timeout=60)
            for _ in range(5):
                time.sleep(0.001)
                torch.rand(int(loop_draws))
        thread.join()
    assert ["num_workers" in str(warning.message) for warning in told] == [True] * loop_draws


class Dated(Rows):
    def __init__(self, size):
        super().__init__(size)
        self.held = [None]

    def set_epoch(self, epoch):
        self.held = [epoch]

    def __getitem__(self, index):
        return self.held[0]


class DatedStream(streams.ByEpoch):
    def __iter__(self):
        return iter([self.epoch] * 2)


@pytest.mark.parametrize("kind", [Dated, DatedStream])
@pytest.mark.parametrize("arguments", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_dataset_keeps_the_epoch_that_the_loop_names(kind, arguments):
    dataset, seen = kind(2), []
    loader = DataLoader(dataset, 2, **arguments)
    for named in (None, 10, 11, 11, None, 0):
        if named is not None:
            dataset.set_epoch(epoch=named)
        seen += take(loader)[0][:1]
    assert seen == [0, 10, 11, 11, 12, 0]
    assert set(vars(pickle.loads(pickle.dumps(dataset)))) == set(vars(copy.copy(dataset)))
    assert "set_epoch" not in vars(dataset)


def test_a_rebuilt_loader_keeps_a_named_epoch_and_not_an_earlier_loaders():
    class Fresh(DatedStream):
        def set_epoch(self, epoch):
            self.epoch = epoch

    dataset = Fresh(2)
    for epoch in (3, 4):
        dataset.set_epoch(epoch)
        loader = DataLoader(dataset, 2)
        assert take(loader) == [[epoch] * 2]
    assert take(loader) == [[5, 5]]
    assert take(DataLoader(dataset, 2)) == [[0, 0]]
    resumed = DataLoader(dataset, 2)
    dataset.set_epoch(0)
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed) == [[6, 6]]


@pytest.mark.parametrize("looks", [1, 2])
@pytest.mark.parametrize(
    "build",
    [
        lambda: DataLoader(Rows(8), 2, sampler=data.DistributedSampler(Rows(8), 1, 0)),
        lambda: DataLoader(Rows(8), 2, shuffle=True),
        lambda: DataLoader(streams.ByEpoch(8), 2),
    ],
)
def test_a_loop_that_evaluates_on_its_train_loader_resumes_with_a_whole_epoch(build, looks):
    def run(loader, epochs):
        for epoch in epochs:
            loader.set_epoch(epoch)
            trained = take(loader)
            for _ in range(looks):
                take(loader)
            yield trained, loader.state_dict()

    unbroken, resumed = list(run(build(), range(3))), build()
    resumed.load_state_dict(unbroken[1][1])
    assert resumed.state_dict() == unbroken[1][1]
    assert next(run(resumed, [2]))[0] == unbroken[2][0]


def test_a_loop_that_retries_one_bad_row_for_ever_is_told_and_can_be_stopped():
    class Bad(Rows):
        def __getitem__(self, index):
            return 1 // (index != 5)

    def run():
        batches, failures = iter(DataLoader(Bad(20), 2, num_workers=1)), 0
        with warnings.catch_warnings(record=True, action="always") as told:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            with pytest.raises(KeyboardInterrupt):
                while True:
                    try:
                        next(batches)
                    except Exception:
                        failures += 1
                        assert len(told) == (failures > 1)
                        if failures == 4:
                            os.register_at_fork(
                                after_in_parent=lambda: signal.raise_signal(signal.SIGINT)
                            )
        return str(told[0].message)

    message = run_apart(run)
    assert "max_errors" in message and "skip" in message
