"""Changes of a mixture's weights: when they take effect, and how they are kept."""

import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from seekloader import DataLoader, MixtureSampler, Topology
from seekloader.orders.mixture import MAX_CHANGES
from seekloader.state.format import decode
from seekloader.state.lookup import rebuild_order
from tests.samplers.natives import sources_of
from tests.support.data import flat, global_steps, take, through_json
from tests.support.states import forged

ROWS = 5000  # in each source


def build(weights=(1, 1), num_samples=40, batch_size=4, **arguments):
    dataset = sources_of(*[ROWS] * len(weights))
    sampler = MixtureSampler(dataset, weights, num_samples, seed=0)
    return DataLoader(dataset, batch_size, sampler=sampler, **arguments)


def counts(batches, sources=2):
    return np.bincount(np.array(flat(batches)) // ROWS, minlength=sources).tolist()


def rows_from(source, batches):
    return [row for row in flat(batches) if row // ROWS == source]


def test_resumed_at_other_weights_each_source_goes_on_from_its_place():
    unbroken = take(build(num_samples=4000))
    loader, resumed = build(num_samples=4000), build((2, 1), num_samples=4000, batch_size=6)
    take(loader, 300)
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert resumed.sampler.consumed == [600, 600]
    assert resumed.sampler.weights == (2 / 3, 1 / 3)
    batches = take(resumed, 150)
    assert rows_from(0, batches) == rows_from(0, unbroken)[600:1200]
    assert rows_from(1, batches) == rows_from(1, unbroken)[600:900]


def test_set_weights_outlives_a_resume_unless_the_constructor_has_others():
    loader = build()
    iterator = iter(loader)
    take(iterator, 3)
    loader.sampler.set_weights([1, 0])
    take(iterator, 2)
    state = through_json(loader.state_dict())

    same = build((0.1, 0.1))
    same.load_state_dict(state)
    assert same.state_dict() == state
    assert take(same) == take(iterator)

    other = build((0, 1))
    other.load_state_dict(state)
    assert counts(take(other, 2)) == [0, 8]
    other.sampler.set_weights([3, 1])
    again = build((0, 1))
    again.load_state_dict(other.state_dict())
    assert counts(take(again)) == [9, 3]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_change_takes_effect_at_the_next_batch_whatever_was_prefetched(persistent):
    loader = build((1, 0), 20, num_workers=2, prefetch_factor=4, persistent_workers=persistent)
    source, seen = 0, []
    for _ in range(3):
        for batch in loader:
            seen.append(batch.tolist())
            assert set(batch.div(ROWS, rounding_mode="floor").tolist()) == {source}
            if len(seen) in (1, 3, 5, 9):  # The fifth is an epoch's last.
                source = 1 - source
                loader.sampler.set_weights([1 - source, source])
    assert len(set(flat(seen))) == 60
    assert [loader.indices_at(step) for step in range(15)] == seen


def test_alone_a_change_takes_effect_at_the_next_index():
    sampler = MixtureSampler(sources_of(ROWS, ROWS), [1, 0], 30)
    iterator = iter(sampler)
    first = list(islice(iterator, 7))
    sampler.set_weights([0, 1])
    assert (counts([first]), counts([list(iterator)])) == ([7, 0], [0, 23])


def test_in_torchs_loader_with_workers_a_late_change_is_refused():
    dataset = sources_of(ROWS, ROWS)
    sampler = MixtureSampler(dataset, [1, 0], 400)
    iterator = iter(data.DataLoader(dataset, 4, sampler=sampler, num_workers=1))
    next(iterator)
    with pytest.raises(RuntimeError, match="old weights"):
        sampler.set_weights([0, 1])
    assert counts(take(iterator)) == [396, 0]


def test_inside_a_custom_sampler_a_change_is_refused():
    class Pairs(data.BatchSampler):
        pass

    dataset = sources_of(ROWS, ROWS)
    sampler = MixtureSampler(dataset, [1, 0], 40)
    loader = DataLoader(dataset, batch_sampler=Pairs(sampler, 2, drop_last=False))
    assert counts(take(loader)) == [40, 0]
    with pytest.raises(RuntimeError, match="wrapped in another sampler"):
        sampler.set_weights([0, 1])
    with pytest.raises(RuntimeError, match="wrapped in another sampler"):
        _ = sampler.consumed


@pytest.mark.parametrize("keep_iterator", [False, True])
def test_a_peek_does_not_delay_a_change(keep_iterator):
    loader, unpeeked = build((1, 0)), build((1, 0))
    iterator = iter(loader)
    next(iterator)
    if not keep_iterator:
        del iterator
    for each in (loader, unpeeked):
        each.sampler.set_weights([1, 3])
    assert take(loader) == take(unpeeked)
    assert loader.state_dict() == unpeeked.state_dict()


@pytest.mark.parametrize("next_epoch", [0, 5])
def test_a_change_holds_in_a_running_pass_and_in_the_epoch_set_during_it(next_epoch):
    loader = build((1, 0))
    take(loader)
    iterator = iter(loader)
    take(iterator, 3)
    loader.set_epoch(next_epoch)
    loader.sampler.set_weights([0, 1])
    if next_epoch:
        assert counts(take(iterator, 2)) == [0, 8]
    assert counts(take(loader)) == [0, 40]


def test_moving_back_replays_the_changes_that_were_trained_on():
    loader = build()
    iterator = iter(loader)
    batches = take(iterator, 4)
    loader.sampler.set_weights([1, 5])
    batches += take(iterator)
    loader.seek(0)
    assert loader.sampler.weights == (0.5, 0.5)
    assert take(loader) == batches
    assert [loader.indices_at(step) for step in range(20)] == batches * 2


@pytest.mark.parametrize("move_first", [False, True])
def test_a_change_in_the_past_is_made_and_the_steps_it_rewrote_are_not_misreported(move_first):
    loader = build((1, 0))
    take(loader)
    actions = [lambda: loader.sampler.set_weights([0, 1]), lambda: loader.seek(0, 8)]
    for action in actions[:: -1 if move_first else 1]:
        action()
    batches = take(loader)
    assert counts(batches) == [0, 32]
    assert [loader.indices_at(step) for step in range(10, 18)] == batches
    with pytest.raises(ValueError, match="older than the oldest record"):
        loader.indices_at(9)


def test_an_impossible_history_does_not_break_off_a_load_halfway():
    loader = build()
    take(loader, 3)
    resumed = build((0, 1))
    resumed.load_state_dict(
        forged(loader.state_dict(), history=[[0, 0, 0, 99, 1, "pad", True, "stride"]])
    )
    assert counts(take(resumed)) == [0, 28]


def test_setting_the_same_weights_changes_nothing():
    loader, untouched = build((0.1, 0.2, 0.4)), build((0.1, 0.2, 0.4))
    for batch, expected in zip(loader, untouched, strict=True):
        assert batch.tolist() == expected.tolist()
        loader.sampler.set_weights([1, 2, 4])
    assert loader.state_dict() == untouched.state_dict()


def test_bad_weights_change_nothing():
    loader = build()
    state = loader.state_dict()
    for weights in ([1], [0, 0], [1, -1], [1, float("nan")]):
        with pytest.raises(ValueError, match="weights"):
            loader.sampler.set_weights(weights)
    assert loader.state_dict() == state


@pytest.mark.parametrize(("sources", "limit"), [(2, 2), (6, 3)])
def test_a_change_at_every_step_keeps_ratios_passes_and_a_bounded_state(sources, limit):
    random = np.random.default_rng(0)
    loader = build([1] * sources, 1200)
    due, batches, sizes = np.zeros(sources), [], []
    for batch in loader:
        due += 4 * np.array(loader.sampler.weights)
        batches.append(batch.tolist())
        assert abs(due - counts(batches, sources)).max() < limit
        loader.sampler.set_weights(random.uniform(1, 2, sources) * [0.01, *[1] * (sources - 1)])
        sizes.append(len(json.dumps(loader.state_dict())))
    assert loader.sampler.consumed == counts(batches, sources)
    assert len(set(flat(batches))) == 1200
    assert max(sizes) < 1.2 * sizes[2 * MAX_CHANGES]

    oldest = 301 - MAX_CHANGES
    assert [loader.indices_at(step) for step in range(oldest, 300)] == batches[oldest:]
    with pytest.raises(ValueError, match="older than the oldest record"):
        loader.indices_at(oldest - 1)
    take(loader, 2)
    loader.seek(0, 40)
    with pytest.raises(ValueError, match="no longer known"):
        take(loader)
    loader.sampler.set_weights([1] + [0] * (sources - 1))
    assert counts(take(loader, 2), sources)[0] == 8


def test_pausing_a_source_again_and_again_adds_up_no_error():
    loader, due = build((1, 1, 1, 1), 900, 3), 0
    for step, _ in enumerate(loader):
        due += 3 * np.array(loader.sampler.weights)
        assert abs(due - loader.sampler.consumed).max() < 3
        loader.sampler.set_weights([[3, 1, 1, 1], [1, 0, 1, 2], [1, 1, 1, 1]][step % 3])


def test_ranks_change_together_and_pad_after_the_epochs_start_is_forgotten():
    ranks = [build((1, 1), 241, 2, topology=Topology(rank, 3)) for rank in range(3)]
    alone = build((1, 1), 241, 6)
    for step, batches in enumerate(zip(*ranks, alone, strict=True)):
        assert len({len(batch) for batch in batches[:3]}) == 1
        assert ranks[0].indices_at(step) == batches[3].tolist()
        for loader in (*ranks, alone):
            loader.sampler.set_weights([1, 2 + step])
    assert ranks[0].state_dict() == ranks[2].state_dict()
    assert flat(global_steps(ranks)) == flat(take(alone))


def test_changes_are_rebuilt_from_the_state_alone():
    loader = build(seed=3)
    iterator = iter(loader)
    batches = take(iterator, 4)
    loader.sampler.set_weights([1, 5])
    batches += take(iterator)
    order = rebuild_order(decode(loader.state_dict()))
    assert order.indices(3, 0, np.arange(40)).tolist() == flat(batches)


ACTIONS = st.one_of(
    st.tuples(st.just("train"), st.integers(2, 7)),
    st.tuples(st.just("weights"), st.tuples(*[st.integers(0, 3)] * 3).filter(any)),
    st.tuples(st.just("seek"), st.tuples(st.integers(0, 2), st.integers(0, 21))),
    st.tuples(st.just("resume"), st.integers(1, 5)),
)


@settings(max_examples=60)
@given(actions=st.lists(ACTIONS, max_size=14))
def test_whatever_happens_new_weights_come_next_and_no_step_is_misreported(actions):
    loader, seen, promised = build((1, 1, 1), 22), [], None
    iterator = iter(loader)
    for action, value in actions:
        if action == "train":
            for _ in range(value):
                while (batch := next(iterator, None)) is None:
                    iterator = iter(loader)
                seen.append(batch.tolist())
                assert promised is None or promised[seen[-1][0] // ROWS]
                promised = None
        elif action == "weights":
            loader.sampler.set_weights(promised := value)
        elif action == "seek":
            loader.seek(*value)
        else:
            state, loader = through_json(loader.state_dict()), build((1, 1, 1), 22, value)
            loader.load_state_dict(state)
            assert loader.state_dict() == state
            iterator = iter(loader)
        if promised:
            assert loader.sampler.weights == pytest.approx(np.array(promised) / sum(promised))
    for step, batch in enumerate(seen):
        try:
            assert loader.indices_at(step) == batch
        except ValueError as error:
            assert "older than the oldest record" in str(error)
            assert {"seek", "weights"} <= {action for action, _ in actions}
