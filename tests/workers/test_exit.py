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


def test_it_ends_quietly():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "6\n", "")
