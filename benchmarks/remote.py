"""Rows that wait, JPEGs from a server, and the memory that threads save over workers."""

import asyncio
import io
import os
import random
import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import torch
import workloads
from contenders import OURS, PREFETCH, collate_to_numpy, one_thread, ours, stock
from harness import apart, interleaved, medians
from PIL import Image
from throughput import use_up
from torch.utils import data
from workloads import Long

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))
from remote_data import download, serving

BATCH, WORKERS, WAIT = 32, 2, 0.03
ROWS_IN_FLIGHT, FILES_IN_FLIGHT = 256, 64


class Waiting(Long):
    def __getitem__(self, index):
        time.sleep(WAIT)
        return index


class Awaiting(Long):
    async def __getitem__(self, index):
        await asyncio.sleep(WAIT)
        return index


class Files(Long):
    def __init__(self, server):
        super().__init__()
        self.server = server

    def __getitem__(self, index):
        return download(self.server, f"{index}.jpg"), index % 1000


def decode(row):
    left, top = random.randrange(500 - 224), random.randrange(375 - 224)
    with Image.open(io.BytesIO(row[0])) as image:
        return torch.from_numpy(np.array(image.crop((left, top, left + 224, top + 224)))), row[1]


class Decoded(Files):
    def __getitem__(self, index):
        return decode(super().__getitem__(index))


class Pooled(Decoded):
    """What people write for torch's loader: each worker reads a batch with a pool of threads."""

    def __getitems__(self, indices):
        return list(threads_of(os.getpid()).map(self.__getitem__, indices))


