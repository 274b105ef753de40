"""Padding, set-up time and resume time of the samplers.

python benchmarks/samplers.py [--only padding|time]
"""

import argparse
import time
from itertools import islice

import numpy as np
from torch.utils.data import BatchSampler, ConcatDataset

import seekloader


def log_normal_lengths(rows):
    lengths = np.random.default_rng(0).lognormal(5.5, 0.9, rows)
    return np.clip(lengths, 1, 4096).astype(np.int64)


def padding(lengths, batches):
    """The part of all padded batches that is padding."""
    batches = [lengths[batch] for batch in batches]
    return 1 - sum(map(np.sum, batches)) / sum(batch.max() * len(batch) for batch in batches)


def measure_padding(shrink):
    lengths = log_normal_lengths(100_000 // shrink)
    samplers = {
        "RandomSampler": lambda ranks: seekloader.RandomSampler(lengths, seed=0, topology=ranks),
        "LengthGroupedSampler, defaults": lambda ranks: seekloader.LengthGroupedSampler(
            lengths, seed=0, topology=ranks
        ),
        "LengthGroupedSampler, window=4096 x ranks": lambda ranks: seekloader.LengthGroupedSampler(
            lengths, 4096 * ranks.world_size, seed=0, topology=ranks
        ),
    }
    print("| padding at batch 32 | 1 rank | 2 ranks | 8 ranks |\n| --- | --- | --- | --- |")
    for name, make in samplers.items():
        cells = []
        for world_size in (1, 2, 8):
            ranks = [make(seekloader.Topology(rank, world_size)) for rank in range(world_size)]
            batches = [batch for rank in ranks for batch in BatchSampler(rank, 32, False)]
            cells.append(f"{padding(lengths, batches):.1%}")
        print(f"| {name} | {' | '.join(cells)} |")
    print("\n| rows, at 16,384 tokens | batches | padding |\n| --- | --- | --- |")
    for rows in (1000, 10_000, 100_000):
        batches = list(seekloader.TokenBudgetBatchSampler(lengths[:rows], 16_384, seed=0))
        print(f"| {rows:,} | {len(batches):,} | {padding(lengths, batches):.1%} |")


def samplers_over(rows):
    lengths = log_normal_lengths(rows)
    weights = 1 / lengths
    sources = ConcatDataset([range(rows // 2), range(rows // 4), range(rows // 4)])
    return {
        "Random": lambda: seekloader.RandomSampler(sources),
        "WeightedRandom": lambda: seekloader.WeightedRandomSampler(weights, rows),
        "WeightedRandom, no replacement": lambda: seekloader.WeightedRandomSampler(
            weights, rows, replacement=False
        ),
        "Mixture": lambda: seekloader.MixtureSampler(sources, [5, 3, 2]),
        "BlockShuffle": lambda: seekloader.BlockShuffleSampler(sources, 1000),
        "LengthGrouped": lambda: seekloader.LengthGroupedSampler(lengths),
        "TokenBudgetBatch": lambda: seekloader.TokenBudgetBatchSampler(lengths, 16_384),
    }


def build_loader(make, rows):
    sampler = make()
    if isinstance(sampler, seekloader.TokenBudgetBatchSampler):
        return seekloader.DataLoader(range(rows), batch_sampler=sampler)
    return seekloader.DataLoader(range(rows), 32, sampler=sampler)


def time_to_first_batch(make, rows, state=None):
    """CPU milliseconds, the best of three, from before the sampler is built."""
    times = []
    for _ in range(3):
        start = time.process_time()
        loader = build_loader(make, rows)
        if state is not None:
            loader.load_state_dict(state)
        assert list(islice(loader, 1))
        times.append(time.process_time() - start)
    return f"{1000 * min(times):,.0f}"


def measure_time(shrink):
    table = {}
    for rows in (10**6 // shrink, 10**7 // shrink):
        for name, make in samplers_over(rows).items():
            loader = build_loader(make, rows)
            loader.seek(1000, rows * 9 // 10)
            for state in (None, loader.state_dict()):
                table.setdefault(name, []).append(time_to_first_batch(make, rows, state))
    print("\n| CPU ms to the first batch | 10^6 rows, new | resumed | 10^7 rows, new | resumed |")
    print("| --- | --- | --- | --- | --- |")
    for name, cells in table.items():
        print(f"| {name} | {' | '.join(cells)} |")
    print()
    rows = 20_000_000 // shrink
    for name, make in samplers_over(rows).items():
        if name.startswith("Weighted"):
            print(f"{name}, {rows:,} weights: {time_to_first_batch(make, rows)} ms")


if __name__ == "__main__":
    parts = {"padding": measure_padding, "time": measure_time}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    args = parser.parse_args()
    for part in [args.only] if args.only else parts:
        parts[part](shrink=500 if args.tiny else 1)
