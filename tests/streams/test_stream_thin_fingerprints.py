"""Late in a pass over small rows, fewer rows are fingerprinted. A resume is checked even so."""

import random

import pytest
import torch

from seekloader import DataLoader, StateError, describe
from seekloader.streams import reader
from tests.support import streams
from tests.support.data import through_json
from tests.support.states import fields

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")
SIZE, ROWS = 16, 16 * 90


def floats(row):
    return torch.full((16,), float(row))


class Plain(streams.Plain):
    def __init__(self, make=floats):
        super().__init__(ROWS)
        self.make = make

    def __iter__(self):
        return map(self.make, self.rows())


class Continues(Plain, streams.Continues):
    __iter__ = streams.Continues.__iter__


class Lags(Continues):
    __iter__ = streams.Lags.__iter__


def rows(loader):
    return [(batch["x"] if isinstance(batch, dict) else batch)[:, 0].tolist() for batch in loader]


def cut(stream, steps, then=None):
    """The state after `steps`, and the batches that follow."""
    loader = DataLoader(stream, SIZE, seed=0)
    batches = iter(loader)
    for step in range(1, steps + 1):
        next(batches)
        if then is not None and step == steps - 3:
            loader.batch_size = then
    return through_json(loader.state_dict()), rows(batches)


def resumed(stream, state, **arguments):
    loader = DataLoader(stream, SIZE, **arguments)
    loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize("stream", [Plain, Continues, Lags])
@pytest.mark.parametrize(
    ("steps", "then"), [(14, None), (15, None), (16, None), (80, None), (80, 5)]
)
def test_a_resume_and_one_after_it_are_exact(stream, steps, then):
    state, rest = cut(stream(), steps, then)
    assert ("full" in fields(state)["extra"]["marks"][0]) == (steps > 14)
    loader = resumed(stream(), state)
    assert loader.state_dict() == state
    batches = iter(loader)
    assert rows(next(batches) for _ in range(4)) == rest[:4]
    assert rows(resumed(stream(), loader.state_dict())) == rest[4:]
    assert describe(loader).resume == ("stream-replay" if stream is Plain else "stream-state")


@pytest.mark.parametrize("stream", [Plain, Continues])
def test_a_worker_takes_such_a_state(stream):
    state, rest = cut(stream(), 70)
    assert rows(resumed(stream(), state, num_workers=1)) == rest


@pytest.mark.parametrize("changed", [0, 15, 16, 71, 79, 80])
@pytest.mark.parametrize("labels", [False, True])
def test_a_replay_with_one_other_batch_is_caught(changed, labels):
    def maker(changed):
        def make(row):
            x = floats(row + 0.5 * (row // SIZE == changed))
            return {"label": row % 2, "x": x} if labels else x

        return make

    state, _ = cut(Plain(maker(None)), 80)
    with pytest.raises(StateError, match="does not give the samples"):
        rows(resumed(Plain(maker(changed)), state))


def test_unseeded_noise_in_rows_with_numbers_still_only_warns():
    def make(row):
        return {"id": row, "x": floats(row) + random.SystemRandom().random() / 2}

    state, _ = cut(Plain(make), 80)
    with pytest.warns(UserWarning, match="other floats"):
        assert int(rows(resumed(Plain(make), state))[0][0]) == 80 * SIZE


def test_a_state_that_is_right_only_about_the_last_row_is_replayed():
    class Forgets(Continues):
        def __iter__(self):
            for number, row in enumerate(super().__iter__()):
                yield row + 0.5 * (number == 0)

    state, rest = cut(Forgets(), 80)
    with pytest.warns(UserWarning, match="so it is replayed"):
        assert rows(resumed(Forgets(), state)) == rest


def test_a_state_that_lags_in_a_run_of_equal_rows_resumes_exactly():
    def make(row):
        return floats((row + 5) // 32)

    for steps in (79, 80):
        state, rest = cut(Lags(make), steps)
        assert rows(resumed(Lags(make), state)) == rest


@pytest.mark.parametrize("stream", [Plain, Continues])
def test_a_state_with_full_fingerprints_is_checked_in_full(stream, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(reader, "FULL_PRINTS", 0)  # as a worker, or an earlier release, saves it
        state, rest = cut(stream(), 80)
    assert "full" not in fields(state)["extra"]["marks"][0]
    assert rows(resumed(stream(), state)) == rest
    if stream is Plain:
        with pytest.raises(StateError, match="does not give the samples"):
            rows(resumed(Plain(lambda row: floats(row + (row == 70 * SIZE))), state))
