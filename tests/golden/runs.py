"""Running a case from its start or from a state, and reading and writing what a release gave."""

import json
import random
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from tests.support.data import through_json
from tests.support.streams import as_list

EPOCHS = 3


class Case(NamedTuple):
    make: Callable
    """Builds the loader."""
    cuts: tuple = ("0:1", "0:last", "0:end", "1:2")
    """Where states are saved, as epoch:batches. "last" is inside the loop and "end" after it."""
    remake: Callable | None = None
    """Builds the loader that resumes, if that has another layout."""
    begin: Callable | None = None
    """Is called with the loader in a run that does not resume."""
    asks: dict = {"seed": 0}  # noqa: RUF012
    """What a run from the start must ask for, which the release did unasked."""
    starts_alike: bool = True
    """False where the release mixed the rank into the seed of a loader that is not split. A new
    run then has rank 0's draws on all ranks, and only a resumed one has the release's."""


def draw():
    """Three digits from the three global generators. Integers are alike on every platform."""
    return (
        random.randrange(1000) + int(np.random.randint(1000)) + int(torch.randint(1000, ()))
    ) % 1000


def marked(row):
    """A row under 100, with noise in the digits before it."""
    return row + 100 * draw()


def go_on(loader, cuts=()):
    """Each step up to the last epoch's end as a line of text, and the states at `cuts`."""
    steps, states = [], {}
    for epoch in range(loader.epoch, EPOCHS):
        for count, batch in enumerate(loader, 1):
            last = loader.last_batch
            steps.append(f"{last.epoch} {last.step} {last.padding} {as_list(batch)}")
            for cut in {f"{epoch}:{count}", f"{epoch}:last"} & {*cuts}:
                states[cut] = through_json(loader.state_dict())
        if f"{epoch}:end" in cuts:
            states[f"{epoch}:end"] = through_json(loader.state_dict())
    return steps, states


def quietly(function, *arguments):
    """Call with the global generators in a known state. What is warned of is not pinned."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        random.seed(1), np.random.seed(2), torch.manual_seed(3)
        return function(*arguments)


def from_start(case, cuts=()):
    def run():
        loader = case.make(**case.asks)
        if case.begin:
            case.begin(loader)
        return go_on(loader, cuts)

    return quietly(run)


def from_state(case, state):
    def run():
        loader = (case.remake or case.make)()
        loader.load_state_dict(state)
        return go_on(loader)[0]

    return quietly(run)


def record(case):
    """What a golden file holds of a case. A resume that is the run's end is kept as its length."""
    steps, states = from_start(case, case.cuts)
    resumes = {}
    for cut in sorted(states):
        rest = from_state(case, states[cut])
        is_tail = rest == steps[len(steps) - len(rest) :]
        resumes[cut] = {"state": states[cut], "rest": len(rest) if is_tail else rest}
    return {"steps": steps, "resumes": resumes}


def found(case, golden):
    """This code's steps from the start, and from each released state."""
    resumes = {cut: from_state(case, saved["state"]) for cut, saved in golden["resumes"].items()}
    return {"start": from_start(case)[0], **resumes}


def comparable(case, steps, rank=1):
    """What `found` or `expected` gave, less a start that is not meant to be the release's."""
    alike = case.starts_alike or rank == 0
    return {cut: lines for cut, lines in steps.items() if alike or cut != "start"}


def expected(golden):
    steps = golden["steps"]
    rests = {cut: saved["rest"] for cut, saved in golden["resumes"].items()}
    tails = {cut: steps[len(steps) - n :] for cut, n in rests.items() if isinstance(n, int)}
    return {"start": steps, **rests, **tails}


def read(name):
    path = Path(__file__).parent / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def add(name, records):
    """Add to a golden file, with one case on a line."""
    lines = [
        f"{json.dumps(case)}:{json.dumps(value, separators=(',', ':'))}"
        for case, value in (records | read(name)).items()
    ]
    (Path(__file__).parent / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
