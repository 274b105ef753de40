"""Padding, planning time and memory of PackedDataset, and the speed of pack."""

import argparse
import time
import tracemalloc
from collections import deque

from samplers import log_normal_lengths

import seekloader

LENGTH = 4096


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
    measure_pack(1000 if tiny else 10_000)
