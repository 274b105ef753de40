"""Streams: throughput against torchdata's StatefulDataLoader, and resume time against position.

python benchmarks/streams.py [--repeats 5]
"""

import argparse
import logging
import statistics
import tempfile
import time
import warnings
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import seekloader

BATCH = 32


class Stateless(IterableDataset):
    """Rows that cost next to nothing to make, so that the loader is what is measured."""

    def __init__(self, size, shape):
        self.size, self.done = size, 0
        self.rows = torch.rand(8, *shape, generator=torch.Generator().manual_seed(0)).unbind()

    def __iter__(self):
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        for index in range(worker + self.done * workers, self.size, workers):
            self.done += 1
            yield {"id": index, "x": self.rows[index % 8]}
        self.done = 0


class Stateful(Stateless):
    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def parquet_stream(folder, size):
    tokens = np.random.default_rng(0).integers(0, 50_000, (size // 4, 128))
    files = [str(Path(folder) / f"{part}.parquet") for part in range(4)]
    for part, file in enumerate(files):
        ids = np.arange(len(tokens)) + part * len(tokens)
        pq.write_table(pa.table({"id": ids, "x": list(tokens)}), file, row_group_size=500)
    return lambda: datasets.IterableDataset.from_parquet(files).with_format("torch")


def rate(loader):
    """Rows a second over one pass, its start included."""
    started = time.perf_counter()
    rows = sum(len(batch["id"]) for batch in loader)
    return rows / (time.perf_counter() - started)


def throughput(streams, repeats):
    print("| Stream | Workers | torchdata | seekloader | Ratio | Ratio with `rng=None` |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, make in streams.items():
        for workers in (0, 2):
            loaders = [
                StatefulDataLoader(make(), BATCH, num_workers=workers),
                seekloader.DataLoader(make(), BATCH, num_workers=workers),
                seekloader.DataLoader(make(), BATCH, num_workers=workers, rng=None),
            ]
            rounds = [[rate(loader) for loader in loaders] for _ in range(repeats)]
            peer, ours, unseeded = map(statistics.median, zip(*rounds, strict=True))
            cells = f"{peer:,.0f} | {ours:,.0f} | {ours / peer:.2f} | {unseeded / peer:.2f}"
            print(f"| {name} | {workers} | {cells} |", flush=True)


def resume_times(places, repeats):
    print("\n| Stream | " + " | ".join(f"Step {step:,}" for step in places) + " |")
    print("| --- " * (len(places) + 1) + "|")
    for stream in (Stateful, Stateless):
        times = []
        for step in places:
            first = seekloader.DataLoader(stream(10**9, (128,)), BATCH)
            sum(1 for _ in islice(first, step))
            times.append(min(resume_time(stream, first.state_dict()) for _ in range(repeats)))
        print(f"| {stream.__name__} | " + " | ".join(f"{t * 1e3:.1f} ms" for t in times) + " |")


def resume_time(stream, state):
    loader = seekloader.DataLoader(stream(10**9, (128,)), BATCH)
    started = time.perf_counter()
    loader.load_state_dict(state)
    batch = next(iter(loader))
    elapsed = time.perf_counter() - started
    assert batch["id"][0] == state["position"]
    return elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    args = parser.parse_args()
    repeats, shrink = (1, 50) if args.tiny else (args.repeats, 1)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("seekloader").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        streams = {
            "128 floats": lambda: Stateful(32_000 // shrink, (128,)),
            "3x224x224 floats": lambda: Stateful(1_600 // shrink, (3, 224, 224)),
            "Parquet, 128 tokens": parquet_stream(folder, 6_000 // shrink),
        }
        throughput(streams, repeats)
    resume_times([step // shrink for step in (100, 1_000, 10_000)], repeats)


if __name__ == "__main__":
    main()
