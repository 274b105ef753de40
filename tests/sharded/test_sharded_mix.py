"""Mixtures of sharded streams."""

import json
import pickle
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seekloader import ShardedStream, StateError
from tests.support.shards import Logged, count_up, flat, loader_of, real_rows, simulate, stream_of
from tests.support.states import fields


def mixture(weights, lanes=4, read=count_up, **options):
    streams = [
        stream_of([7, 12, 0, 9, 15], read, 10 * n, lanes=lanes, window=4, **options)
        for n in range(len(weights))
    ]
    return ShardedStream.mix(streams, weights)


def sources(samples):
    return [sample // 10_000 for sample in samples]


def assert_in_shares(samples, weights):
    counts = Counter()
    for total, source in enumerate(sources(samples), 1):
        counts[source] += 1
        assert all(abs(counts[n] - total * w / sum(weights)) < 2 for n, w in enumerate(weights))


@settings(max_examples=25)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=4).filter(any), st.integers(1, 8))
def test_shares_are_exact_and_the_batches_are_the_same_on_any_ranks(weights, lanes):
    loader = loader_of(stream := mixture(weights, lanes), 12)
    whole = real_rows(loader, 10)
    assert_in_shares(flat(whole), weights)
    assert stream.consumed == [sources(flat(whole)).count(n) for n in range(len(weights))]
    first = simulate(lambda: mixture(weights, lanes), 2, 6, 4)
    rest = simulate(lambda: mixture(weights, lanes), 3, 4, 6, first.states)
    assert first.steps + rest.steps == list(map(sorted, whole))


def test_no_rank_has_a_mixture_of_its_own():
    for batches in simulate(lambda: mixture([1, 1], 2), 2, 50, 10).batches:
        assert 200 < sum(sources(flat(batches))) < 300


def grow(sample):
    sample.append(len(sample))
    return sample


@pytest.mark.parametrize("workers", [0, 2])
def test_new_weights_hold_from_the_next_batch_with_nothing_read_or_transformed_twice(
    tmp_path, workers
):
    def run(workers, read):
        streams = [stream_of([400] * 2, read, 10 * n, lanes=2, transform=grow) for n in range(2)]
        stream = ShardedStream.mix(streams, [1, 0])
        batches, seen = iter(loader_of(stream, 10, num_workers=workers)), []
        for weights in ([1, 0], [0, 1], [4, 1], [1, 1], [0, 1]):
            stream.set_weights(weights)
            assert stream.weights == tuple(w / sum(weights) for w in weights)
            seen += (rows := next(batches) + next(batches))
            assert_in_shares([row[0] for row in rows], weights)
        return seen

    read = Logged(lambda shard: ([n] for n in count_up(shard)), tmp_path / "read")
    seen = run(workers, read)
    assert max(Counter(read.calls()).values()) <= 1 + bool(workers)  # Workers read a window ahead.
    assert {len(row) for row in seen} == {2} and len({row[0] for row in seen}) == 100
    assert seen == run(0, read)


def test_set_weights_survives_a_resume_and_other_weights_replace_it():
    loader = loader_of(stream := mixture([1, 1]), 6)
    batches = iter(loader)
    for step in range(40):
        stream.set_weights([1 + step, 3])
        next(batches)
    stream.set_weights([1, 5])
    state, before = loader.state_dict(), stream.consumed
    expected = [next(batches) for _ in range(5)]
    assert len(json.dumps(fields(state)["extra"], separators=",:")) < 600

    resumed = loader_of(again := mixture([2, 2]), 6)
    resumed.load_state_dict(state)
    assert again.consumed == before and real_rows(resumed, 5) == expected
    with pytest.raises(StateError, match="no longer on record"):
        resumed.seek(0, 30)

    changed = loader_of(mixture([1, 0]), 6)
    changed.load_state_dict(state)
    resumed = loader_of(mixture([1, 0]), 6)
    resumed.load_state_dict(changed.state_dict())
    assert set(sources(flat(real_rows(resumed, 5)))) == {0}


def test_weights_set_after_a_peek_hold_for_the_first_batch():
    loader = loader_of(stream := mixture([1, 0]), 6)
    next(iter(loader))
    stream.set_weights([0, 1])
    assert stream.consumed == [0, 0] and set(sources(next(iter(loader)))) == {1}


def test_a_source_goes_on_where_it_was_whatever_the_weights():
    loader = loader_of(stream := mixture([1, 1], lanes=1), 5)
    seen = []
    for step, batch in zip(range(30), loader, strict=False):
        stream.set_weights([step % 3, 1])
        seen += [sample for sample in batch if sample < 10_000]
    assert seen == flat(real_rows(loader_of(mixture([1], lanes=1), 1), len(seen)))


def test_a_new_last_source_needs_appended():
    first = simulate(lambda: mixture([1, 1]), 2, 3, 5)
    loader = loader_of(stream := mixture([1, 1, 2]), 8)
    with pytest.raises(StateError, match=r"2 source.*has 3.*appended=True"):
        loader.load_state_dict(first.states)
    loader.load_state_dict(first.states, appended=True)
    assert stream.consumed == [15, 15, 0]
    assert_in_shares(flat(real_rows(loader, 4)), [1, 1, 2])


def test_a_copy_of_the_loader_has_its_own_mixture():
    loader = loader_of(mixture([1, 3]), 4)
    real_rows(loader, 2)
    copy = pickle.loads(pickle.dumps(loader))
    copy.skip(4)
    assert (loader.dataset.consumed, copy.dataset.consumed) == ([2, 6], [3, 9])
    assert_in_shares([n for n, _ in zip(loader.dataset, range(40), strict=False)], [1, 3])


def test_open_steps_come_again_in_the_weights_that_they_had():
    loader = loader_of(stream := mixture([1, 1]), 4, auto_commit=False)
    batches = iter(loader)
    seen = [next(batches), next(batches)]
    loader.commit()
    stream.set_weights([0, 1])
    seen.append(next(batches))
    stream.set_weights([1, 0])
    resumed = loader_of(mixture([1, 1]), 4)
    resumed.load_state_dict(loader.state_dict())
    assert real_rows(resumed, 3) == [*seen[1:], next(batches)]


def test_a_preview_moves_neither_the_loader_nor_the_mixtures_counts():
    loader = loader_of(stream := mixture([1, 3]), 4)
    batches = iter(loader)
    first = next(batches)
    next(batches)
    assert next(loader.preview()) == first and stream.consumed == [2, 6]
    assert next(batches) == real_rows(loader_of(mixture([1, 3]), 4), 3)[2]


def test_what_cannot_be_mixed_is_refused():
    one = stream_of([3])
    with pytest.raises(ValueError, match=r"2 entries.*1 streams"):
        ShardedStream.mix([one], [1, 2])
    with pytest.raises(TypeError, match=r"streams\[1\] is a MixedStream"):
        ShardedStream.mix([one, ShardedStream.mix([one], [1])], [1, 2])
    with pytest.raises(ValueError, match="one number of lanes"):
        ShardedStream.mix([stream_of([3], lanes=2), stream_of([3], lanes=3)], [1, 2])
    with pytest.raises(ValueError, match="none of its 2 shards"):
        real_rows(loader_of(ShardedStream.mix([one, stream_of([0, 0])], [1, 1])), 3)
