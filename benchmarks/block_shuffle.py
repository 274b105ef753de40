"""Row groups read from a real Parquet file in one epoch, by a block shuffle and a full shuffle.

python benchmarks/block_shuffle.py

Each rank has its own cache of row groups, as a process would. The ranks run one after another.
"""

import argparse
import tempfile
import time
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow
from pyarrow import parquet

import seekloader

WIDTH = 16  # float32 values in a row


class ParquetRows:
    def __init__(self, path, cached_groups):
        self.file = parquet.ParquetFile(path)
        self.group_size = self.file.metadata.row_group(0).num_rows
        self.group = lru_cache(cached_groups)(self.read_group)

    def read_group(self, number):
        values = self.file.read_row_group(number, use_threads=False)["x"].combine_chunks()
        return values.flatten().to_numpy().reshape(-1, WIDTH)

    def __len__(self):
        return self.file.metadata.num_rows

    def __getitem__(self, index):
        number, row = divmod(index, self.group_size)
        return self.group(number)[row]


def write_file(path, rows, group_size):
    values = np.random.default_rng(0).random(rows * WIDTH, dtype=np.float32)
    table = pyarrow.table({"x": pyarrow.FixedSizeListArray.from_arrays(values, WIDTH)})
    parquet.write_table(table, path, row_group_size=group_size, use_dictionary=False)


def run_epoch(path, make_sampler, window, world_size):
    """Row groups read by all ranks together, and the CPU seconds that the slowest rank took."""
    reads, seconds, rows = 0, 0.0, 0
    for rank in range(world_size):
        dataset = ParquetRows(path, window)
        loader = seekloader.DataLoader(
            dataset,
            batch_size=32,
            sampler=make_sampler(dataset),
            collate_fn=np.stack,
            topology=seekloader.Topology(rank, world_size),
            seed=0,
            tail="exact",
        )
        start = time.process_time()
        rows += sum(len(batch) for batch in loader)
        seconds = max(seconds, time.process_time() - start)
        reads += dataset.group.cache_info().misses
    assert rows == len(dataset)
    return reads, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=40_000)
    parser.add_argument("--group-size", type=int, default=500)
    parser.add_argument("--window", type=int, default=8)
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    args = parser.parse_args()
    if args.tiny:
        args.rows, args.group_size = 400, 20
    samplers = {
        "BlockShuffleSampler": lambda rows: seekloader.BlockShuffleSampler(
            rows, args.group_size, args.window
        ),
        "RandomSampler": seekloader.RandomSampler,
    }
    print("| sampler | ranks | row groups read, all ranks | CPU s, slowest rank |")
    print("| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.parquet")
        write_file(path, args.rows, args.group_size)
        for name, make_sampler in samplers.items():
            for world_size in (1, 8):
                reads, seconds = run_epoch(path, make_sampler, args.window, world_size)
                print(f"| {name} | {world_size} | {reads:,} | {seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
