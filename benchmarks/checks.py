"""What the checks of rows and ranks cost: to build a loader, in time, and in store requests."""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import Subset, TensorDataset
from workloads import Tokens

import seekloader


def datasets_of(rows):
    random = np.random.default_rng(0)
    tokens = random.integers(50_000, size=(min(rows, 20_000), 512))
    return {
        "files and labels": [(f"/data/train/{row % 1000}/{row}.jpg", row) for row in range(rows)],
        "a Subset": Subset(range(rows), random.permutation(rows).tolist()),
        "a tensor of tokens": TensorDataset(torch.from_numpy(tokens)),
        "dicts of token lists": [{"input_ids": ids} for ids in tokens[:4096].tolist()],
    }


def measure_building(rows):
    print(
        "| Dataset | CPU ms to build a loader, and again before its first batch on several ranks |"
    )
    print("| --- | --- |")
    for name, dataset in datasets_of(rows).items():
        times = []
        for _ in range(3):
            start = time.process_time()
            seekloader.DataLoader(dataset)
            times.append(time.process_time() - start)
        print(f"| {name} | {1000 * min(times):.1f} |")


def seconds_of_epoch(loader):
    dist.barrier()
    start = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start


def epoch_times(steps, rounds):
    """The median seconds of an epoch with the handshake, and of one without."""
    make = partial(seekloader.DataLoader, Tokens(64 * steps), 32, shuffle=True, shard=True)
    pairs = [
        [seconds_of_epoch(make(seed=seed, checks=checks)) for checks in (True, False)]
        for seed in range(rounds)
    ]
    return [statistics.median(times) for times in zip(*pairs, strict=True)]


class CountingStore(dist.Store):
    """Passes requests on to a real store, and counts the library's."""

    requests = 0

    def __init__(self, store):
        super().__init__()
        for name in ("set", "get", "add", "compare_set", "check", "wait", "delete_key"):
            setattr(self, name, partial(self.request, getattr(store, name)))
        self.deleteKey = self.delete_key  # Torch's C++ side looks for it by this name.

    def request(self, method, key, *arguments):
        CountingStore.requests += "seekloader" in str(key)
        return method(key, *arguments)


def requests_of_passes():
    """This rank's in a first pass, which draws the seed, and in a second, with ranks in step."""
    rows, counts = range(16 * dist.get_world_size()), []
    loader = seekloader.DataLoader(rows, 2, shuffle=True, shard=True)
    for _ in range(2):
        before = CountingStore.requests
        for _ in loader:
            dist.barrier()
        counts.append(CountingStore.requests - before)
    return counts


def on_rank(function, folder, world_size, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = CountingStore(dist.FileStore(f"{folder}/store", world_size))
    dist.init_process_group("gloo", None, timedelta(minutes=5), world_size, rank, store)
    result = function()
    dist.barrier()
    dist.destroy_process_group()
    return result


def on_ranks(world_size, function):
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(world_size, multiprocessing.get_context("fork")) as pool,
    ):
        return list(pool.map(partial(on_rank, function, folder, world_size), range(world_size)))


def measure_epoch(steps, rounds):
    checked, plain = on_ranks(2, partial(epoch_times, steps, rounds))[0]
    print(f"{steps:,} token batches on each of 2 ranks: {checked:.3f} s checked, {plain:.3f} s not")


def measure_requests(worlds):
    print("\n| Ranks | Most requests of a rank to the store, first pass | Later pass |")
    print("| --- | --- | --- |")
    most = [np.max(on_ranks(world_size, requests_of_passes), 0) for world_size in worlds]
    for world_size, (first, later) in zip(worlds, most, strict=True):
        print(f"| {world_size} | {first} | {later} |")
    print()
    assert most[0].all() and (most[-1] <= most[0]).all(), "the requests grow with the world size"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    tiny = parser.parse_args().tiny
    torch.set_num_threads(1)
    measure_epoch(*(4, 1) if tiny else (2000, 9))
    measure_requests((2, 4) if tiny else (2, 8, 32))
    measure_building(100 if tiny else 10**6)
