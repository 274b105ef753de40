"""However a script gives a sampler its epoch, the rows are torch's, and any state resumes them."""

import copy
import json
import pickle
import random
from itertools import islice

import numpy as np
import pytest
from torch.utils import data

from seekloader import DataLoader, StateError
from tests.support.data import Rows, flat, take, through_json

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")

SIZE, BATCH, EPOCHS = 12, 3, 3


def shuffled(epoch):
    return random.Random(epoch).sample(range(SIZE), SIZE)


class Public:
    def __init__(self, epoch=0):
        self.epoch = epoch

    def __len__(self):
        return SIZE

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(shuffled(self.epoch))


class Hidden(Public):
    def __init__(self):
        self.turn = 0

    def set_epoch(self, epoch_idx):
        self.turn = epoch_idx

    def __iter__(self):
        yield from shuffled(self.turn)


class Reseeds(Public):
    def __init__(self):
        self.numbers = np.random.default_rng(99)

    def set_epoch(self, epoch):
        self.numbers = np.random.default_rng(epoch)

    def __iter__(self):
        return iter(self.numbers.permutation(SIZE).tolist())


class InPlace(Public):
    def __init__(self):
        self.epoch, self.rows = 0, list(range(SIZE))

    def set_epoch(self, epoch):
        self.epoch = epoch
        random.Random(epoch).shuffle(self.rows)

    def __iter__(self):
        return iter(self.rows)


class InPlaceOwnGenerator(InPlace):
    def __init__(self):
        self.numbers, self.rows = random.Random(4), list(range(SIZE))

    def set_epoch(self, epoch):
        self.numbers.shuffle(self.rows)


class SavesAll(InPlace):
    def __init__(self):
        super().__init__()
        self.dataset, self.numbers = Rows(SIZE), random.Random(4)

    def __iter__(self):
        yield from self.numbers.sample(self.rows, SIZE)

    def state_dict(self):
        return dict(self.__dict__)

    def load_state_dict(self, state):
        self.__dict__.update(state)


class ReplacesAll(Public):
    def state_dict(self):
        return self.__dict__

    def load_state_dict(self, state):
        self.__dict__ = state


class Wraps(Public):
    def __init__(self):
        self.sampler = InPlace()

    def set_epoch(self, epoch):
        self.sampler.set_epoch(epoch)

    def __iter__(self):
        return iter(self.sampler)


class Slotted:
    __slots__ = ("epoch",)
    __init__, __len__, set_epoch, __iter__ = (
        *(Public.__init__, Public.__len__, Public.set_epoch, Public.__iter__),
    )


class OnlyAssigned:
    epoch = 0
    __len__, __iter__ = Public.__len__, Public.__iter__


def distributed():
    return data.DistributedSampler(range(SIZE), 1, 0)


KINDS = [Public, Hidden, Reseeds, InPlace, InPlaceOwnGenerator, SavesAll, ReplacesAll, Wraps]
KINDS += [distributed]


def run(loader_class, make, before_epoch, steps=None, state=None, first=0, done=0):
    """Each batch, and with our loader the state after it. `first` and `done` are the script's."""
    sampler = make()
    loader = loader_class(Rows(SIZE), BATCH, sampler=sampler)
    if state is not None:
        loader.load_state_dict(through_json(state))
    for epoch in range(first, EPOCHS):
        before_epoch(sampler, epoch)
        for batch in islice(loader, steps and steps - done * (epoch == first)):
            yield batch.tolist(), loader_class is DataLoader and loader.state_dict()


