"""Stock verl against verl with seekloader, as a JSON list.

    PYTHONPATH=.venv/overlays/verl python benchmarks/frameworks/verl_cases.py

Each run has two epochs of 96 rows at a global batch of 8. It is resumed for the second, and
compared with an unbroken run of its own kind. tests/integrations/verl_runs.py has the stand-ins.
"""

import contextlib
import json
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
sys.path.insert(0, str(Path(__file__).parents[2]))

from table import chosen

from tests.integrations import verl_runs
from tests.support.data import flat
from tests.support.ranks import run_apart

ROWS, STEPS = 96, 24


def ppo(folder, version, step, workers=(0, 0)):
    saved = folder / "whole"
    whole = verl_runs.ppo(version, saved, until=STEPS, rows=ROWS, workers=workers[0]).rows
    resume = saved / f"global_step_{step}"
    rest = verl_runs.ppo(version, folder, until=STEPS, rows=ROWS, workers=workers[1], resume=resume)
    return whole, whole[:step] + rest.rows


def sft(folder, step, ranks=(2, 2), epochs=2):
    run = {"rows": ROWS, "total_epochs": epochs, "total_training_steps": STEPS}
    [whole] = verl_runs.sft(ranks[0], folder / "whole", run)
    resume = folder / f"whole/0/global_step_{step}"
    [rest] = verl_runs.sft(ranks[1], folder, {**run, "resume": resume})
    return whole, whole[:step] + rest


CASES = {
    "PPO: resume in mid-epoch": (ppo, "v1", 17, (2, 2)),
    "PPO: resume on 4 workers, saved on 2": (ppo, "v1", 17, (2, 4)),
    "PPO: resume at an epoch's end": (ppo, "v1", 12),
    "PPO with use_v1=False: resume at an epoch's end": (ppo, "v0", 12),
    "SFT: resume in mid-epoch": (sft, 17),
    "SFT: resume at an epoch's end": (sft, 12),
    "SFT: resume on 1 rank, saved on 2": (sft, 17, (2, 1)),
    # With no spare epoch, stock's ranks run out of data at different steps, and the job hangs.
    "SFT: resume on 4 ranks, saved on 2": (sft, 17, (2, 4), 3),
}


def verdict(whole, resumed):
    """What became of the second epoch."""
    if resumed == whole:
        return "exact"
    wanted, got = Counter(flat(whole)), Counter(flat(resumed))
    faults = {"repeated": (got - wanted).total(), "lost": (wanted - got).total()}
    if any(faults.values()):
        return ", ".join(f"{count} of {ROWS} {name}" for name, count in faults.items() if count)
    if resumed[STEPS // 2 :] == whole[: STEPS // 2]:
        return "repeats the first epoch's shuffle"
    return "all rows, in another order"


def measure(patched):
    verl_runs.import_verl(patched)
    found = []
    for run, *arguments in chosen(CASES.values()):
        with tempfile.TemporaryDirectory() as folder:
            try:
                found.append(verdict(*run(Path(folder), *arguments)))
            except AssertionError as error:
                # Torchdata's checks are assertions, and so is the report of a rank that failed.
                print(error, file=sys.stderr)
                found.append("fails")
    return found


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        verl_runs.prepare_imports()
        results = zip(
            chosen(CASES), run_apart(measure, False), run_apart(measure, True), strict=True
        )
    keys = ("framework", "case", "stock", "seekloader")
    print(json.dumps([dict(zip(keys, ("verl", *row), strict=True)) for row in results], indent=1))
