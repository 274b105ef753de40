"""Streams: throughput against torchdata's StatefulDataLoader, and resume time against position.

python benchmarks/bench.py --only streams    # the first
python benchmarks/streams.py [--repeats 5]   # the second
"""

import argparse
import logging
import tempfile
import time
import warnings
from itertools import islice, product
from pathlib import Path

import numpy as np
import torch
from contenders import OURS
from harness import apart, medians
from torch.utils.data import IterableDataset, get_worker_info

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
    import datasets
    import pyarrow as pa
    import pyarrow.parquet as pq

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


def _throughput(rounds, shrink):
    from torchdata.stateful_dataloader import StatefulDataLoader

    torch.set_num_threads(1)
    kinds, results = {OURS: seekloader.DataLoader, "torchdata": StatefulDataLoader}, {}
    with tempfile.TemporaryDirectory() as folder:
        streams = {
            "128 floats": lambda: Stateful(16_000 // shrink, (128,)),
            "Float images": lambda: Stateful(800 // shrink, (3, 224, 224)),
            "Parquet, 128 tokens": parquet_stream(folder, 4_000 // shrink),
        }
        for (title, make), workers in product(streams.items(), (0, 2)):
            loaders = {n: kind(make(), BATCH, num_workers=workers) for n, kind in kinds.items()}
            rates = {name: [] for name in kinds}
            # The cheapest passes are short, and many even out the machine's moods.
            for _ in range(rounds * (5 if title == "128 floats" and not workers else 1)):
                for name, loader in loaders.items():
                    rates[name].append(rate(loader))
            results[f"{title}, {workers or 'no'} workers"] = medians(rates)
    yield results


def measure(rounds, tiny):
    """For each stream and number of workers, our rows a second and torchdata's."""
    with apart(_throughput, rounds, 50 if tiny else 1) as advance:
        return advance()


def resume_times(places, repeats):
    print("| Stream | " + " | ".join(f"Step {step:,}" for step in places) + " |")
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
    resume_times([step // shrink for step in (100, 1_000, 10_000)], repeats)


if __name__ == "__main__":
    main()
