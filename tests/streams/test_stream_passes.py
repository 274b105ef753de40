"""Passes that are left early, looks at a batch, and errors that the loop moves on from."""

import random
from itertools import count, islice, product

import pytest
import torch
from torch.utils import data

from seekloader import DataLoader, StateError
from tests.support import streams
from tests.support.data import flat, take, through_json

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


class HeavyEndless(streams.Endless, streams.Heavy):
    pass


class CountsStarts(streams.Plain):
    starts = 0

    def __iter__(self):
        self.starts += 1
        return iter(streams.shuffled(self.rows(), self.starts))


class EndlessIterator(streams.OwnIterator):
    def __iter__(self):
        return self

    def rows(self):
        return range(10**9)


class KeepsItsPlace(streams.Endless):
    state_dict = load_state_dict = None


class Packs(streams.Plain):
    """Takes from a list that it replaces for each document."""

    def __init__(self, size):
        self.tokens, self.document = [], 0

    def __iter__(self):
        while True:
            while not self.tokens:
                self.document += 1
                self.tokens = [10 * self.document + n for n in range(self.document % 5)]
            yield self.tokens.pop(0)


def chain(size):
    return streams.Continues(10) + streams.Continues(size - 10, 10)


AS_TORCH = [
    *(streams.Plain, streams.Continues, streams.Endless, HeavyEndless, EndlessIterator),
    *(streams.Lags, streams.Restarts, streams.Sticky, streams.OwnIterator, CountsStarts),
    *(streams.StatefulIterator, streams.CountsPasses, KeepsItsPlace, Packs, chain),
]


@pytest.mark.parametrize("stream", AS_TORCH)
def test_after_a_break_a_stream_goes_on_or_starts_over_as_under_torch(stream):
    ours, theirs = DataLoader(stream(60), 4), data.DataLoader(stream(60), 4)
    for steps in (2, 3, 2, 20, 3, 2):
        assert take(ours, steps) == take(theirs, steps)


@pytest.mark.parametrize("stream", AS_TORCH)
@pytest.mark.parametrize("seed", range(3))
def test_so_it_does_if_the_batch_size_changes(stream, seed):
    def read(loader):
        draw = random.Random(seed)
        for steps in (2, 3, 2, 40, 3, 2):
            for batch in islice(loader, steps):
                yield batch.tolist()
                loader.batch_sampler.batch_size = draw.randint(1, 6)

    assert [*read(DataLoader(stream(60), 4))] == [*read(data.DataLoader(stream(60), 4))]


@pytest.mark.parametrize("steps", [2, 3, 100])
def test_a_stream_that_starts_over_in_part_goes_on_after_a_new_size_and_a_break(steps):
    loader = DataLoader(chain(999), 4)
    take(batches := iter(loader), steps)
    loader.batch_size = 3
    [[*_, last]] = take(batches, 1)
    assert last == 4 * steps + 2
    assert flat(take(loader)) == [*range(10), *range(last + 1, 999)]


class HoldsAnIterator(streams.Plain):
    def __init__(self, size):
        self.numbers = count()

    def __iter__(self):
        return (number for number in self.numbers)


class UsesUpAList(streams.Plain):
    def __init__(self, size):
        self.left = list(range(size))

    def __iter__(self):
        while self.left:
            yield self.left.pop(0)


class CountsFiles(streams.Plain):
    file = 0

    def __iter__(self):
        while True:
            yield from range(10 * self.file, 10 * self.file + 10)
            self.file += 1


def test_after_a_restarting_part_a_list_goes_on_too_and_an_iterator_raises():
    def leave(stream):
        loader = DataLoader(streams.Plain(5, 100) + stream, 4)
        take(batches := iter(loader), 3)
        loader.batch_size = 3
        assert take(batches, 1) == [[7, 8, 9]]
        return flat(take(loader, 2))

    assert leave(UsesUpAList(60)) == [*range(100, 105), 10]
    with pytest.raises(StateError, match="cannot be put back"):
        leave(HoldsAnIterator(0))
    with pytest.raises(StateError, match=r"over 4096 entries.*state_dict"):
        leave(UsesUpAList(5000))


