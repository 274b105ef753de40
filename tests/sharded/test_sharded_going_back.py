"""Seeks, previews and loads that take a sharded stream back, and the weights that they find."""

import warnings
from itertools import islice

import pytest
from torch.utils.data import ConcatDataset

from seekloader import DataLoader, DataWarning, MixtureSampler, ShardedStream, StateError
from seekloader.state.joining import merge
from tests.support.shards import flat, loader_of, real_rows, stream_of
from tests.support.states import fields

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")


def endless(shards=5):
    return loader_of(stream_of([7, 12, 3, 9, 15, 8][:shards], lanes=3, window=4, endless=True), 4)


def mixed(weights=(1, 1), **options):
    streams = [stream_of([7, 12, 9], first=10 * n, lanes=2, window=4) for n in range(2)]
    return loader_of(ShardedStream.mix(streams, weights), 4, **options)


def sampled(weights=(1, 1)):
    rows = ConcatDataset([range(50), range(10_000, 10_050)])
    return DataLoader(rows, 4, sampler=MixtureSampler(rows, weights, 1000), collate_fn=list, seed=0)


def mixer(loader):
    return loader.dataset if isinstance(loader.dataset, ShardedStream) else loader.sampler


def resumed(make, loader):
    again = make()
    again.load_state_dict(loader.state_dict())
    return again


def reweighted(loader, changes):
    """A batch, and then one after each change."""
    batches = iter(loader)
    seen = [next(batches)]
    for weights in changes:
        mixer(loader).set_weights(weights)
        seen.append(next(batches))
    return batches, seen


@pytest.mark.parametrize("make", [endless, mixed])
@pytest.mark.parametrize("resume", [False, True])
def test_an_earlier_epoch_of_an_endless_stream_comes_again_as_it_was(make, resume):
    loader = make()
    epochs = [real_rows(loader, steps) for steps in (5, 3, 6, 4)]
    loader = resumed(make, loader) if resume else loader
    for epoch in (1, 3, 0, 2):
        loader.seek(epoch, 4)
        assert real_rows(loader, 2) == epochs[epoch][1:3]
    loader.set_epoch(1)
    assert real_rows(loader, 2) == epochs[1][:2]
    assert real_rows(loader, 2) == [epochs[1][2], epochs[2][0]]  # A new pass always goes on.


def test_a_state_from_before_the_first_batch_leaves_the_first_epoch_open():
    loader, again = endless(), resumed(endless, endless())
    loader.set_epoch(2), again.set_epoch(2)
    assert real_rows(again, 5) == real_rows(loader, 5)


@pytest.mark.parametrize("move", ["set_epoch", "seek"])
@pytest.mark.parametrize("steps", [0, 3])
def test_a_peek_on_one_rank_leaves_no_trace_in_a_later_epoch(move, steps):
    real_rows(saved := endless(), steps)
    peeking, other = (resumed(endless, saved) if steps else endless() for _ in range(2))
    next(iter(peeking))
    getattr(peeking, move)(1), getattr(other, move)(1)
    assert real_rows(peeking, 3) == real_rows(other, 3)


def test_going_back_keeps_the_place_at_which_shards_were_appended():
    loader, longer = endless(), endless(6)
    first = real_rows(loader, 5)
    longer.load_state_dict(loader.state_dict(), appended=True)
    first += real_rows(longer, 30)
    real_rows(longer, 2)
    longer.seek(0)
    assert real_rows(longer, 35) == first


def test_an_epoch_whose_start_is_not_on_record_is_refused():
    loader = endless()
    for _ in range(70):
        real_rows(loader, 2)
    before = loader.state_dict()
    for move in (loader.seek, loader.set_epoch):
        with pytest.raises(StateError, match=r"epoch 3.*checkpoint"):
            move(3)
    assert loader.state_dict() == before and len(fields(before)["extra"]["offsets"]) == 64
    loader.seek(0)
    assert real_rows(loader, 2) == real_rows(endless(), 2)


@pytest.mark.parametrize("epoch", [0, 1])
def test_a_preview_after_reweighting_and_a_resume_shows_the_epoch_as_it_was(epoch):
    loader = mixed()
    if epoch:
        reweighted(loader, [[n, 2] for n in range(12)])
    _, seen = reweighted(loader, [[3, 1], [1, 3], [0, 1], [1, 1]])
    assert list(islice(resumed(mixed, loader).preview(), 5)) == seen


