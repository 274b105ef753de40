"""The machine's limit on a workload: its rows read and stacked on every core, with no loader."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import throughput
import torch
from contenders import OURS
from harness import apart, interleaved, medians
from workloads import WORKLOADS

_LIMIT = "no loader"


def _rates_of_one_core(workload):
    """Each batch is stacked into the same memory, and goes nowhere."""
    torch.set_num_threads(1)
    dataset, order = workload.make(), random.Random(os.getpid())
    batch = torch.stack([dataset[row][0] for row in range(workload.batch_size)])
    while True:
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < workload.seconds:
            for place in batch:
                place.copy_(dataset[order.randrange(len(dataset))][0])
            count += 1
        yield count / elapsed


def _rates(name, workload):
    """Like `throughput.rates`, with the limit as one more contender."""
    if name != _LIMIT:
        yield from throughput.rates(name, workload)
    with ExitStack() as stack:
        cores = range(min(len(os.sched_getaffinity(0)), workload.workers))
        turns = [stack.enter_context(apart(_rates_of_one_core, workload)) for _ in cores]
        threads = stack.enter_context(ThreadPoolExecutor(len(turns)))
        while True:
            yield sum(threads.map(lambda advance: advance(), turns))


def measure(rounds, tiny):
    """For float images, our batches a second and the limit's."""
    workload = WORKLOADS["images"]
    if tiny:
        workload = workload._replace(seconds=0.01, batch_size=2, workers=1)
    rates = medians(interleaved(_rates, [OURS, _LIMIT], rounds, workload))
    return {workload.title: (rates[OURS], rates[_LIMIT])}
