"""A sampler that the loop steers gets each change when it would in torch's loader."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from torch.utils import data

from seekloader import DataLoader, DataWarning, StateError
from seekloader.samplers.custom import resume_point
from tests.support.data import Rows, take, through_json
from tests.support.states import fields

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")

SIZE, STEPS, ROWS = 24, 12, Rows(10**6)


class Levels:
    """Each row shows the level at which it was drawn."""

    level = 0

    def __len__(self):
        return SIZE

    def __iter__(self):
        return (1000 * self.level + row for row in range(SIZE))


class SavesLevel(Levels):
    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        vars(self).update(state)


class SavesPlace(SavesLevel):
    given = 0

    def __iter__(self):
        while self.given < SIZE:
            self.given += 1
            yield 1000 * self.level + self.given
        self.given = 0

    def state_dict(self):
        return {"level": self.level, "given": self.given}


class SavesOffset(SavesPlace):
    offset = 0

    def __iter__(self):
        start, self.offset = self.offset, 0
        for self.given in range(start + 1, SIZE + 1):
            yield 1000 * self.level + self.given

    def load_state_dict(self, state):
        self.level, self.offset = state["level"], state["given"]


class Draws(SavesLevel):
    def __init__(self):
        self.numbers = np.random.default_rng(0)

    def __iter__(self):
        return (1000 * self.level + int(self.numbers.integers(1000)) for _ in range(SIZE))


class SavesGenerator(Draws):
    def state_dict(self):
        return {"level": self.level, "numbers": self.numbers.bit_generator.state}

    def load_state_dict(self, state):
        self.level, self.numbers.bit_generator.state = state["level"], state["numbers"]


class Unsized(SavesPlace):
    __len__ = None


class Endless(Unsized):
    def __iter__(self):
        while True:
            self.given += 1
            yield 1000 * self.level + self.given


def train(loader, step=0, states=None, every=3, save_first=False):
    seen = []
    if save_first and step and step % every == 0:
        loader.sampler.level = step
    while step < 2 * STEPS:
        for batch in loader:
            seen.append(batch.tolist())
            step += 1
            if states is not None and save_first:
                states.append(through_json(loader.state_dict()))
            if step % every == 0:
                loader.sampler.level = step
            if states is not None and not save_first:
                states.append(through_json(loader.state_dict()))
            if step == 2 * STEPS:
                break
    return seen


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Levels, SavesPlace, Unsized, Endless])
def test_a_change_comes_as_late_as_in_torch(kind, workers):
    expected = train(data.DataLoader(ROWS, 2, sampler=kind(), num_workers=workers))
    loader = DataLoader(ROWS, 2, sampler=kind(), num_workers=workers)
    assert train(loader) == expected


def test_reading_ahead_for_substitutes_is_warned_of():
    with pytest.warns(DataWarning, match="later than in torch.*max_errors"):
        train(DataLoader(ROWS, 2, sampler=Levels(), max_errors=1), every=1)


@pytest.mark.parametrize("save_first", [False, True])
@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize(
    "kind", [SavesLevel, SavesPlace, SavesOffset, Draws, SavesGenerator, Endless]
)
def test_a_resume_keeps_the_changes(kind, every, save_first):
    states, habits = [], {"every": every, "save_first": save_first}
    expected = train(DataLoader(ROWS, 2, sampler=kind()), 0, states, **habits)
    assert expected == train(data.DataLoader(ROWS, 2, sampler=kind()), **habits)
    for done, state in enumerate(states[:-1], 1):
        resumed = DataLoader(ROWS, 2, sampler=kind())
        resumed.load_state_dict(state)
        assert save_first or resumed.sampler.level == done - done % every
        assert train(resumed, done, **habits) == expected[done:]


@pytest.mark.parametrize("kind", [SavesLevel, SavesOffset, SavesGenerator, Unsized])
def test_a_resume_with_workers_keeps_the_changes_that_are_on_their_way(kind):
    def make():
        return DataLoader(ROWS, 2, sampler=kind(), num_workers=1, persistent_workers=True)

    states = []
    expected = train(make(), 0, states)
    for done in (1, 3, 7, 11, 16):
        resumed = make()
        resumed.load_state_dict(states[done - 1])
        assert train(resumed, done) == expected[done:]


@pytest.mark.parametrize("kind", [Levels, SavesLevel, SavesPlace])
def test_a_change_after_a_peek_reaches_the_first_batch(kind):
    loader = DataLoader(ROWS, 2, sampler=kind())
    first = take(loader, 1)[0]
    loader.sampler.level = 5
    assert take(loader, 1)[0] == [5000 + row for row in first]


def test_a_state_that_holds_the_global_generator_is_not_taken_for_a_change():
    class Global(SavesPlace):
        def __iter__(self):
            return (random.randrange(1000) for _ in super().__iter__())

        def state_dict(self):
            return {"given": self.given, "random": random.getstate()}

        def load_state_dict(self, state):
            self.given = state["given"]
            random.setstate(state["random"])

    loader, resumed = (DataLoader(ROWS, 2, sampler=Global()) for _ in range(2))
    batches = iter(loader)
    take(batches, 4)
    resumed.load_state_dict(loader.state_dict())
    assert "updates" not in fields(loader.state_dict())["extra"]
    assert take(resumed) == take(batches)


def test_a_pinned_state_with_changes_and_a_generator_goes_on():
    class Pinned(SavesLevel):
        def __init__(self):
            self.numbers = np.random.PCG64()

        def __iter__(self):
            return (1000 * self.level + self.numbers.random_raw() % 1000 for _ in range(SIZE))

    state = json.loads((Path(__file__).parent / "steered_state.json").read_text())
    loader = DataLoader(ROWS, 2, sampler=Pinned())
    loader.load_state_dict(state)
    assert fields(loader.state_dict())["extra"] | {"version": 2} == json.loads(state["extra"])
    assert take(loader, 2) == [[2428, 2130], [2034, 2434]]


def test_more_changes_than_a_state_keeps(monkeypatch):
    monkeypatch.setattr(resume_point, "_MOST_BYTES", 60)
    states = []
    expected = train(DataLoader(ROWS, 2, sampler=SavesLevel()), 0, states, every=1)
    assert len(fields(states[9])["extra"]["updates"]) < 6
    resumed = DataLoader(ROWS, 2, sampler=SavesLevel())
    resumed.load_state_dict(states[9])
    with pytest.raises(StateError, match=r"than a state keeps.*seek\(0, 20\)"):
        take(resumed)
    resumed.seek(0, 20)
    assert train(resumed, 10, every=1) == expected[10:]
