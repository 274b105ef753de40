"""`loader.epochs(n)`: whatever the body does, a resumed run is the unbroken one."""

import copy
from itertools import islice

import pytest
import torch
from torch.utils import data

import seekloader
from seekloader import DataLoader, ShardedStream, StateError
from tests.support import streams
from tests.support.data import Noisy, Rows, flat, take, through_json
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")

ALL = list(range(20))
LOADERS = {
    "shuffle": lambda: DataLoader(Noisy(20), 4, shuffle=True),
    "workers": lambda: DataLoader(Noisy(20), 4, True, num_workers=1, persistent_workers=True),
    "distributed": lambda: DataLoader(ALL, 4, sampler=data.DistributedSampler(ALL, 1, 0)),
    "torch's": lambda: DataLoader(ALL, 4, sampler=data.RandomSampler(ALL)),
    "ours": lambda: DataLoader(ALL, 4, sampler=seekloader.RandomSampler(ALL)),
    "stream": lambda: DataLoader(streams.ByEpoch(20), 4),
    "shards": lambda: DataLoader(ShardedStream([ALL[:8], ALL[8:]], iter, shuffle=True), 4),
}


def whole(loader, epoch, step, save):
    for batch in loader:
        step(batch)
        save()
    save()


def cut_short(loader, epoch, step, save):
    for batch in islice(loader, 3):
        step(batch)
    save()


def extra_pass_after(loader, epoch, step, save):
    whole(loader, epoch, step, save)
    list(loader)
    save()
    next(iter(loader))
    save()


def extra_pass_before(loader, epoch, step, save):
    list(islice(loader, None if epoch % 2 else 2))
    whole(loader, epoch, step, save)


def evaluation_before(loader, epoch, step, save):
    with torch.no_grad():
        next(iter(loader))
        assert [loader.last_batch.epoch for _ in loader] == [epoch] * 5
    whole(loader, epoch, step, save)


def look_before(loader, epoch, step, save):
    next(iter(loader))
    save()
    whole(loader, epoch, step, save)


def names_it_too(loader, epoch, step, save):
    getattr(loader.sampler, "set_epoch", loader.set_epoch)(epoch)
    whole(loader, epoch, step, save)


def run(make, body, state=None, before=lambda loader: None):
    """The steps that were trained on, and each state with the number of steps before it."""
    torch.manual_seed(0 if state is None else 1)
    loader, steps, states = make(), [], []
    if state is not None:
        loader.load_state_dict(state)
    before(loader)
    for epoch in loader.epochs(3):

        def step(batch, epoch=epoch):
            assert loader.last_batch.epoch == epoch
            steps.append((epoch, batch.tolist()))

        body(loader, epoch, step, lambda: states.append((len(steps), loader.state_dict())))
    assert (loader.epoch, loader.position) == (3, 0)
    return steps, states


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize(
    "body",
    [
        whole,
        cut_short,
        extra_pass_after,
        extra_pass_before,
        evaluation_before,
        look_before,
        names_it_too,
    ],
)
def test_a_resume_from_any_save_is_the_unbroken_run(name, body):
    make = LOADERS[name]
    (plain, _), (steps, states) = run(make, whole), run(make, body)
    assert steps == [step for n, step in enumerate(plain) if body is not cut_short or n % 5 < 3]
    for done, state in states[:: 5 if name == "workers" else 1]:
        assert run(make, body, through_json(state))[0] == steps[done:], done


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("steps", [1, 2, None])
def test_passes_before_the_loop_are_no_part_of_the_run(name, steps):
    def look(loader):
        take(loader, steps)

    plain, states = run(LOADERS[name], whole)
    found, other_states = run(LOADERS[name], whole, before=look)
    assert found == plain
    assert [state["step"] for _, state in other_states] == [state["step"] for _, state in states]
    done, state = states[7]
    assert run(LOADERS[name], whole, state, look)[0] == plain[done:]


@pytest.mark.parametrize("name", LOADERS)
def test_a_loop_that_is_left_keeps_its_place(name):
    plain, _ = run(LOADERS[name], whole)
    torch.manual_seed(0)
    loader, seen = LOADERS[name](), []
    epochs = loader.epochs(3)  # A progress bar holds on to it like this.
    for epoch in epochs:
        seen += [(epoch, batch) for batch in take(loader, 2 if epoch else None)]
        if epoch == 1:
            break
    assert seen + run(LOADERS[name], whole, loader.state_dict())[0] == plain
    assert seen + [(e, batch) for e in loader.epochs(3) for batch in take(loader)] == plain


def test_a_state_saved_while_an_error_is_handled_keeps_its_place():
    loader = DataLoader(Rows(20), 4)
    for _ in loader.epochs(1):
        try:
            for batch in loader:
                if batch[0] == 4:
                    raise KeyboardInterrupt
        except KeyboardInterrupt:
            state = loader.state_dict()
    assert (state["epoch"], state["position"]) == (0, 8)