def assert_as_in_torch(make, before_epoch, steps=None):
    expected = [rows for rows, _ in run(data.DataLoader, make, before_epoch, steps)]
    ours = list(run(DataLoader, make, before_epoch, steps))
    assert [rows for rows, _ in ours] == expected
    for count, (_, state) in enumerate(ours, 1):
        first, done = divmod(count, steps or SIZE // BATCH)
        rest = run(DataLoader, make, before_epoch, steps, state, first, done)
        assert [rows for rows, _ in rest] == expected[count:], count


@pytest.mark.parametrize("steps", [None, 2])
@pytest.mark.parametrize("make", [*KINDS, Slotted])
def test_a_loop_that_calls_set_epoch(make, steps):
    if make is Slotted and steps:  # The call is not caught, and counts as an assignment.
        assert_as_in_torch(make, lambda sampler, epoch: sampler.set_epoch(epoch + 5), steps)
    else:
        assert_as_in_torch(make, lambda sampler, epoch: sampler.set_epoch(epoch), steps)


@pytest.mark.parametrize("make", KINDS)
def test_a_state_saved_between_the_call_and_the_pass(make):
    def name(sampler, epoch):
        sampler.set_epoch(epoch)

    expected = [rows for rows, _ in run(data.DataLoader, make, name)]
    loader = DataLoader(Rows(SIZE), BATCH, sampler=make())
    for epoch in range(EPOCHS):
        loader.sampler.set_epoch(epoch)
        state, rest = loader.state_dict(), expected[4 * epoch :]
        assert take(loader.preview()) == rest[:4]
        assert take(loader) == rest[:4]
        assert [rows for rows, _ in run(DataLoader, make, name, None, state, epoch)] == rest


@pytest.mark.parametrize("make", [InPlace, SavesAll])
def test_a_look_before_the_call_in_a_new_or_resumed_run(make):
    def train(state=None, looks=True):
        loader = DataLoader(Rows(SIZE), BATCH, sampler=make())
        if state is not None:
            loader.load_state_dict(state)
        for epoch in loader.epochs(EPOCHS):
            take(loader, int(looks))
            loader.sampler.set_epoch(epoch)
            yield from ((batch.tolist(), loader.state_dict()) for batch in loader)

    expected, states = zip(*train(looks=False), strict=True)
    assert tuple(rows for rows, _ in train()) == expected
    assert tuple(rows for rows, _ in train(states[5])) == expected[6:]


def test_a_sampler_that_shuffles_its_dataset_in_place():
    class Table(Rows):
        def __getitem__(self, index):
            return self.rows[index]

    class Shuffles(Public):
        def set_epoch(self, epoch):
            random.Random(epoch).shuffle(self.table.rows)

    def train(loader_class, state=None, first=0):
        sampler, table = Shuffles(), Table(SIZE)
        sampler.table, table.rows = table, list(range(SIZE))
        loader = loader_class(table, BATCH, sampler=sampler)
        if state is not None:
            loader.load_state_dict(state)
        for epoch in range(first, EPOCHS):
            sampler.set_epoch(epoch)
            for batch in loader:
                yield batch.tolist(), loader_class is DataLoader and loader.state_dict()

    expected, states = zip(*train(DataLoader), strict=True)
    assert tuple(rows for rows, _ in train(data.DataLoader)) == expected
    for count in (2, 4, 8, 9):
        rest = train(DataLoader, states[count - 1], count // 4)
        assert tuple(rows for rows, _ in rest) == expected[count:]


def test_set_epoch_runs_once_for_each_call():
    calls = []

    class Logs(Public):
        def set_epoch(self, epoch):
            calls.append(epoch)

    list(run(DataLoader, Logs, lambda sampler, epoch: sampler.set_epoch(epoch)))
    assert calls == [0, 1, 2]


def test_a_sampler_that_has_nothing_until_it_is_given_an_epoch():
    class Unset(ReplacesAll):
        def __init__(self):
            pass

        def state_dict(self):
            return {"epoch": self.epoch}

    loader = DataLoader(Rows(SIZE), sampler=Unset())
    loader.sampler.set_epoch(2)
    assert flat(take(loader)) == shuffled(2)
    assert flat(take(DataLoader(Rows(SIZE), sampler=Public(None)))) == shuffled(0)


class TwoArguments(Public):
    def set_epoch(self, total, epoch):
        self.epoch = 100 * total + epoch


class Optional(Hidden):
    def set_epoch(self, epoch, stage=0):
        self.turn = 100 * stage + epoch


class KeywordOnly(Hidden):
    def set_epoch(self, *, number):
        self.turn = number


class NoArgument(Hidden):
    def set_epoch(self):
        self.turn += 1


class TakesAModel(Hidden):
    def set_epoch(self, epoch, model):
        self.turn = epoch + len(model)


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (Hidden, lambda sampler, epoch: sampler.set_epoch(epoch_idx=epoch)),
        (distributed, lambda sampler, epoch: sampler.set_epoch(epoch=epoch)),
        (TwoArguments, lambda sampler, epoch: sampler.set_epoch(7, epoch)),
        (Optional, lambda sampler, epoch: sampler.set_epoch(stage=2, epoch=epoch)),
        (KeywordOnly, lambda sampler, epoch: sampler.set_epoch(number=epoch)),
        (NoArgument, lambda sampler, epoch: sampler.set_epoch()),
        (TakesAModel, lambda sampler, epoch: sampler.set_epoch(epoch, Rows(5))),
        (Hidden, lambda sampler, epoch: sampler.set_epoch(epoch + 0.5)),
    ],
)
def test_set_epoch_of_any_signature(make, call):
    assert_as_in_torch(make, call)