@pytest.mark.parametrize("passes", [0, 2])
@pytest.mark.parametrize(
    ("stream", "then"),
    [
        *product([KeepsItsPlace, CountsStarts, UsesUpAList, CountsFiles], [4, 3]),
        (HoldsAnIterator, 4),
    ],
)
def test_a_stream_with_no_state_resumes_after_breaks_and_a_look(stream, then, passes):
    loader, resumed = DataLoader(stream(99), 4), DataLoader(stream(99), 4)
    for _ in range(passes):
        take(loader, 4)
    take(batches := iter(loader), 3)
    loader.batch_size = then
    take(batches, 1)
    resumed.load_state_dict(through_json(loader.state_dict()))
    expected = take(batches, 3)
    assert take(resumed, 1) == expected[:1]
    assert take(resumed, 3) == expected


@pytest.mark.parametrize("arguments", [{}, PERSISTENT])
@pytest.mark.parametrize("stream", [streams.Endless, KeepsItsPlace])
def test_an_endless_stream_that_is_left_in_each_epoch_repeats_and_loses_nothing(stream, arguments):
    loader = DataLoader(stream(0), 10, **arguments)
    assert sorted(flat(flat(take(loader, 4) for _ in range(5)))) == list(range(200))


def loop(loader, limits, states=None):
    """In each epoch, a pass for each of `limits`, which is left after that many steps."""
    seen = []

    def save():
        if states is not None:
            states.append((len(seen), through_json(loader.state_dict())))

    for epoch in loader.epochs(3):
        for limit in limits:
            steps = None if limit is None else limit - loader.position // 4
            for batch in islice(loader, steps):
                seen.append((epoch, batch.tolist()))
                if loader.position:  # Else the state is the next epoch's, whatever the body does.
                    save()
        save()
    return seen


@pytest.mark.parametrize(
    ("stream", "limits", "arguments"),
    [
        *((s, [3], {}) for s in (*AS_TORCH, streams.Noisy, streams.OwnGenerator)),
        *((s, [None, None], {}) for s in (streams.Noisy, streams.Restarts, CountsStarts)),
        *((s, [3], PERSISTENT) for s in (streams.Endless, streams.Restarts, KeepsItsPlace)),
        *((s, [3], {"num_workers": 2}) for s in (streams.Noisy, streams.Continues)),
        (streams.Continues, [None, None], PERSISTENT),
    ],
)
def test_epochs_with_a_break_or_an_extra_pass_resume_exactly(stream, limits, arguments):
    def make():
        return DataLoader(stream(28), 4, seed=0, **arguments)

    unbroken = loop(make(), limits, states := [])
    looked = make()
    take(looked, 1)
    assert loop(looked, limits) == unbroken
    for done, state in states[2::3] if arguments else states:
        resumed = make()
        resumed.load_state_dict(state)
        assert loop(resumed, limits) == unbroken[done:], done


@pytest.mark.parametrize("steps", [2, None])
def test_a_longer_look_before_the_loop_is_no_part_of_the_run(steps):
    loader = DataLoader(streams.Restarts(28), 4)
    take(loader, steps)
    assert loop(loader, [3]) == loop(DataLoader(streams.Restarts(28), 4), [3])


