"""Polars hangs in a forked worker once the parent has used it, and the log says what to do."""

import subprocess
import sys

SCRIPT = """
import polars as pl
from seekloader import DataLoader

class Frame:
    def __len__(self): return 2
    def __getitem__(self, index): return count(index)

def count(index):
    frame = pl.DataFrame({"key": [1, 2, 3] * 1000}).lazy()
    return frame.group_by("key").len().sort("key").collect().height

count(0)
try:
    print(list(DataLoader(Frame(), num_workers=1, timeout=1, multiprocessing_context="fork")))
except RuntimeError as error:
    print(error)
"""


def test_the_hang_is_explained():
    command = [sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "timed out" in done.stdout
    for words in ("indices [0]", 'multiprocessing_context="spawn"', "in collect"):
        assert words in done.stderr