def test_the_loader_calls_only_what_takes_the_epoch_alone():
    for make, epochs in ((KeywordOnly, [0, 1]), (NoArgument, [0, 0]), (TwoArguments, [0, 0])):
        loader = DataLoader(Rows(SIZE), sampler=make())
        assert [flat(take(loader)) for _ in range(2)] == [*map(shuffled, epochs)]


@pytest.mark.parametrize("steps", [None, 2])
@pytest.mark.parametrize("number", [lambda epoch: epoch, lambda epoch: 2 * epoch + 5])
@pytest.mark.parametrize("make", [Public, Hidden, ReplacesAll, OnlyAssigned, distributed])
def test_an_assigned_epoch(make, number, steps):
    def assign(sampler, epoch):
        setattr(sampler, "turn" if make is Hidden else "epoch", number(epoch))

    assert_as_in_torch(make, assign, steps)


@pytest.mark.parametrize("make", [Public, OnlyAssigned, distributed])
def test_an_epoch_that_is_assigned_once_stays_and_does_not_move_the_loaders(make):
    def assign(sampler, epoch):
        sampler.epoch = 5

    assert_as_in_torch(make, assign)
    assert_as_in_torch(make, lambda sampler, epoch: epoch or assign(sampler, epoch))
    loader, other, seen = DataLoader(Rows(SIZE), sampler=make()), make(), []
    other.epoch = 5
    for epoch in loader.epochs(EPOCHS):
        loader.sampler.epoch = 5
        assert (loader.epoch, flat(take(loader))) == (epoch, list(other))
        seen += list(other)
    assert flat(map(loader.indices_at, range(len(seen)))) == seen


@pytest.mark.parametrize("make", [Public, distributed])
def test_an_earlier_epoch_that_is_assigned_after_a_load_is_refused(make):
    loader, resumed = (DataLoader(Rows(SIZE), BATCH, sampler=make()) for _ in range(2))
    loader.sampler.epoch = 5
    take(loader, 2)
    resumed.load_state_dict(loader.state_dict())
    resumed.sampler.epoch = 4
    with pytest.raises(StateError, match=r"set to 4.*its epoch 5"):
        take(resumed)


def started_at_one():
    sampler = distributed()
    sampler.epoch = 1
    return sampler


@pytest.mark.parametrize("make", [lambda: Public(1), lambda: ReplacesAll(1), started_at_one])
def test_a_sampler_that_starts_at_epoch_1_loses_no_epoch(make):
    def train(loader):
        for _ in range(loader.epoch, EPOCHS):
            yield from ((batch.tolist(), loader.state_dict()) for batch in loader)

    expected = run(data.DataLoader, make, lambda sampler, epoch: sampler.set_epoch(epoch + 1))
    ours = list(train(DataLoader(Rows(SIZE), BATCH, sampler=make())))
    assert (rows := [rows for rows, _ in ours]) == [rows for rows, _ in expected]
    for count, (_, state) in enumerate(ours, 1):
        resumed = DataLoader(Rows(SIZE), BATCH, sampler=make())
        resumed.load_state_dict(through_json(state))
        assert [rows for rows, _ in train(resumed)] == rows[count:]
    loader = DataLoader(Rows(SIZE), sampler=make())
    assert len({(epoch, *flat(take(loader))) for epoch in loader.epochs(EPOCHS)}) == EPOCHS


