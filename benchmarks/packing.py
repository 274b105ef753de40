"""Padding, planning time and memory of packs, the speed of pack, and the balance of ranks."""

import argparse
import time
import tracemalloc
from collections import deque

import numpy as np
from samplers import log_normal_lengths

import seekloader

LENGTH, LONG = 4096, 32768


def measure_plan(count):
    lengths = log_normal_lengths(count)
    tracemalloc.start()
    seekloader.PackedDataset(range(count), LENGTH, lengths=lengths)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    start = time.process_time()
    packs = len(seekloader.PackedDataset(range(count), LENGTH, lengths=lengths))
    seconds, padding = time.process_time() - start, 1 - lengths.sum() / (packs * LENGTH)
    print(f"| {count:,} | {packs:,} | {padding:.3%} | {seconds:.2f} | {peak / 1e6:,.0f} MB |")


def measure_shards(count):
    lengths, tokens = log_normal_lengths(count), np.ones(LENGTH, np.int64)
    print("\n| Documents in a shard | Padding | With whole=True |\n| --- | --- | --- |")
    for size in (count // 1000, count // 100, count // 10):
        shards = [[tokens[:length] for length in shard] for shard in lengths.reshape(-1, size)]
        packs = (
            sum(1 for shard in shards for _ in seekloader.pack(shard, LENGTH, whole=whole))
            for whole in (False, True)
        )
        cut, kept = (1 - lengths.sum() / (each * LENGTH) for each in packs)
        print(f"| {size:,} | {cut:.2%} | {kept:.2%} |")


def measure_balance(count):
    """By the cost model: the slowest rank's time over the mean, in 8 epochs with their padding."""
    lengths = np.random.default_rng(0).lognormal(7, 1.3, count).astype(int) + 1
    packs = seekloader.PackedDataset(range(count), LONG, lengths=lengths)
    costs = packs.attention_costs()
    layouts = [(ranks, size, 0) for ranks in (8, 64, 256) for size in (1, 2, 4)]
    layouts += [(48, 1, 0), (64, 1, 24)]  # The last is resumed after 3 steps on 8 ranks.
    names = (f"{ranks} x {size}" + " resumed" * bool(start) for ranks, size, start in layouts)
    print(f"\n| {len(packs):,} packs, ranks x batch | {' | '.join(names)} |")
    print("| --- " * (len(layouts) + 1) + "|")
    for name, sampler in {
        "shuffled": seekloader.RandomSampler(packs, seed=0),
        "balanced": seekloader.BalancedPackSampler(packs, seed=0),
        "ranks=256": seekloader.BalancedPackSampler(packs, ranks=256, seed=0),
    }.items():
        epochs = [costs[list(sampler)] for _ in range(8)]
        cells = (np.mean([slowest(epoch, *layout) for epoch in epochs]) for layout in layouts)
        print(f"| {name} | {' | '.join(f'{cell:.3f}' for cell in cells)} |")
    # In any order, the k-th slowest step takes at least as long as pack k * ranks of these. This
    # leaves out the repeats in the last step, which raise an order's mean a little.
    falling = np.sort(costs)[::-1]
    bounds = (
        f"{falling[::ranks].sum() * ranks / costs.sum():.3f}" if size == 1 and not start else ""
        for ranks, size, start in layouts
    )
    print(f"| the best possible | {' | '.join(bounds)} |")


def slowest(costs, ranks, size, start):
    rows = np.resize(costs, len(costs) + (start - len(costs)) % ranks)[start:].reshape(-1, ranks)
    steps = np.add.reduceat(rows, np.arange(0, len(rows), size))
    return steps.max(1).sum() / steps.mean(1).sum()


def measure_pack(count):
    documents = [list(range(1000, 1000 + size)) for size in log_normal_lengths(count)]
    start = time.process_time()
    deque(seekloader.pack(documents, 1024, eos=1), 0)
    rate = sum(map(len, documents)) / (time.process_time() - start)
    print(f"\npack, from lists into 1,024 tokens: {rate / 1e6:.0f} million tokens a CPU second")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    tiny = parser.parse_args().tiny
    print("| Documents | Packs | Padding | CPU seconds to plan | Peak memory |")
    print("| --- | --- | --- | --- | --- |")
    for count in (1000,) if tiny else (1000, 10**5, 10**7):
        measure_plan(count)
    measure_shards(1000 if tiny else 10**5)
    for count in (8000,) if tiny else (26_000, 10**5, 10**6):
        measure_balance(count)
    measure_pack(1000 if tiny else 10_000)
