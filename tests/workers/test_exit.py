"""A program may end with any pass still open."""

import subprocess
import sys

SCRIPT = """
import torch
from seekloader import DataLoader, RandomSampler, ShardedStream

class Table(torch.utils.data.Dataset):
    epoch = 0
    def set_epoch(self, epoch): self.epoch = epoch
    def __len__(self): return 20
    def __getitem__(self, index): return index

class Stream(Table, torch.utils.data.IterableDataset):
    def __iter__(self): return iter(range(20))

looping = DataLoader(Table(), 2, num_workers=1)
loaders = [DataLoader(rows, 2) for rows in (Table(), Stream(), ShardedStream([range(9)], iter))]
kept = [*map(iter, [looping.epochs(3), looping, *loaders, RandomSampler(range(9))])]
print(len([*map(next, kept)]))
"""


def run(script):
    forking = "import multiprocessing; multiprocessing.set_start_method('fork')"
    command = [sys.executable, "-c", forking + script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout, done.stderr


def test_it_ends_quietly():
    assert run(SCRIPT) == (0, "6\n", "")


PINNING = """
import time, torch
from seekloader import DataLoader

for name, value in {"is_available": True, "current_accelerator": None,
                    "current_device_index": 0, "set_device_index": None}.items():
    setattr(torch.accelerator, name, lambda *_, value=value: value)
if torch.__version__ < "2.7":
    torch.cuda.is_available = lambda: True

class Slow:
    def __init__(self, rows): self.rows = rows
    def pin_memory(self):
        until = time.monotonic() + 0.5 * (self.rows[0] > 0)
        while time.monotonic() < until:
            torch.ones(200, 200) @ torch.ones(200, 200)  # in C++, without the GIL
        return self

batches = iter(DataLoader(range(3), num_workers=1, collate_fn=Slow, pin_memory=True))
next(batches)
time.sleep(0.1)
"""

HANGING = """
import asyncio, time
from seekloader import DataLoader
from seekloader.workers import concurrency

concurrency.GRACE = 0.1

class Threads:
    def __len__(self): return 20
    def __getitem__(self, index): return time.sleep(600 * (index > 1)) or index

class Tasks(Threads):
    async def __getitem__(self, index):
        return await asyncio.to_thread(super().__getitem__, index)

kept = [iter(DataLoader(rows, 2, concurrency=4, checks=False)) for rows in (Threads(), Tasks())]
print([next(batches).tolist() for batches in kept])
"""


def test_it_ends_while_a_batch_is_being_pinned():
    assert run(PINNING) == (0, "", "")


def test_it_ends_while_reads_hang():
    assert run(HANGING) == (0, "[[0, 1], [0, 1]]\n", "")