@pytest.mark.parametrize(("changes", "resume"), [(12, True), (40, False)])
def test_weights_that_are_no_longer_on_record_are_never_guessed(changes, resume):
    loader = mixed()
    batches, _ = reweighted(loader, [[3, 1], [1, 3]] * (changes // 2))  # They cancel out.
    loader = resumed(mixed, loader) if resume else loader
    for position in (0, 8):
        with pytest.raises(StateError, match="no longer on record"):
            loader.seek(0, position)
    with pytest.warns(DataWarning, match=r"preview.*next batch"):
        shown = list(islice(loader.preview(), 3))
    assert shown == list(islice(batches, 3))


def test_a_step_back_does_not_depend_on_weights_that_have_been_let_go():
    loader = mixed()
    batches, seen = reweighted(loader, [[n % 3, 1] for n in range(60)])
    loader.seek(0, loader.position - 12)
    assert list(islice(batches, 3)) == seen[-3:]


@pytest.mark.parametrize("last", [[1, 1], [1, 3], [1, 9]])
def test_a_change_that_was_saved_before_its_first_batch_can_be_replaced(last):
    loader = mixed()
    batches, _ = reweighted(loader, [[n % 2, 9] for n in range(20)])
    loader.dataset.set_weights([5, 1])
    again = resumed(mixed, loader)
    loader.dataset.set_weights(last), again.dataset.set_weights(last)
    assert real_rows(again, 10) == list(islice(batches, 10))


def test_more_changes_behind_open_steps_than_a_state_holds_are_refused():
    loader = mixed(auto_commit=False)
    batches, seen = reweighted(loader, [[n, 2] for n in range(40)])
    with pytest.raises(RuntimeError, match=r"open steps.*Commit"):
        loader.state_dict()
    for _ in seen:
        loader.commit()
    assert real_rows(resumed(mixed, loader), 3) == list(islice(batches, 3))


def test_ranks_that_have_mixed_in_different_weights_cannot_be_joined():
    loaders = [mixed(rank=rank, ranks=2) for rank in range(2)]
    reweighted(loaders[0], [[1, 0]])
    real_rows(loaders[1], 2)
    states = [loader.state_dict() for loader in loaders]
    with pytest.raises(StateError, match=r"set_weights.*on all ranks"):
        mixed().load_state_dict(states)
    with pytest.raises(StateError, match=r"set_weights.*on all ranks"):
        mixed().load_state_dict(merge(states))


@pytest.mark.parametrize("make", [mixed, sampled])
@pytest.mark.parametrize("weights", [[0, 1], [2, 1]])
def test_weights_that_are_set_before_a_load_hold(make, weights):
    saved = make()
    reweighted(saved, [[3, 1]])
    state, after, before = saved.state_dict(), resumed(make, saved), make()
    mixer(after).set_weights(weights)
    expected = real_rows(after, 5)
    for loader in (before, saved):
        mixer(loader).set_weights(weights)
        loader.load_state_dict(state)
        assert real_rows(loader, 5) == expected


@pytest.mark.parametrize("make", [mixed, sampled])
def test_setting_the_built_weights_before_a_load_may_mean_two_things(make):
    reweighted(saved := make(), [[3, 1]])
    mixer(loader := make()).set_weights([1, 1])
    with pytest.raises(StateError, match=r"leave the call out.*after load_state_dict"):
        loader.load_state_dict(saved.state_dict())


def test_weights_hold_through_a_look_before_a_load_or_before_the_epoch_loop():
    real_rows(saved := mixed(), 3)
    plain, early, late = resumed(mixed, saved), mixed(), resumed(mixed, saved)
    for loader in (plain, early, late):
        loader.dataset.set_weights([1, 9])
    next(iter(early)), early.load_state_dict(saved.state_dict())
    real_rows(late, 2)
    expected = real_rows(plain, 5)
    assert real_rows(early, 5) == expected == flat(real_rows(late, 5) for _ in late.epochs(1))


@pytest.mark.parametrize("make", [mixed, sampled])
def test_a_script_that_sets_weights_as_the_saved_run_did_goes_on_in_its_weights(make):
    loader = make()
    mixer(loader).set_weights([1, 4])
    batches, _ = reweighted(loader, [[3, 1]])
    state, expected = loader.state_dict(), next(batches)
    for weights in ([1, 4], [3, 1]):
        again = make()
        mixer(again).set_weights(weights)
        again.load_state_dict(state)
        assert next(iter(again)) == expected
    mixer(loader).set_weights([0, 1])
    next(batches)
    sampler = {"sampler": loader.sampler} if make is sampled else {}
    with warnings.catch_warnings(action="error"):  # A roll-back drops weights that have been used.
        DataLoader(loader.dataset, 4, **sampler).load_state_dict(state)
        loader.load_state_dict(state)
