"""Sharded streams under `loader.epochs`, and with looks at their batches."""

import json
from functools import partial
from itertools import islice

import pytest

from seekloader import ShardedStream
from tests.support.data import trained
from tests.support.shards import Logged, count_up, flat, loader_of, noisy, real_rows, stream_of

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")

SIZES, BATCH, EPOCHS, STEPS = [7, 12, 3, 9], 4, 4, 4
KINDS = ["finite", "endless", "mixture"]


def make(kind):
    stream = partial(stream_of, SIZES, lanes=2, window=4, transform=noisy)
    if kind == "mixture":
        return loader_of(ShardedStream.mix([stream(), stream(first=10)], [1, 2]), BATCH)
    return loader_of(stream(endless=kind == "endless"), BATCH)


def train(loader, before=0, first=0, then=0, steps=STEPS):
    """Each trained batch with the state after it. The numbers are the batches of extra passes."""
    real_rows(loader, before)
    found = []
    for epoch in loader.epochs(EPOCHS):
        if isinstance(loader.dataset.transform, tuple) and not loader.position:
            loader.dataset.set_weights([1 + epoch, 2])
        real_rows(loader, first)
        for batch in islice(loader, steps - loader.position // BATCH):
            found.append((batch, json.loads(json.dumps(loader.state_dict()))))
        if then:  # After a resume, one batch may be left, which another pass would show again.
            trained(loader)
        real_rows(loader, then)
    return found


def batches_of(found):
    return [batch for batch, _ in found]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "extra", [{}, {"before": 1}, {"before": 2}, {"first": 1}, {"then": 1}, {"then": 2}]
)
def test_breaks_looks_and_extra_passes_give_the_unbroken_run_over_any_resume(kind, extra):
    unbroken, found = batches_of(train(make(kind))), train(make(kind), **extra)
    assert batches_of(found) == unbroken and len(unbroken) == EPOCHS * STEPS
    for done, (_, state) in enumerate(found, 1):
        if done % STEPS:  # This script's `islice` would make no pass for the rest of the epoch.
            (loader := make(kind)).load_state_dict(state)
            assert batches_of(train(loader, **extra)) == unbroken[done:]


@pytest.mark.parametrize("kind", KINDS)
def test_an_extra_pass_before_training_shifts_nothing(kind):
    assert batches_of(train(make(kind), first=3)) == batches_of(train(make(kind)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("steps", [2, 3])
def test_a_state_saved_after_the_break_begins_the_next_epoch(kind, steps):
    def run(loader):
        return [(real_rows(loader, steps), loader.state_dict()) for _ in loader.epochs(EPOCHS)]

    whole = run(make(kind))
    assert len({str(batches) for batches, _ in whole}) == EPOCHS
    for epoch, (_, state) in enumerate(whole, 1):
        (loader := make(kind)).load_state_dict(state)
        assert batches_of(run(loader)) == batches_of(whole[epoch:])


@pytest.mark.parametrize("steps", [1, 4])
def test_an_endless_stream_that_is_left_in_each_epoch_goes_on(steps):
    assert batches_of(train(make("endless"), steps=steps)) == real_rows(
        make("endless"), EPOCHS * steps
    )


def test_a_resume_in_a_short_extra_pass_knows_how_far_the_epoch_had_come():
    loader, resumed, rests = make("endless"), make("endless"), []
    for epoch in loader.epochs(2):
        rests.append(real_rows(loader, 6))
        for _ in islice(loader, 2):
            state = loader.state_dict() if epoch == 0 else state  # noqa: F821
    resumed.load_state_dict(state)
    again = [(real_rows(resumed, 6), real_rows(resumed, 2))[0] for _ in resumed.epochs(2)]
    assert again == [[], rests[1]]


def test_an_extra_pass_does_not_replay_the_run(tmp_path):
    read = Logged(count_up, tmp_path / "read")
    loader = loader_of(stream_of([4] * 100, read, lanes=1, endless=True), BATCH)
    for _ in loader.epochs(10):
        real_rows(loader, 5), read.calls()
        real_rows(loader, 2)
        assert len(read.calls()) <= 6


@pytest.mark.parametrize("kind", KINDS)
def test_a_look_between_epochs_or_before_a_save_loses_nothing(kind):
    def run(look):
        loader, seen = make(kind), []
        for _ in range(3):
            real_rows(loader, look)
            state, loader = loader.state_dict(), make(kind)
            loader.load_state_dict(state)
            real_rows(loader, look)
            seen += real_rows(loader, None if kind == "finite" else 3)
        return flat(seen)

    assert run(1) == run(0)
