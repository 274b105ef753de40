"""transformers.Trainer against seekloader's, on real ranks, as a JSON list.

    python benchmarks/frameworks/transformers_cases.py

Each run has two epochs of 96 rows on 2 ranks with 4 rows each. It is resumed from a checkpoint and
compared with an unbroken run of its own kind.
"""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
sys.path.insert(0, str(Path(__file__).parents[2]))

import transformers
from table import chosen

from seekloader.integrations.transformers import Trainer
from tests.integrations.hf_support import launch, verdict
from tests.integrations.trainer_support import Examples, ExampleStream, resume, train
from tests.support.data import flat

ROWS = 96

CASES = {
    "resume in mid-epoch": {"step": 17},
    "augmentation after a resume in mid-epoch": {"step": 17, "noise": True},
    "resume at global batch 4, saved at 8": {"step": 5, "ranks": 1},
    "resume at global batch 16, saved at 8": {"step": 5, "ranks": 4},
    "resume at global batch 16 in the last epoch": {"step": 17, "ranks": 4},
    "group_by_length, resumed in the second epoch": {
        "step": 17,
        "train_sampling_strategy": "group_by_length",
    },
    "a stream, resumed in its second pass": {
        "step": 17,
        "dataset": ExampleStream(ROWS),
        "max_steps": 24,
    },
}


def measure(kind, step, ranks=2, noise=False, **arguments):
    arguments = {"kind": kind, "dataset": Examples(ROWS), "num_train_epochs": 2, **arguments}
    with tempfile.TemporaryDirectory() as name:
        whole = launch(2, lambda: train(Path(name), save_steps=step, **arguments))[0].steps
        rest = launch(ranks, lambda: resume(Path(name), step, **arguments))[0].steps
    before = flat(whole[number] for number in range(1, step + 1))
    return verdict(flat(whole.values()), before + flat(rest.values()), ROWS, noise)


def main():
    kinds, results = {"stock": transformers.Trainer, "seekloader": Trainer}, []
    with contextlib.redirect_stdout(sys.stderr):
        for case, arguments in chosen(CASES.items()):
            found = {name: measure(kind, **arguments) for name, kind in kinds.items()}
            results.append({"framework": "transformers.Trainer", "case": case, **found})
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
