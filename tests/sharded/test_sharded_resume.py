"""The guarantees of a sharded stream, as seeded properties, with ranks run one after another."""

import json
import random
import warnings
from collections import Counter
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from seekloader import DataLoader, DataWarning, ShardedStream, StateError
from tests.support.shards import (
    Logged,
    count_up,
    flat,
    loader_of,
    noisy,
    real_rows,
    samples_of,
    simulate,
    stream_of,
)
from tests.support.states import fields, forged

sizes_ = st.lists(st.integers(0, 25), min_size=1, max_size=10)
options_ = st.fixed_dictionaries(
    {"lanes": st.none() | st.integers(1, 8), "window": st.integers(1, 12), "shuffle": st.booleans()}
)
legs_ = st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(0, 5))
SIZES = [17, 0, 30, 9, 22, 14, 1, 25, 12, 19]


@settings(max_examples=120)
@given(sizes_, options_, st.lists(legs_, max_size=3), legs_, st.sampled_from(["pad", "exact"]))
def test_each_sample_comes_once_over_any_chain_of_resumes(sizes, options, legs, last, tail):
    make, state, seen = partial(stream_of, sizes, **options), None, []
    for ranks, size, steps in [*legs, (*last[:2], None)]:
        job = simulate(make, ranks, size, steps, state, tail=tail)
        seen, state = seen + flat(job.steps), json.loads(json.dumps(job.states))
        assert tail == "exact" or len({len(batches) for batches in job.batches}) == 1
        if all(one["epoch"] for one in state):
            break
    assert sorted(seen) == samples_of(sizes)


