"""A batch size that is changed in a running stream: against a model, and over a resume."""

import gc
import json
import multiprocessing
import random
import warnings
from itertools import count, islice

import pytest
import torch
import torch.distributed as dist
from torch.utils import data

from seekloader import DataLoader, DataWarning, StateError, Topology
from seekloader.streams import collating, ending
from tests.support import streams
from tests.support.data import flat, global_steps, loaders_of, take, through_json
from tests.support.ranks import run_ranks
from tests.support.streams import own_part

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def schedule(seed, steps=400):
    """The batch size of each step."""
    draw, sizes = random.Random(seed), []
    while len(sizes) < steps:
        sizes += [draw.choice((1, 2, 3, 4, 5, 9))] * draw.choice((1, 1, 2, 3))
    return sizes


def ramp(loader, sizes, epochs=1, step=0, states=None, limit=None):
    """The batches from `step` on. An epoch is left once it has had `limit` rows."""
    seen = []
    for epoch in loader.epochs(epochs):
        for batch in loader:
            seen.append((epoch, batch.tolist(), *loader.last_batch))
            loader.batch_size = sizes[step + len(seen)]
            if states is not None:
                states.append(through_json(loader.state_dict()))
            if limit and loader.position >= limit:
                break
        if states:
            states[-1] = through_json(loader.state_dict())
    return seen


def check_ramp(make, sizes, epochs=1, every=1, limit=None):
    """Resume after the steps, in a loader that is built as the first. Returns the batches."""
    unbroken = ramp(make(), sizes, epochs, 0, states := [], limit)
    for cut in range(1, len(states), every):
        resumed = make()
        resumed.load_state_dict(states[cut - 1])
        assert resumed.batch_size == sizes[cut]
        assert ramp(resumed, sizes, epochs, cut, None, limit) == unbroken[cut:], cut
    return [batch for _, batch, *_ in unbroken]


def in_turn(parts, sizes, drop_last=False):
    """The model: each reader in turn gives its next rows, and is out once it has no batch left."""
    parts, batches = [list(part) for part in parts], []
    while parts:
        part, size = parts.pop(0), sizes[len(batches)]
        if len(part) >= (size if drop_last else 1):
            batches.append(part[:size])
            parts += [part[size:]] if len(part) - size >= (size if drop_last else 1) else []
    return batches


EXACT = [
    *(streams.Plain, streams.Noisy, streams.ByEpoch, streams.CountsPasses, streams.OwnGenerator),
    *(streams.Continues, streams.ContinuesNoisily, streams.Lags, streams.NeverResets),
    *(streams.Restarts, streams.Sticky, streams.Heavy, streams.OwnIterator),
    streams.StatefulIterator,
]


@pytest.mark.parametrize("stream", EXACT)
@pytest.mark.parametrize("seed", range(3))
def test_every_cut_of_a_ramp_over_two_epochs(stream, seed):
    sizes = schedule(seed)
    batches = check_ramp(lambda: DataLoader(stream(31), sizes[0], seed=0), sizes, 2)
    rows, first = flat(batches), in_turn([range(31)], sizes)
    assert [*map(len, batches)] == [*map(len, first + in_turn([range(31)], sizes[len(first) :]))]
    assert rows[:31] == flat(take(DataLoader(stream(31), sizes[0], seed=0)))
    assert sorted(row[0] if isinstance(row, list) else row for row in rows[31:]) == [*range(31)]


@pytest.mark.parametrize("arguments", [{"rng": "sample"}, {"rng": None}, {"drop_last": True}])
@pytest.mark.parametrize("seed", range(4))
def test_other_arguments(arguments, seed):
    sizes, drop_last = schedule(seed), "drop_last" in arguments
    stream = streams.ContinuesNoisily if arguments.get("rng") else streams.Continues
    batches = check_ramp(lambda: DataLoader(stream(29), sizes[0], seed=0, **arguments), sizes)
    assert [*map(len, batches)] == [*map(len, in_turn([range(29)], sizes, drop_last))]


