"""What exclusions cost at a resume, and what committing costs for each step, in CPU time."""

import argparse
import json
import time
from itertools import islice

import numpy as np
from torch.utils.data import ConcatDataset

import seekloader
from seekloader import DataLoader


def mixture(rows, sources):
    dataset = ConcatDataset([range(rows // sources)] * sources)
    return seekloader.MixtureSampler(dataset, range(1, sources + 1))


SAMPLERS = {
    "sequential": lambda rows: seekloader.SequentialSampler(range(rows)),
    "shuffled": lambda rows: seekloader.RandomSampler(range(rows)),
    "with replacement": lambda rows: seekloader.RandomSampler(range(rows), True),
    "blocks": lambda rows: seekloader.BlockShuffleSampler(range(rows), 1024),
    "mixture of 4": lambda rows: mixture(rows, 4),
    "mixture of 100": lambda rows: mixture(rows, 100),
}


def resume(make_sampler, rows, excluded):
    """Seconds from a state's text to the first batch and the loader's length, and the text's."""
    loader, resumed = (DataLoader(range(rows), 256, sampler=make_sampler(rows)) for _ in range(2))
    loader.seek(0, rows // 2)
    loader.exclude(np.random.default_rng(0).choice(rows, excluded, replace=False))
    text = json.dumps(loader.state_dict())
    start = time.process_time()
    resumed.load_state_dict(json.loads(text))
    next(iter(resumed)), len(resumed)
    return time.process_time() - start, len(text)


def step(auto_commit, steps):
    """Seconds for a batch of 32 integers."""
    loader = DataLoader(range(10**9), 32, True, collate_fn=list, auto_commit=auto_commit)
    start = time.process_time()
    for _ in islice(loader, steps):
        if not auto_commit:
            loader.commit()
    return (time.process_time() - start) / steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    excluded, steps = (100, 10) if parser.parse_args().tiny else (100_000, 10_000)
    print(f"A resume with {excluded:,} excluded rows of 10^9")
    for name, make_sampler in SAMPLERS.items():
        seconds, size = resume(make_sampler, 10**9, excluded)
        print(f"  {name}: {seconds:.2f} s, from a state of {size // 1000} kB")
    for auto_commit in (True, False):
        print(f"A step with auto_commit={auto_commit}: {step(auto_commit, steps) * 1e6:.0f} us")