@settings(max_examples=40)
@given(sizes_.filter(any), options_, st.permutations([1, 2, 3, 4, 6]), st.integers(0, 6))
def test_an_endless_stream_has_the_same_batches_and_noise_on_any_ranks(sizes, options, ranks, cut):
    make = partial(stream_of, sizes, transform=noisy, endless=True, **options)
    run = partial(simulate, make, rng="sample", seed=3)
    first = run(ranks[0], 12 // ranks[0], cut)
    second = run(ranks[1], 12 // ranks[1], 3, first.states)
    third = run(ranks[2], 12 // ranks[2], 3, second.states)
    assert first.steps + second.steps + third.steps == run(ranks[0], 12 // ranks[0], cut + 6).steps


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_stream_that_ends_has_the_same_batches_until_a_lane_ends(ranks):
    make = partial(stream_of, [20] * 8 + [30] * 8, lanes=8, window=8, transform=noisy)
    alone, shared = simulate(make, 1, 12), simulate(make, ranks, 12 // ranks)
    assert shared.steps[: 40 * 8 // 12] == alone.steps[: 40 * 8 // 12]
    assert sorted(flat(shared.steps)) == sorted(flat(alone.steps))


@settings(max_examples=40)
@given(sizes_, options_, legs_)
def test_a_resume_on_the_same_layout_gives_the_same_batches_to_the_end(sizes, options, leg):
    ranks, size, cut = leg
    run = partial(simulate, partial(stream_of, sizes, **options), ranks, size)
    whole, first = run(), run(cut)
    if not first.states[0]["epoch"]:
        rest = run(None, first.states)
        assert [a + b for a, b in zip(first.batches, rest.batches, strict=True)] == whole.batches


@settings(max_examples=40)
@given(sizes_, options_, legs_)
def test_only_the_last_step_is_padded_by_fewer_samples_than_there_are_ranks(sizes, options, leg):
    ranks, size, _ = leg
    steps = simulate(partial(stream_of, sizes, **options), ranks, size).steps
    assert all(len(step) == ranks * size for step in steps[:-1])
    assert sorted(flat(steps)) == samples_of(sizes)


def test_a_run_that_pads_apart_shares_the_tail_before_its_padding_grows_long():
    make = partial(stream_of, [100, 900])
    first = simulate(make, 2, 4, 3)
    states = [forged(s, extra=fields(s)["extra"] | {"pads_apart": True}) for s in first.states]
    rest = simulate(make, 2, 4, None, states)
    assert sorted(flat(first.steps + rest.steps)) == samples_of([100, 900])
    assert sum(not batch for batches in rest.batches for batch in batches) == 16


@settings(max_examples=40)
@given(sizes_, options_, legs_)
def test_drop_last_drops_less_than_a_step(sizes, options, leg):
    ranks, size, _ = leg
    job = simulate(partial(stream_of, sizes, **options), ranks, size, drop_last=True)
    assert all(len(batch) == size for batches in job.batches for batch in batches)
    assert len(set(flat(job.steps))) == sum(sizes) // (ranks * size) * ranks * size


@pytest.mark.parametrize("endless", [False, True])
@pytest.mark.parametrize("cut", [3, 20, 45])
def test_a_resume_reads_one_shard_a_lane_again_and_transforms_nothing_old(tmp_path, endless, cut):
    read, transform = Logged(count_up, tmp_path / "read"), Logged(int, tmp_path / "transform")
    options = {"transform": transform, "lanes": 4, "window": 4, "endless": endless}
    make = partial(stream_of, [10] * 40, read, **options)
    first = simulate(make, 2, 4, cut, tail="exact")
    read.calls(), transform.calls()
    rest = simulate(make, 1, 8, 3, first.states)
    assert len(set(read.calls()) & {sample // 1000 for sample in flat(first.steps)}) <= 4
    assert sorted(transform.calls()) == sorted(flat(rest.steps))


@pytest.mark.parametrize("endless", [False, True])
def test_one_ranks_state_resumes_by_replay_and_says_so(endless):
    make = partial(stream_of, SIZES, lanes=4, window=4, endless=endless)
    first = simulate(make, 2, 3, 20)
    with pytest.warns(DataWarning, match=r"replays.*gather_state"):
        alone = simulate(make, 3, 2, 9, first.states[1])
    assert alone.steps == simulate(make, 3, 2, 9, first.states).steps
    with warnings.catch_warnings(action="error"):
        loader_of(make(), 3, 1, 2).load_state_dict(first.states[1])


@given(options_, legs_)
def test_a_ranks_own_state_is_enough_on_the_same_layout(options, leg):
    ranks, size, cut = leg
    make = partial(stream_of, SIZES, endless=True, **options)
    state, loader = (
        simulate(make, ranks, size, cut).states[-1],
        loader_of(make(), size, ranks - 1, ranks),
    )
    with warnings.catch_warnings(action="error"):
        loader.load_state_dict(state)
    assert real_rows(loader, 3) == simulate(make, ranks, size, cut + 3).batches[-1][cut:]


def test_one_ranks_state_is_refused_where_a_replay_could_meet_other_errors():
    make = partial(stream_of, SIZES, lanes=4, window=4, endless=True)
    first = simulate(make, 2, 3, 20, max_errors=1)  # These ranks cannot ask each other.
    with pytest.raises(StateError, match=r"max_errors.*gather_state.*checks=False"):
        simulate(make, 3, 2, 9, first.states[1])
    with pytest.warns(DataWarning, match="replays"):
        alone = simulate(make, 3, 2, 9, first.states[1], checks=False)
    assert alone.steps == simulate(make, 3, 2, 9, first.states).steps


def test_a_peek_leaves_the_lanes_open_to_choice():
    loader = loader_of(stream_of(SIZES, shuffle=False))
    next(iter(loader))
    loader.num_workers = 2
    assert list(loader) == list(loader_of(stream_of(SIZES, shuffle=False, lanes=2)))


def test_with_an_exact_tail_one_ranks_state_serves_only_that_rank():
    make = partial(stream_of, SIZES, lanes=2)
    states = simulate(make, 2, 3, 5, tail="exact").states
    loader_of(make(), 3, 1, 2, tail="exact").load_state_dict(states[1])
    with pytest.raises(StateError, match=r"only some ranks.*gather_state"):
        loader_of(make(), 3, 0, 2, tail="exact").load_state_dict(states[1])


def test_a_state_grows_by_under_200_bytes_a_lane_and_source():
    def size(lanes):
        parts = [stream_of([50] * 100, lanes=lanes, first=100 * n) for n in range(3)]
        loader = loader_of(ShardedStream.mix(parts, [1, 2, 3]), 256)
        real_rows(loader, 20)
        return len(json.dumps(loader.state_dict()))

    assert size(64) - size(4) < 60 * 3 * 60


def test_a_million_shards_need_no_table_and_no_larger_state():
    def make():
        return loader_of(ShardedStream(range(10**6), lambda n: [n], lanes=4), 8)

    loader, resumed = make(), make()
    batches = iter(loader)
    seen = flat(next(batches) for _ in range(5))
    resumed.load_state_dict(state := loader.state_dict())
    assert next(iter(resumed)) == next(batches)
    assert len(set(seen)) == 40 and max(seen) > 500_000 and len(json.dumps(state)) < 1000


def test_memory_is_bounded_by_lanes_times_window():
    alive = Counter()

    class Sample:
        def __init__(self):
            alive["now"] += 1
            alive["most"] = max(alive["most"], alive["now"])

        def __del__(self):
            alive["now"] -= 1

    stream = ShardedStream(range(2), lambda _: (Sample() for _ in range(2000)), lanes=2, window=50)
    loader, resumed = loader_of(stream, 4, collate_fn=len), loader_of(stream, 4, collate_fn=len)
    assert sum(size for size, _ in zip(loader, range(599), strict=False)) == 2396
    resumed.load_state_dict(loader.state_dict())
    assert sum(resumed) == 1600
    assert alive["most"] <= 2 * (2 * 50 + 10)


def test_epochs_and_seeds_shuffle_shards_and_windows():
    loader = loader_of(stream_of(SIZES, window=8))
    first, second = flat(loader), flat(loader)
    other = flat(loader_of(stream_of(SIZES, window=8), seed=1))
    assert sorted(first) == sorted(second) == sorted(other) and first != second != other != first
    windows = [sample % 1000 // 8 for sample in first if sample // 1000 == 2]
    assert windows == sorted(windows)
    assert flat(loader_of(stream_of(SIZES, shuffle=False))) == samples_of(SIZES)
    assert loader.epoch == 2


def test_the_seed_is_drawn_as_torch_draws_one_in_the_loader_and_outside():
    def order(seed, wrap):
        samples = wrap(stream_of(SIZES, window=8))
        torch.manual_seed(seed)
        return tuple(samples)

    inside = [order(seed, partial(DataLoader, batch_size=None)) for seed in range(5)]
    assert len(set(inside)) == 5 and inside == [order(seed, iter) for seed in range(5)]
    before = torch.get_rng_state()
    assert list(stream_of(SIZES, shuffle=False)) == samples_of(SIZES)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.filterwarnings("ignore:There is no process group")
def test_without_a_process_group_an_order_that_follows_the_seed_asks_for_one():
    def draws(shard):
        return [sample for sample in count_up(shard) if random.random() < 0.5]

    for stream in (stream_of(SIZES), stream_of(SIZES, draws, shuffle=False)):
        with pytest.raises(ValueError, match="same seed="):
            list(loader_of(stream, ranks=2, seed=None))
    assert list(loader_of(stream_of(SIZES, shuffle=False), ranks=2, seed=None))


@pytest.mark.parametrize("endless", [False, True])
def test_peeks_skips_and_seeks(endless, tmp_path):
    read = Logged(count_up, tmp_path / "read")
    make = partial(stream_of, SIZES, read, lanes=3, window=4, endless=endless)
    whole = real_rows(loader_of(make(), 4), 30)
    loader = loader_of(make(), 4)
    loader.skip(6)
    assert next(iter(loader)) == flat(whole)[6:10]
    loader.seek(0, 80)
    resumed = loader_of(make(), 4)
    resumed.load_state_dict(loader.state_dict())
    batches = iter(resumed)
    assert next(batches) == whole[20]
    resumed.skip(8)
    assert next(batches) == whole[23]
    loader.load_state_dict(resumed.state_dict())
    assert next(iter(loader)) == whole[24]
    read.calls()
    assert next(iter(loader)) == whole[24] and len(read.calls()) <= 6
    loader.seek(0, 4)
    assert real_rows(loader, 3) == whole[1:4]


def test_an_endless_stream_goes_on_in_the_loaders_next_epoch():
    make = partial(stream_of, SIZES, lanes=3, endless=True)
    loader, resumed = loader_of(make()), loader_of(make())
    seen = real_rows(loader, 5) + real_rows(loader, 5)
    assert (loader.epoch, loader.position) == (2, 0)
    resumed.load_state_dict(loader.state_dict())
    assert seen + real_rows(resumed, 5) == real_rows(loader_of(make()), 15)


def test_the_saved_number_of_lanes_wins():
    first = simulate(partial(stream_of, SIZES, lanes=3), 1, 4, 3)
    rest = simulate(partial(stream_of, SIZES, lanes=5), 1, 4, None, first.states)
    assert first.batches[0] + rest.batches[0] == list(loader_of(stream_of(SIZES, lanes=3), 4))


class Jitter(random.Random):
    def __call__(self, sample):
        return sample, self.random()


def test_seed_fn_reaches_a_transforms_own_generator():
    def make():
        return stream_of(SIZES, transform=Jitter(), lanes=4, endless=True)

    run = partial(simulate, make, steps=5, seed_fn=lambda stream, seed: stream.transform.seed(seed))
    steps = run(1, 6).steps
    assert steps == run(2, 3, num_workers=1).steps
    assert len({noise for _, noise in flat(steps)}) == 30


def test_draws_in_read_repeat_and_the_loops_generator_is_left_alone():
    stream = ShardedStream(range(4), lambda _: (torch.rand(2) for _ in range(9)), window=4)
    before, loader = torch.get_rng_state(), DataLoader(stream, 3, seed=0)
    resumed = DataLoader(stream, 3)
    batches = iter(loader)
    next(batches), next(batches)
    resumed.load_state_dict(loader.state_dict())
    rest = torch.cat(list(batches))
    assert torch.equal(torch.cat(list(resumed)), rest) and len(rest.unique()) == 60
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("endless", [False, True])
def test_appended_shards_join_in_with_the_next_shuffle(endless):
    old, new = ([5] * count for count in (6, 9))
    first = simulate(partial(stream_of, old, lanes=2, endless=endless), 2, 1, 4)
    loader = loader_of(stream_of(new, endless=endless), 2)
    with pytest.raises(StateError, match=r"from '\(6, 5\)' on are new.*appended=True"):
        loader.load_state_dict(first.states)
    loader.load_state_dict(first.states, appended=True)
    seen = flat(first.steps) + flat(real_rows(loader, 3))
    resumed = loader_of(stream_of(new, endless=endless), 2)
    resumed.load_state_dict(loader.state_dict())
    assert sorted(seen + flat(real_rows(resumed, 8))) == samples_of(old)
    assert set(flat(real_rows(resumed, 30))) == set(samples_of(new))


@given(st.data())
def test_a_damaged_state_is_refused_or_harmless(data):
    def make():
        return loader_of(ShardedStream.mix([stream_of([5, 6], lanes=2)] * 2, [1, 2]))

    real_rows(loader := make(), 4)
    state = loader.state_dict()
    key = data.draw(st.sampled_from(["params", "extra", "ranks"]))
    parent = root = fields(state)[key]
    while True:
        name = data.draw(
            st.sampled_from([*(parent if isinstance(parent, dict) else range(len(parent)))])
        )
        if not (
            isinstance(parent[name], dict | list) and parent[name] and data.draw(st.booleans())
        ):
            break
        parent = parent[name]
    parent[name] = data.draw(st.sampled_from([None, -3, 2**70, "x", [], {}, [[1]], 1.5]))
    resumed = make()
    try:
        with warnings.catch_warnings(action="ignore"):
            resumed.load_state_dict(forged(state, **{key: root}))
    except StateError:
        assert resumed.state_dict() == make().state_dict()
    else:
        assert real_rows(resumed, 2) == real_rows(make(), 6)[4:]
