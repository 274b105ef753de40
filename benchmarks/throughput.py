"""Batches a second, and the wait at an epoch's end."""

import statistics
import time

import numpy as np
import torch
from contenders import CONTENDERS, PREFETCH, endless
from workloads import Paced

from seekloader.workers.pool import MOST_AHEAD

STEP = 0.005  # seconds of pretended training


def touch(batch):
    """Read each page of the batch, so that no loader gains by leaving that to the model."""
    if isinstance(batch, list):  # The token batches are too small to be left in shared memory.
        part = batch[0]
        if part.nbytes > 2**20:
            np.asarray(part).reshape(-1)[:: 4096 // part.itemsize].sum()


def rates(name, workload):
    torch.set_num_threads(1)  # Thread pools that spin would slow the contender whose turn it is.
    batches = endless(CONTENDERS[name](workload.make(), workload.batch_size, workload.workers))
    use_up(batches, workload.workers)
    time.sleep(0.25 if workload.workers else 0)
    yield None  # The turn for starting up.
    while True:
        use_up(batches, workload.workers)
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < workload.seconds:
            touch(next(batches))
            count += 1
        time.sleep(0.25 if workload.workers else 0)  # Let its workers come to rest.
        yield count / elapsed


def use_up(batches, workers):
    """Take, untimed, what was fetched while the others had their turn."""
    for _ in range(2 * PREFETCH * workers + 1):
        touch(next(batches))
    for _ in range(MOST_AHEAD * PREFETCH * workers):  # Ours may be further ahead.
        start = time.perf_counter()
        next(batches)
        if time.perf_counter() - start > 0.002:
            break


def waits(name):
    """(mid-epoch, epoch's end): the median seconds from the end of one step to the next batch."""
    loader = CONTENDERS[name](Paced(32 * 16), 32, 2, persistent_workers=True)
    while True:
        middle, ends = [], []
        for _ in loader:
            time.sleep(STEP)
            start = time.perf_counter()
        for _ in range(6):
            for step, _ in enumerate(loader):
                (middle if step else ends).append(time.perf_counter() - start)
                time.sleep(STEP)
                start = time.perf_counter()
        yield statistics.median(middle), statistics.median(ends)