def test_a_loop_may_run_inside_an_errors_handler():
    try:
        raise FileNotFoundError
    except FileNotFoundError:
        _, states = run(LOADERS["shuffle"], cut_short)
    assert [(state["epoch"], state["position"]) for _, state in states] == [(1, 0), (2, 0), (3, 0)]


def test_a_look_whose_iterator_is_kept_loses_nothing():
    take(saved := DataLoader(Rows(20), 4), 4)
    loader = DataLoader(Rows(20), 4)
    loader.load_state_dict(saved.state_dict())
    next(kept := iter(loader))
    assert [(epoch, len(take(loader))) for epoch in loader.epochs(2)] == [(0, 1), (1, 5)]
    del kept


@pytest.mark.parametrize("name", ["shuffle", "torch's", "stream"])
def test_a_copy_goes_on_from_where_it_was_made(name):
    plain, _ = run(LOADERS[name], whole)
    torch.manual_seed(0)
    loader = LOADERS[name]()
    copies = [copy.deepcopy(loader) for _ in loader.epochs(3) for _ in loader]
    for done, twin in enumerate(copies, 1):
        assert [(e, batch) for e in twin.epochs(3) for batch in take(twin)] == plain[done:]


def test_a_pass_between_two_loops_is_no_part_of_a_resumed_run_either():
    loader, resumed = DataLoader(Rows(8), 4), DataLoader(Rows(8), 4)
    for _ in loader.epochs(1):
        take(loader)
    take(loader)
    resumed.load_state_dict(loader.state_dict())
    for each in (loader, resumed):
        assert [(epoch, len(take(each))) for epoch in each.epochs(3)] == [(1, 2), (2, 2)]


def test_the_loop_begins_at_an_epoch_that_was_just_named():
    loader = DataLoader(Rows(8), 4)
    loader.set_epoch(2)
    assert list(loader.epochs(4)) == [2, 3]


def test_the_epochs_may_be_listed():
    loader = DataLoader(Rows(20), 4)
    assert list(loader.epochs(3)) == [0, 1, 2] and loader.epoch == 0
    loader.seek(1, 8)
    assert [list(loader.epochs(count)) for count in (0, 1, 3)] == [[], [], [1, 2]]
    assert next(loader.epochs(3)) == 1
    assert flat(take(loader)) == ALL[8:]
    with pytest.raises(TypeError, match="number of epochs"):
        loader.epochs(2.5)


def test_a_jump_in_the_body_moves_the_loop():
    loader, seen, state = DataLoader(Rows(8), 4), [], None
    for epoch in loader.epochs(5):
        seen.append((epoch, len(take(loader))))
        if len(seen) == 1:
            state = loader.state_dict()
        elif len(seen) == 3:
            loader.load_state_dict(state)
        elif len(seen) == 4:
            loader.skip(12)
    assert seen == [(0, 2), (1, 2), (2, 2), (1, 2), (3, 1), (4, 2)]


def test_another_epoch_cannot_be_named_in_the_body():
    loader = DataLoader(Rows(8), 4)
    for epoch in loader.epochs(1):
        with pytest.raises(ValueError, match=r"set_epoch\(1\).*epochs\(\)"):
            loader.set_epoch(epoch + 1)


def test_a_resumed_body_with_fewer_passes_than_the_saved_one_is_refused():
    _, states = run(LOADERS["shuffle"], extra_pass_before)
    with pytest.raises(StateError, match="pass 2 of epoch 0"):
        run(LOADERS["shuffle"], whole, states[1][1])


def test_an_exclusion_outlives_the_loops_rewinding_and_a_load():
    take(saved := DataLoader(Rows(20), 4), 2)
    loader = DataLoader(Rows(20), 4)
    loader.exclude([9])
    loader.load_state_dict(saved.state_dict())
    loader.exclude([13])
    take(loader)
    rest = [row for row in ALL[8:] if row not in (9, 13)]
    assert [flat(take(loader)) for _ in loader.epochs(1)] == [rest]


def test_looks_on_one_rank_leave_the_ranks_in_line():
    def train(rank):
        torch.manual_seed(rank)
        loader, seen = DataLoader(Rows(80), 4, shuffle=True, shard=True), []
        take(loader, 2 * (rank == 0))
        for _ in loader.epochs(2):
            for _ in range(3 * rank):
                next(iter(loader))
            seen.append(flat(take(loader)))
        return seen, loader.state_dict()

    (first, state), (second, other) = run_ranks(2, train, timeout=60)
    assert [sorted(a + b) for a, b in zip(first, second, strict=True)] == [list(range(80))] * 2
    assert state == other
