"""What a rank pays as the ranks grow, and what a mixture pays for many sources."""

import argparse
import json
import time
from itertools import islice

import numpy as np
from torch.utils.data import ConcatDataset

import seekloader

BATCH = 32


def milliseconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return 1000 * (time.process_time() - start)


def take(batches, steps):
    assert len(list(islice(batches, steps))) == steps


def costs(sampler, rows, world_size, steps):
    """CPU milliseconds for the first batch, and for each later one."""
    topology = seekloader.Topology(0, world_size)
    loader = seekloader.DataLoader(range(rows), BATCH, sampler=sampler, seed=0, topology=topology)
    batches = iter(loader)
    return milliseconds(take, batches, 1), milliseconds(take, batches, steps) / steps


def measure_ranks(rows, worlds, steps, rounds):
    lengths = np.random.default_rng(0).integers(1, 4096, rows)
    samplers = {
        "RandomSampler": lambda: seekloader.RandomSampler(lengths),
        "BlockShuffleSampler": lambda: seekloader.BlockShuffleSampler(lengths, 1000),
        "LengthGroupedSampler": lambda: seekloader.LengthGroupedSampler(lengths),
    }
    print(f"| CPU ms, first batch / later ones | {' | '.join(f'{w:,} ranks' for w in worlds)} |")
    print("| --- " * (1 + len(worlds)) + "|")
    for name, make in samplers.items():
        best = [np.min([costs(make(), rows, w, steps) for _ in range(rounds)], 0) for w in worlds]
        print(f"| `{name}` | {' | '.join(f'{first:.1f} / {later:.2f}' for first, later in best)} |")


def measure_mixture(sources):
    random, dataset = np.random.default_rng(0), ConcatDataset([range(10_000)] * sources)
    sampler = seekloader.MixtureSampler(dataset, random.uniform(0.1, 1, sources))
    loader = seekloader.DataLoader(dataset, BATCH, sampler=sampler)
    batches, times = iter(loader), []
    for _ in range(3):
        take(batches, 10)
        weights = random.uniform(0.1, 1, sources)
        times.append(milliseconds(sampler.set_weights, weights) + milliseconds(take, batches, 1))
    size = len(json.dumps(loader.state_dict()))
    print("\n| Sources | CPU ms, `set_weights` and the next batch | State after three changes |")
    print(f"| --- | --- | --- |\n| {sources:,} | {min(times):.0f} | {size / 1000:.0f} kB |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    if parser.parse_args().tiny:
        measure_ranks(10**4, (1, 8), steps=2, rounds=1)
        measure_mixture(10)
    else:
        measure_ranks(10**7, (1, 64, 4096), steps=64, rounds=3)
        measure_mixture(1000)
