"""Orders and states with open, appended and excluded rows. They may be added to, never changed.

`python -m tests.changes.test_golden_changes` adds the cases that the file lacks.
"""

import json
from pathlib import Path

import pytest
from torch.utils import data

import seekloader
from seekloader import Topology
from seekloader.state.format import decode, encode
from tests.samplers.natives import NATIVES, loader_around
from tests.support.data import take
from tests.support.states import fields

FILE = Path(__file__).parent / "golden.json"
SAMPLERS = NATIVES | {
    "huge": lambda n: seekloader.RandomSampler(range(n * 10**10)),
    "redrawn": lambda n: seekloader.RandomSampler(range(n), True, 10**9),
    "distributed": lambda n: data.DistributedSampler(range(n), 2, 1),
}
FIXED = ("random-long", "subset", "weighted-distinct")


def build(name, size, **asks):
    rows = size * 10**10 if name == "huge" else size
    arguments = {"topology": Topology(1, 2), "auto_commit": False, **asks}
    return loader_around(SAMPLERS[name](size), rows, 2, **arguments)


def later_size(name):
    return 48 if name in FIXED else 60


def save(name):
    first, loader = build(name, 48, seed=0), build(name, later_size(name))
    take(first, 3)
    first.commit(1)
    first.exclude(range(0, 48, 3))
    loader.load_state_dict(first.state_dict(), appended=True)
    return loader.state_dict()


def go_on(name, state):
    loader = build(name, later_size(name))
    loader.load_state_dict(state)
    # A mixture goes on from where its epoch was left, so the pinned second one needs a whole first.
    return take(loader, None if name == "mixture" else 6)[:6] + take(loader, 3)


@pytest.mark.parametrize("name", SAMPLERS)
def test_the_state_and_what_follows_it_are_pinned(name):
    golden = json.loads(FILE.read_text())[name]
    unsaid = {"draws_by_rank": True, "committers": 2}
    assert fields(save(name)) | unsaid == fields(encode(decode(golden["state"]))) | unsaid
    assert go_on(name, golden["state"]) == golden["after"]


if __name__ == "__main__":
    cases = {
        name: {"state": (state := save(name)), "after": go_on(name, state)} for name in SAMPLERS
    }
    cases |= json.loads(FILE.read_text()) if FILE.exists() else {}
    lines = (f"{json.dumps(name)}: {json.dumps(case)}" for name, case in cases.items())
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
