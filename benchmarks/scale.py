"""Start-up, resume and memory as the dataset grows, and the speed of the shuffle itself."""

import pickle
import time
from collections import deque
from itertools import islice
from pathlib import Path

import torch
from contenders import CONTENDERS, OURS
from harness import apart, medians
from workloads import Long

import seekloader

SIZES = (10**7, 10**12)
NAMES = (OURS, "torch", "torchdata", "Grain", "SPDL threads")
SAVED_AT = 1000  # steps of 32 rows
EPOCH = 10**7


def save(name, loader, batches):
    return batches.get_state() if name == "Grain" else loader.state_dict()


def first_batch(name, size, state=None):
    loader = CONTENDERS[name](Long(size), 32, int(name == "SPDL threads"))
    if state is not None and name != "Grain":
        loader.load_state_dict(state)
    batches = iter(loader)
    if state is not None and name == "Grain":
        batches.set_state(state)
    return loader, batches, next(batches)


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def cost(name, size, saved):
    """Seconds and added peak memory up to the first batch, then what a resume needs."""
    resumes = name in (OURS, "torchdata", "Grain")
    loader, batches, _ = first_batch(name, 10_000)  # Imports and first calls are not the subject.
    if resumes:
        first_batch(name, 10_000, save(name, loader, batches))
    del loader, batches
    state, expected = pickle.loads(saved) if saved else (None, None)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident("VmRSS"), time.perf_counter()
    loader, batches, batch = first_batch(name, size, state)
    seconds, memory = time.perf_counter() - start, max(resident("VmHWM") - before, 0)
    assert expected is None or torch.equal(batch, expected), f"{name} resumed elsewhere"
    if resumes and not saved:
        deque(islice(batches, SAVED_AT - 1), 0)
        saved = pickle.dumps((save(name, loader, batches), next(batches)))
    yield seconds, memory, saved


def start_and_resume(name, size):
    with apart(cost, name, size, None) as advance:
        start, memory, saved = advance()
    if saved is None:
        return start, float("nan"), memory
    with apart(cost, name, size, saved) as advance:
        resume, more, _ = advance()
    return start, resume, max(memory, more)


def growth(rounds, sizes):
    """For each size and name, (start-up, resume, memory). Only the first size fits in a table."""
    table, names = {}, NAMES
    for size in sizes:
        results = {name: [] for name in names}
        for _ in range(rounds):
            for name, found in results.items():
                if sum(start for start, *_ in found) < 1:  # Slow ones are timed less often.
                    found.append(start_and_resume(name, size))
        table[size] = medians(results)
        names = [n for n in names if n in (OURS, "Grain")]
    return table


def epochs(name, rows):
    """Seconds for a whole epoch of indices, set-up included."""
    kind = seekloader.RandomSampler if name == OURS else torch.utils.data.RandomSampler
    size = 10_000
    while True:
        start = time.perf_counter()
        deque(kind(range(size)), 0)
        yield time.perf_counter() - start
        size = rows