class Holds(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        yield from islice(self.rows, 24)


class Pops(streams.Plain):
    def __init__(self, size):
        self.waiting = list(range(size))

    def __iter__(self):
        while self.waiting:
            yield self.waiting.pop()
        self.waiting += range(24)


LOOKED_AT = {
    "state": lambda: streams.Continues(24),
    "endless": lambda: streams.Endless(24),
    "chain": lambda: streams.Continues(12) + streams.Continues(12, 12),
    "generator": lambda: streams.OwnGenerator(24),
    "starts": lambda: CountsStarts(24),
    "one batch": lambda: streams.CountsPasses(3),
    "list": lambda: Pops(24),
    "iterator": lambda: Holds(count()),
}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [*((name, {}) for name in LOOKED_AT), ("state", PERSISTENT), ("starts", PERSISTENT)],
)
def test_a_look_before_and_between_epochs_loses_nothing(name, arguments):
    looked, other = (DataLoader(LOOKED_AT[name](), 4, seed=0, **arguments) for _ in range(2))
    for epoch in range(3):
        looked.set_epoch(epoch)
        before = looked.state_dict()
        next(iter(looked)).zero_()
        assert looked.state_dict() == before
        steps = 5 if name == "endless" else None
        assert take(looked, steps) == take(other, steps)


def test_a_look_does_not_count_when_another_epoch_is_named_after_it():
    loader = DataLoader(streams.Continues(24), 4)
    take(loader, 1)
    loader.set_epoch(5)
    assert flat(take(loader)) == list(range(24))


def test_what_the_program_sets_after_a_look_stays():
    loader = DataLoader(CountsStarts(8), 4)
    next(batches := iter(loader))
    loader.dataset.first, loader.dataset.starts = 100, 7
    assert flat(take(loader)) == streams.shuffled(range(100, 108), 8)
    del batches
    loader = DataLoader(Holds(count()), 4)
    take(loader, 1)
    loader.dataset.rows = count(50)
    assert flat(take(loader)) == list(range(50, 74))


def test_the_place_of_a_stream_that_was_left_is_not_dropped_on_another_layout():
    saved = DataLoader(streams.Endless(0), 4)
    take(saved, 2)
    saved.set_epoch(1)
    with pytest.raises(StateError, match="cannot be taken to other ranks or workers"):
        DataLoader(streams.Endless(0), 4, **PERSISTENT).load_state_dict(saved.state_dict())


def checked(row):
    if row in (9, 17, 18):
        raise OSError(f"row {row}")
    return row


class Generates(streams.Plain):
    def __iter__(self):
        return (checked(row) for row in self.rows())


class Maps(streams.Plain):
    def __iter__(self):
        return map(checked, self.rows())


def collate(rows):
    return torch.tensor([*map(checked, rows)])


def persist(loader, states=None):
    """The batches and errors that a loop sees which goes on after an error."""
    seen, batches = [], iter(loader)
    for _ in range(100):
        try:
            seen.append(next(batches).tolist())
        except StopIteration:
            return seen
        except OSError:
            seen.append("error")
        if states is not None:
            states.append(through_json(loader.state_dict()))
    raise AssertionError(f"It is stuck after {seen[:20]}.")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("stream", "collate_fn"),
    [(Generates, None), (Maps, None), (streams.Plain, collate), (streams.Continues, collate)],
)
def test_an_iterator_that_has_raised_moves_on_as_torchs(stream, collate_fn, workers):
    def make(kind=DataLoader):
        return kind(stream(40), 4, num_workers=workers, collate_fn=collate_fn)

    loader = make()
    seen = persist(loader, states := [])
    assert seen == persist(make(data.DataLoader)) and loader.epoch == 1
    for cut in [seen.index("error"), len(seen) - 2] if workers else range(len(seen) - 1):
        resumed = make()
        resumed.load_state_dict(states[cut])
        # A state that is saved before the loop moves on still holds the failed batch.
        assert persist(resumed) == seen[cut + (seen[cut] != "error") :], cut


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_cannot_be_replayed_is_never_stuck(workers):
    class Unseeded(streams.Plain):
        def __iter__(self):
            rows = random.SystemRandom().sample(range(100, 200), 100)
            return iter([*rows[:8], 9, *rows[8:]])

    loader, steps = DataLoader(Unseeded(0), 4, num_workers=workers, collate_fn=collate), 0
    batches = iter(loader)
    for _ in range(100):
        try:
            next(batches)
            steps += 1
        except StopIteration:
            break
        except (OSError, StateError):
            continue
    assert (steps, loader.epoch) == (2 if workers else 25, 1)
