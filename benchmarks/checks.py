"""What the checks of rows and ranks cost: to build a loader, and over an epoch on two ranks."""

import argparse
import multiprocessing
import statistics
import tempfile
import time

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


def on_rank(rank, folder, steps, rounds, results):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    pairs = []
    for seed in range(rounds):
        loader = seekloader.DataLoader(Tokens(64 * steps), 32, shuffle=True, seed=seed)
        pairs.append((seconds_of_epoch(loader), seconds_of_epoch(loader)))
    dist.barrier()
    if rank == 0:
        results.put([statistics.median(times) for times in zip(*pairs, strict=True)])


def measure_epoch(steps, rounds):
    """Only a loader's first epoch is checked, so its second is the measure."""
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = [(rank, folder, steps, rounds, results) for rank in range(2)]
        ranks = [context.Process(target=on_rank, args=each) for each in arguments]
        for rank in ranks:
            rank.start()
        checked, plain = results.get(timeout=600)
        for rank in ranks:
            rank.join()
    print(
        f"\n{steps:,} token batches on each of 2 ranks: {checked:.3f} s checked, {plain:.3f} s not"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    tiny = parser.parse_args().tiny
    torch.set_num_threads(1)
    measure_epoch(*(4, 1) if tiny else (2000, 9))
    measure_building(100 if tiny else 10**6)
