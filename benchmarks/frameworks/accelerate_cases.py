"""Torch's loader against seekloader's under Accelerate, on real ranks, as a JSON list.

    python benchmarks/frameworks/accelerate_cases.py

A resume is compared with an unbroken run of its own kind: three epochs of 96 rows on 2 ranks with
4 rows each, saved at step 5 of the third. Stock gets `use_seedable_sampler=True`, `set_epoch`, and
either `skip_first_batches` or `use_stateful_dataloader=True`.
"""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
sys.path.insert(0, str(Path(__file__).parents[2]))

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from table import chosen

import seekloader
from tests.integrations.hf_support import launch, verdict
from tests.support.data import Countdown, Noisy, Rows

ROWS, SAVE_AT = 96, (2, 5)


def train(kind, folder, stateful, resume, batch_size=4):
    """The (row, noise) pairs of the last epoch, before the checkpoint and after it."""
    config = DataLoaderConfiguration(
        use_seedable_sampler=True, data_seed=0, use_stateful_dataloader=stateful
    )
    accelerator = Accelerator(dataloader_config=config)
    loader = accelerator.prepare(kind(Noisy(ROWS), batch_size, shuffle=True))
    if resume:
        accelerator.load_state(folder)
    before, after = [], []
    for epoch in range(SAVE_AT[0] if resume else 0, 3):
        loader.set_epoch(epoch)
        skips = resume and not stateful and kind is not seekloader.DataLoader
        batches = accelerator.skip_first_batches(loader, SAVE_AT[1]) if skips else loader
        for step, batch in enumerate(batches, 1):
            pairs = [(row, sum(noise)) for row, *noise in accelerator.gather(batch).tolist()]
            if resume or (epoch, step) > SAVE_AT:
                after += pairs
            elif epoch == SAVE_AT[0]:
                before += pairs
            if not resume and (epoch, step) == SAVE_AT:
                accelerator.save_state(folder)
    return before, after


def resumed(kind, stateful, ranks=2, noise=False):
    with tempfile.TemporaryDirectory() as folder:
        before, after = launch(2, train, kind, folder, stateful, False)[0]
        _, rest = launch(ranks, train, kind, folder, stateful, True)[0]
    return verdict(before + after, before + rest, ROWS, noise)


def reported_sampler(kind):
    def run():
        loader = Accelerator().prepare(kind(Rows(100), 4, sampler=Countdown(100)))
        given = isinstance(loader.sampler, Countdown)
        return "the one given" if given else f"a {type(loader.sampler).__name__}"

    return launch(2, run)[0]


def already_split(kind):
    def run():
        accelerator, rows = Accelerator(), Rows(1600)
        loader = kind(rows, 10, sampler=torch.utils.data.DistributedSampler(rows))
        return [(row, 0) for batch in accelerator.prepare(loader) for row in batch.tolist()]

    seen = sorted(pair for pairs in launch(4, run) for pair in pairs)
    return verdict([(row, 0) for row in range(1600)], seen, 1600)


def gathered(kind):
    def run():
        accelerator = Accelerator()
        batches = map(accelerator.gather_for_metrics, accelerator.prepare(kind(Rows(21), 4)))
        return [(row, 0) for batch in batches for row in batch.tolist()]

    return verdict([(row, 0) for row in range(21)], launch(2, run)[0], 21)


CASES = {
    "gather_for_metrics over 21 rows on 2 ranks": (gathered,),
    "loader.sampler after prepare": (reported_sampler,),
    "prepare with a DistributedSampler on 4 ranks": (already_split,),
    "resume in mid-epoch (stock: skip_first_batches)": (resumed, False),
    "resume in mid-epoch (stock: use_stateful_dataloader)": (resumed, True),
    "augmentation after a resume (stock: skip_first_batches)": (resumed, False, 2, True),
    "resume on 4 ranks, saved on 2 (stock: skip_first_batches)": (resumed, False, 4),
    "resume on 4 ranks, saved on 2 (stock: use_stateful_dataloader)": (resumed, True, 4),
}


def main():
    kinds = {"stock": torch.utils.data.DataLoader, "seekloader": seekloader.DataLoader}
    results = []
    with contextlib.redirect_stdout(sys.stderr):
        for case, (measure, *arguments) in chosen(CASES.items()):
            found = {name: measure(kind, *arguments) for name, kind in kinds.items()}
            results.append({"framework": "Accelerate", "case": case, **found})
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