@pytest.mark.parametrize("anew", [False, True], ids=["one sampler", "a sampler for each"])
@pytest.mark.parametrize("make", KINDS)
def test_a_loader_that_is_built_for_each_epoch_after_set_epoch(make, anew):
    ours, theirs = make(), make()
    for epoch in range(EPOCHS):
        ours, theirs = (make(), make()) if anew else (ours, theirs)
        ours.set_epoch(epoch), theirs.set_epoch(epoch)
        loader = DataLoader(Rows(SIZE), BATCH, sampler=ours)
        assert loader.epoch == 0
        begun = take(batches := iter(loader), 2)
        state, rest = through_json(loader.state_dict()), take(batches)
        assert flat(begun + rest) == list(theirs)
        if anew:
            (again := make()).set_epoch(epoch)
            resumed = DataLoader(Rows(SIZE), BATCH, sampler=again)
            resumed.load_state_dict(state)
            assert take(resumed) == rest


@pytest.mark.parametrize("make", [Public, distributed])
def test_a_resumed_script_may_name_the_epoch_that_the_saved_one_gave_before_its_loader(make):
    (sampler := make()).set_epoch(3)
    loader, resumed = (DataLoader(Rows(SIZE), BATCH, sampler=each) for each in (sampler, make()))
    take(batches := iter(loader), 2)
    resumed.load_state_dict(loader.state_dict())
    resumed.sampler.set_epoch(3)
    assert take(resumed) == take(batches)


def test_two_loaders_around_one_sampler_do_not_take_each_other_for_the_program():
    first, second = (DataLoader(Rows(SIZE), sampler=each) for each in [Public()] * 2)
    first.set_epoch(0), second.set_epoch(10)
    for epoch in range(EPOCHS):
        assert [flat(take(first)), flat(take(second))] == [shuffled(epoch), shuffled(10 + epoch)]


@pytest.mark.parametrize("make", [Public, ReplacesAll, distributed])
def test_the_relay_shows_nowhere(make):
    sampler, plain = make(), make()
    loader = DataLoader(Rows(SIZE), sampler=sampler)
    loader.load_state_dict(loader.state_dict())
    held = vars(sampler)
    assert type(sampler) is type(plain) and "set_epoch" not in held
    assert held == dict(held) == {**held} == held.copy() == vars(plain)
    assert (len(held), repr(held), [*held.values()]) == (
        *(len(vars(plain)), repr(vars(plain)), [*vars(plain).values()]),
    )
    assert make is distributed or json.dumps(held) == json.dumps(vars(plain))
    assert b"seekloader" not in pickle.dumps(sampler)
    for other in (copy.copy(sampler), copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler))):
        assert type(vars(other)) is dict and vars(other) == vars(plain)
    sampler.set_epoch(4)
    assert loader.epoch == 4


def test_a_released_run_that_shuffled_twice_finishes_its_epoch():
    (twice := InPlace()).set_epoch(0)
    loader, resumed = (DataLoader(Rows(SIZE), BATCH, sampler=each) for each in (twice, InPlace()))
    loader.set_epoch(0)
    take(batches := iter(loader), 2)
    resumed.load_state_dict(loader.state_dict())
    resumed.sampler.set_epoch(0)
    assert take(resumed) == take(batches)


@pytest.mark.parametrize("unset", [None, []])
def test_a_dataset_that_is_set_up_after_its_loader(unset):
    class Late(data.Dataset):
        def __init__(self, rows):
            self.rows = rows

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return self.rows[index]

    loader, late = (DataLoader(Late(unset), BATCH, sampler=Public()) for _ in range(2))
    loader.dataset.rows = range(SIZE)
    take(batches := iter(loader), 2)
    ready, longer = (DataLoader(Late(range(n)), BATCH, sampler=Public()) for n in (SIZE, 20))
    late.dataset.rows = range(SIZE)
    for resumed in (late, ready):
        resumed.load_state_dict(loader.state_dict())
    with pytest.raises(StateError):
        longer.load_state_dict(loader.state_dict())
    assert take(late) == take(ready) == take(batches)