@pytest.mark.parametrize(
    ("stream", "arguments"),
    [
        (streams.Plain, {"num_workers": 2}),
        (streams.Lags, {"num_workers": 3, "prefetch_factor": 4}),
        (streams.Continues, {"num_workers": 2, "drop_last": True}),
        (streams.Lopsided, {"num_workers": 3}),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_workers_keep_their_turns(stream, arguments, seed):
    sizes, workers = schedule(seed), arguments["num_workers"]
    parts = [range(number, 45, workers) for number in range(workers)]
    parts = [range(3), range(3, 45)] if stream is streams.Lopsided else parts
    batches = check_ramp(lambda: DataLoader(stream(45), sizes[0], **arguments), sizes, every=3)
    assert batches == in_turn(parts, sizes, "drop_last" in arguments)


def noisy_collate(rows):
    return torch.stack(rows) + torch.rand(()) / 2


@pytest.mark.parametrize("arguments", [{}, PERSISTENT])
def test_draws_do_not_depend_on_what_was_read_ahead(arguments):
    def make():
        depth = {"prefetch_factor": next(depths) % 3 + 1} if arguments else {}
        noisy = streams.Noisy(30)
        return DataLoader(noisy, sizes[0], collate_fn=noisy_collate, seed=0, **arguments, **depth)

    sizes, depths = schedule(5), count()
    check_ramp(make, sizes, 2, every=4)


class Unrepeatable(streams.Plain):
    def __iter__(self):
        return iter(streams.shuffled(self.rows(), None))


def pops(rows):
    return torch.tensor([row.pop("id") for row in rows])


class UnrepeatableDicts(Unrepeatable):
    def __iter__(self):
        return ({"id": row} for row in super().__iter__())


@pytest.mark.parametrize("arguments", [{}, {"num_workers": 2}, {**PERSISTENT, "in_order": False}])
@pytest.mark.parametrize(("stream", "collate"), [(Unrepeatable, None), (UnrepeatableDicts, pops)])
def test_a_stream_that_cannot_be_replayed_loses_nothing(stream, collate, arguments):
    loader = DataLoader(stream(90), 4, collate_fn=collate, **arguments)
    seen = ramp(loader, [4] * 3 + schedule(1))
    assert sorted(flat(batch for _, batch, *_ in seen)) == [*range(90)]


class Counted(data.IterableDataset):
    """It has no state, and keeps its place in an attribute."""

    def __init__(self, make=int):
        self.reads, self.make, self.done = multiprocessing.Value("i", 0), make, 0

    def __iter__(self):
        info = data.get_worker_info()
        while True:
            with self.reads.get_lock():
                self.reads.value += 1
            self.done += 1
            yield self.make((self.done - 1) * info.num_workers + info.id if info else self.done - 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_thousand_changes_read_no_row_twice_and_leave_the_state_small(workers):
    loader, sizes = DataLoader(Counted(), 3, num_workers=workers), [3, 1, 4, 2, 5] * 201
    batches = []
    for batch in islice(loader, 1000):
        batches.append(batch.tolist())
        loader.batch_size = sizes[len(batches)]
    parts = [range(number, 9000, workers or 1) for number in range(workers or 1)]
    assert batches == in_turn(parts, sizes * 9)[:1000]
    assert loader.dataset.reads.value < 3100 and len(json.dumps(loader.state_dict())) < 2000


def doubles(rows):
    return torch.stack([row.mul_(2) for row in rows])[:, 0] // 2


@pytest.mark.parametrize("cause", ["large rows", "rows that are changed"])
def test_workers_that_have_not_kept_their_rows_are_resumed_once(cause, monkeypatch):
    monkeypatch.setattr(collating, "_MOST_KEPT", 0 if cause == "large rows" else 2**24)
    stream, sizes = Counted(lambda row: torch.tensor([row])), [4] * 6 + schedule(2)
    loader = DataLoader(stream, 4, num_workers=2, collate_fn=doubles)
    batches = [batch for _, batch, *_ in ramp(loader, sizes, limit=300)]
    assert batches == in_turn([range(0, 600, 2), range(1, 600, 2)], sizes)[: len(batches)]
    assert stream.reads.value < 450


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_may_write_each_batch_into_the_same_memory(workers):
    class Reuses(data.IterableDataset):
        def __iter__(self):
            memory = torch.zeros(2, dtype=torch.int64)
            return (memory[row % 2].fill_(row) for row in range(30))

    sizes = [2, 2, 1, 2, 1, 1] * 9
    seen = ramp(DataLoader(Reuses(), 2, num_workers=workers), sizes)
    assert [batch for _, batch, *_ in seen] == in_turn([range(30)], sizes)


class KeepsItsPlace(streams.Endless):
    state_dict = load_state_dict = None


class HeavyEndless(streams.Endless, streams.Heavy):
    pass


class HoldsAnIterator(data.IterableDataset):
    def __init__(self, size):
        self.rows = count()

    def __iter__(self):
        return self.rows


@pytest.mark.parametrize("stream", [streams.Endless, HeavyEndless, KeepsItsPlace, HoldsAnIterator])
@pytest.mark.parametrize("sizes", [schedule(0), schedule(3), [1, 1, 90, 70, 2] * 20])
def test_a_stream_that_is_left_in_each_epoch_repeats_and_loses_nothing(stream, sizes):
    rows = flat(check_ramp(lambda: DataLoader(stream(0), sizes[0]), sizes, 3, limit=95, every=4))
    assert rows == [*range(len(rows))]


@pytest.mark.parametrize("stream", [streams.Endless, KeepsItsPlace])
def test_so_it_is_in_persistent_workers(stream):
    sizes = schedule(4)
    rows = flat(check_ramp(lambda: DataLoader(stream(0), sizes[0], **PERSISTENT), sizes, 3, 7, 25))
    for worker in range(2):
        own = [row // 2 for row in rows if row % 2 == worker]
        assert own == [*range(len(own))]


@pytest.mark.parametrize("stream", [streams.Endless, KeepsItsPlace, HoldsAnIterator])
def test_a_look_at_another_size_loses_nothing(stream):
    loader = DataLoader(stream(0), 4)
    next(iter(loader))
    loader.batch_size = 3
    assert take(loader, 3) == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]


@pytest.mark.parametrize(
    "stream", [*EXACT, lambda size: streams.Continues(10) + streams.Continues(50, 10)]
)
def test_passes_that_are_left_inside_a_chunk_resume_exactly(stream):
    sizes = schedule(6)
    check_ramp(lambda: DataLoader(stream(60), sizes[0], seed=0), sizes, 3, every=2, limit=14)


def test_deleting_a_resized_loader_stops_its_workers_without_the_collector():
    before = set(multiprocessing.active_children())
    gc.disable()
    try:
        loader = DataLoader(streams.Plain(99), 4, **PERSISTENT)
        next(batches := iter(loader))
        loader.batch_size = 3
        next(batches)
        del loader, batches
        assert set(multiprocessing.active_children()) <= before
    finally:
        gc.enable()


def test_len_and_remaining_follow():
    loader, sizes = DataLoader(streams.Sized(50), 4), schedule(2)
    for step, _ in enumerate(loader, 1):
        loader.batch_size = sizes[step]
        assert len(loader) == -(-50 // sizes[step])
        assert loader.remaining == -(-(50 - loader.position) // sizes[step])


def test_torchs_way_to_set_it_gives_torchs_batches():
    def read(loader):
        for step, batch in enumerate(loader):
            yield batch.tolist()
            loader.batch_sampler.batch_size = step % 5 + 1

    ours, theirs = (kind(streams.Plain(40), 4) for kind in (DataLoader, data.DataLoader))
    assert list(read(ours)) == list(read(theirs))


@pytest.mark.parametrize("workers", [0, 2])
def test_steps_are_skipped_at_the_size_of_their_time(workers):
    def make():
        return DataLoader(streams.Plain(60), 4, num_workers=workers)

    loader = make()
    loader.seek(0, 8)
    loader.batch_size = 3
    loader.skip(3)
    loader.batch_size = 5
    sizes = [4, 4, 3, 5, 5, 5, 2] + [2] * 30
    expected = in_turn([range(n, 60, workers or 1) for n in range(workers or 1)], sizes)
    (resumed := make()).load_state_dict(through_json(loader.state_dict()))
    assert take(resumed, 3) == expected[3:6]
    batches = iter(loader)
    assert take(batches, 2) == expected[3:5]
    loader.skip(5)
    loader.batch_size = 2
    assert take(batches, 2) == expected[6:8]
    with pytest.raises(ValueError, match="cannot find an earlier step"):
        loader.seek(0, 8)
    loader.seek(0, loader.position)
    assert take(batches) == expected[8:]


def test_other_rows_are_still_caught_and_can_be_resumed_on_purpose():
    saved, loader = DataLoader(streams.Plain(40), 8), DataLoader(streams.Plain(40, first=1), 8)
    next(batches := iter(saved))
    saved.batch_size = 3
    next(batches)
    loader.load_state_dict(saved.state_dict())
    with pytest.raises(StateError, match="does not give the samples"):
        take(loader, 2)
    loader.seek(loader.epoch, loader.position)
    assert take(loader, 2) == [[12, 13, 14], [15, 16, 17]]


@pytest.mark.parametrize("stream", [streams.Plain, streams.Continues])
def test_open_steps_come_again(stream):
    loader, sizes, rows = DataLoader(stream(60), 4, auto_commit=False), schedule(1), []
    for step, batch in enumerate(loader):
        rows.append(batch.tolist())
        loader.batch_size = sizes[step]
        if step >= 2:
            loader.commit()
            resumed = DataLoader(stream(60), 4, auto_commit=False)
            resumed.load_state_dict(through_json(loader.state_dict()))
            assert flat(take(resumed)) == [*range(len(flat(rows[:-2])), 60)]


def checked(row):
    if row in (9, 30):
        raise OSError(f"row {row}")
    return row


class Maps(streams.Plain):
    def __iter__(self):
        return map(checked, self.rows())


def collate_checked(rows):
    return torch.tensor([*map(checked, rows)])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("stream", "collate"), [(Maps, None), (streams.Plain, collate_checked)])
def test_a_loop_moves_on_from_errors(stream, collate, workers):
    def persist(state=None, done=0):
        loader, seen = DataLoader(stream(44), 2, num_workers=workers, collate_fn=collate), []
        if state is not None:
            loader.load_state_dict(state)
        batches = iter(loader)
        for turn in range(done, 60):
            loader.batch_size = (2, 3, 5)[turn % 3]
            try:
                seen.append((next(batches).tolist(), through_json(loader.state_dict())))
            except OSError:
                seen.append(([], None))
            except StopIteration:
                return seen
        raise AssertionError("It is stuck.")

    seen = persist()
    rows = flat(batch for batch, _ in seen)
    assert len(set(rows)) == len(rows) >= 44 - 2 * 5 and not {9, 30} & set(rows)
    assert sum(state is None for _, state in seen) == 2
    for cut in range(1, len(seen) - 1, 4 if workers else 1):
        if (state := seen[cut - 1][1]) is not None:
            assert [batch for batch, _ in persist(state, cut)] == [b for b, _ in seen[cut:]]


@pytest.mark.parametrize(
    "arguments", [{}, {"tail": "exact"}, {"drop_last": True}, {"num_workers": 2}]
)
@pytest.mark.parametrize("seed", range(3))
def test_rows_that_the_loader_deals(arguments, seed):
    def real(loader, batch):
        return batch.tolist()[: len(batch) - loader.last_batch.padding]

    sizes, steps = schedule(seed), []
    loaders = loaders_of(2, streams.Plain(51), batch_size=sizes[0], **arguments)
    iterators = [*map(iter, loaders)]
    while step := [
        (position, row)
        for loader, batches in zip(loaders, iterators, strict=True)
        for batch in islice(batches, 1)
        for position, row in zip(loader.last_batch.indices, real(loader, batch), strict=False)
    ]:
        steps.append([row for _, row in sorted(step)])
        for loader in loaders:
            loader.batch_size = sizes[len(steps)]
    workers = arguments.get("num_workers", 1)
    parts = [range(number, 51, workers) for number in range(workers)]
    assert steps == in_turn(parts, [2 * size for size in sizes], "drop_last" in arguments)


@pytest.mark.parametrize("stream", [streams.Noisy, streams.ContinuesNoisily])
def test_dealt_rows_resume_on_any_ranks_and_batch_size(stream):
    def make(world_size, size):
        ranks = (Topology(rank, world_size) for rank in range(world_size))
        return [DataLoader(stream(41), size, seed=0, topology=each) for each in ranks]

    loaders = make(2, 2)
    rows = flat(global_steps(loaders, 2))
    for layout, steps in (((3, 1), 3), ((1, 7), 2), ((2, 3), None)):
        state, loaders = through_json(loaders[0].state_dict()), make(*layout)
        for loader in loaders:
            loader.load_state_dict(state)
        rows += flat(global_steps(loaders, steps))
    assert rows == flat(global_steps(make(2, 2)))


@pytest.mark.parametrize("stream", [streams.Plain, streams.Continues])
def test_dealt_rows_go_on_with_fewer_ranks(stream):
    loaders = [DataLoader(stream(40), 2, topology=Topology(rank, 3)) for rank in range(3)]
    iterators = [*map(iter, loaders)]
    rows = [flat(take(batches, 2)) for batches in iterators]
    for rank in range(2):
        loaders[rank].topology = Topology(rank, 2)
    assert sorted(flat(rows)) == [*range(12)]
    assert [flat(take(batches)) for batches in iterators[:2]] == [
        [*range(12 + rank, 40, 2)] for rank in range(2)
    ]


def test_so_they_do_with_an_exact_tail_from_the_states_of_all_ranks():
    loaders = loaders_of(3, streams.Plain(30), batch_size=2, tail="exact")
    for loader in loaders:
        take(loader, 2)
    states = [loader.state_dict() for loader in loaders]
    first, second = loaders_of(2, streams.Plain(30), batch_size=4, tail="exact")
    first.load_state_dict(states)
    assert take(first) == [[12, 14, 16, 18], [20, 22, 24, 26], [28]]
    with pytest.raises(StateError, match="does not show them all at one place"):
        second.load_state_dict(states[1])


def test_a_skip_that_other_ranks_have_asked_for_is_made_at_their_size():
    saved = DataLoader(streams.Plain(19), 3)
    saved.skip(3)
    saved.batch_size = 5
    saved.skip(5)
    loaders = loaders_of(2, streams.Plain(19), batch_size=2)
    for loader in loaders:
        loader.load_state_dict(through_json(saved.state_dict()))
    assert global_steps(loaders) == in_turn([range(8, 19)], [4] * 3)


def _own_streams(rank):
    warnings.simplefilter("error", DataWarning)
    ending.GRACE = ending.PATIENCE = 20
    found = []
    for seed in range(3):
        sizes = [4, *schedule(seed)]
        for lengths, arguments in (
            ((30, 30), {}),
            ((14, 45), {"tail": "pad"}),
            ((37, 45), {"drop_last": True}),
            ((20, 33), {"tail": "exact"}),
        ):
            loader = own_part(streams.Continues, lengths, rank, **arguments)
            seen = ramp(loader, sizes, 1, 0, states := [])
            dist.barrier()
            for cut in range(1, min(len(in_turn([range(n)], sizes)) for n in lengths) - 1):
                resumed = own_part(streams.Continues, lengths, rank, **arguments)
                resumed.load_state_dict(states[cut - 1])
                assert ramp(resumed, sizes, 1, cut) == seen[cut:], (arguments, cut)
            for cut in range(1, len(seen)) if arguments.get("tail") == "pad" else ():
                resumed = own_part(streams.Continues, lengths, rank, **arguments)
                resumed.load_state_dict(states[cut - 1])
                assert ramp(resumed, sizes, 1, cut) == seen[cut:], cut
            real = [batch for _, batch, *_, padding in seen if not padding]
            own = in_turn([range(100 * rank, 100 * rank + lengths[rank])], sizes)
            if "drop_last" in arguments:
                own = own[: len(in_turn([range(37)], sizes, True))]
            assert real == own
            assert all(
                len(batch) <= size for (_, batch, *_), size in zip(seen, sizes, strict=False)
            )
            found.append(None if arguments.get("tail") == "exact" else len(seen))
    return found


def test_ranks_with_streams_of_their_own_end_together():
    first, second = run_ranks(2, _own_streams, timeout=60)
    assert first == second


def test_a_change_that_cannot_be_exact_raises_and_changes_nothing():
    def make(size=2):
        ranks = Topology(0, 2)
        return DataLoader(streams.Plain(24), size, num_workers=2, topology=ranks, tail="exact")

    loader = make()
    seen = take(batches := iter(loader), 2)
    with pytest.raises(ValueError, match='tail="exact" and several workers'):
        loader.batch_size = 3
    with pytest.raises(StateError, match='tail="exact" and several workers'):
        make(3).load_state_dict(loader.state_dict())
    with pytest.raises(StateError, match=r"on 2 ranks with tail.*ShardedStream"):
        loader.topology = Topology(0, 3)
    assert loader.batch_size == 2 and seen + take(batches) == take(make())
    loader.batch_size = 3
    assert take(loader) == take(make(3))