@cache
def threads_of(process):
    return ThreadPoolExecutor(FILES_IN_FLIGHT // WORKERS)


def grain_threads(dataset, threads, workers=0):
    """Rows are batched after the threads have read them, or each would read a whole batch."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    rows = grain.MapDataset.source(dataset).shuffle(seed=0)
    rows = rows.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=2 * threads))
    batches = rows.batch(BATCH, batch_fn=collate_to_numpy if workers else data.default_collate)
    if not workers:
        return batches
    options = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=PREFETCH)
    return batches.mp_prefetch(options, worker_init_fn=one_thread)


def grain_batches(dataset, threads):
    """Each thread reads a whole batch, row by row. That costs Grain least, and holds the most."""
    import grain

    batches = (
        grain.MapDataset.source(dataset).shuffle(seed=0).batch(BATCH, batch_fn=data.default_collate)
    )
    return batches.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=threads))


def spdl_stages(dataset, *stages):
    """Each stage is a function of a batch's list, and how many calls of it run at a time."""
    from spdl.pipeline import PipelineBuilder

    indices = data.BatchSampler(data.RandomSampler(dataset), BATCH, False)
    builder = PipelineBuilder().add_source(indices)
    for function, calls in stages:
        builder = builder.pipe(function, concurrency=calls, output_order="input")
    builder = builder.add_sink(PREFETCH * WORKERS)
    pipeline = builder.build(num_threads=sum(calls for _, calls in stages))
    with pipeline.auto_stop():
        yield from pipeline.get_iterator()


def collated(function, items):
    return data.default_collate([function(item) for item in items])


def spdl_threads(dataset):
    return spdl_stages(dataset, (partial(collated, dataset.__getitem__), ROWS_IN_FLIGHT))


def spdl_tasks(dataset):
    room = asyncio.Semaphore(ROWS_IN_FLIGHT // BATCH)  # A stage in order starts two calls more.

    async def read(indices):
        async with room:
            return data.default_collate(await asyncio.gather(*map(dataset.__getitem__, indices)))

    return spdl_stages(dataset, (read, ROWS_IN_FLIGHT // BATCH))


def our_files(server, **more):
    each = FILES_IN_FLIGHT // WORKERS
    return ours(Files(server), BATCH, WORKERS, concurrency=each, transform=decode, **more)


def spdl_files(server):
    files, pool = Files(server), ThreadPoolExecutor(FILES_IN_FLIGHT)

    def read(indices):
        return list(pool.map(files.__getitem__, indices))

    return spdl_stages(
        files, (read, FILES_IN_FLIGHT // BATCH + 1), (partial(collated, decode), WORKERS)
    )


WAITING = {
    f"{OURS}, threads": lambda: ours(Waiting(), BATCH, 0, concurrency=ROWS_IN_FLIGHT),
    f"{OURS}, async": lambda: ours(Awaiting(), BATCH, 0, concurrency=ROWS_IN_FLIGHT),
    "Grain, a batch to a thread": lambda: grain_batches(Waiting(), ROWS_IN_FLIGHT),
    "SPDL, a batch to a thread": lambda: spdl_threads(Waiting()),
    "SPDL, async": lambda: spdl_tasks(Awaiting()),
}
SERVED = {
    f"{OURS}, 2 workers": our_files,
    f"{OURS}, 2 workers, `rng=None`": partial(our_files, rng=None),
    "torch, 2 workers with thread pools": lambda server: stock(Pooled(server), BATCH, WORKERS),
    "Grain, threads": lambda server: grain_threads(Decoded(server), FILES_IN_FLIGHT),
    "Grain, 2 workers": lambda server: grain_threads(
        Decoded(server), FILES_IN_FLIGHT // WORKERS, WORKERS
    ),
    "SPDL, threads": spdl_files,
}


def _rates(name, contenders, arguments, untimed, timed):
    """Rows a second over `timed` batches, once what was read between the turns is used up."""
    torch.set_num_threads(1)
    batches = iter(contenders[name](*arguments))
    next(batches)
    rate = None
    while True:
        time.sleep(0.4 * (timed > 1))  # Let it come to rest.
        yield rate
        deque(islice(batches, untimed), 0)
        use_up(batches, WORKERS)
        start = time.perf_counter()
        deque(islice(batches, timed), 0)
        rate = timed * BATCH / (time.perf_counter() - start)


def waiting(rounds, tiny):
    """With a batch to a thread, they all end at about one time. A turn is one such wave.

    The rates are so steady that two turns do.
    """
    turn = (1, 1) if tiny else (ROWS_IN_FLIGHT + 16, ROWS_IN_FLIGHT)
    return medians(interleaved(_rates, list(WAITING), min(rounds, 2), WAITING, (), *turn))


def _server():
    files = workloads.jpegs(quality=95)
    with serving(lambda row: files[row % len(files)], WAIT, fails_every=100) as address:
        while True:
            yield address


def served(rounds, tiny):
    names = [name for name in SERVED if not (tiny and name == "Grain, 2 workers")]  # slow to start
    with apart(_server) as address:
        turn = (1, 1) if tiny else (4, 20)
        return medians(interleaved(_rates, names, rounds, SERVED, (address(),), *turn))


class Lengths(Long):
    def __init__(self, size):
        super().__init__(size)
        self.paths = [f"train/class-{row % 1000:04}/image-{row:012}.jpg" for row in range(size)]

    def __getitem__(self, index):
        return len(self.paths[index])


def _memory_of_benchmark():
    """Of its first process and all below it, with each page that they share counted once."""
    root = psutil.Process().parent()
    return sum(
        1024 * int(line.split()[1])
        for process in (root, *root.children(recursive=True))
        for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
        if line.startswith(("Pss_Anon", "Pss_Shmem"))
    )


def _growth(name, size):
    torch.set_num_threads(1)
    before, strings = _memory_of_benchmark(), Lengths(size)
    of_list = _memory_of_benchmark() - before
    loader = ours(strings, 512, 0, concurrency=8) if name == OURS else stock(strings, 512, 8)
    deque(islice(batches := iter(loader), len(loader) // 4), 0)
    yield of_list, _memory_of_benchmark() - before
    del batches


def memory(tiny):
    """For us and torch: the list's bytes, and those in all after a quarter of an epoch."""
    found = {}
    for name in (OURS, "torch"):
        with apart(_growth, name, 20_000 if tiny else 2_000_000) as advance:
            found[name] = advance()
    return found
