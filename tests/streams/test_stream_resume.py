"""Cut a stream anywhere, in any pass, and compare with an unbroken run."""

import logging
import multiprocessing
import os
import random
import signal
import time
import warnings
from functools import partial

import pytest
import torch
from torch.utils import data

from seekloader import DataLoader, StateError, describe
from seekloader.streams import resuming
from tests.support import streams
from tests.support.data import flat, take, through_json
from tests.support.ranks import run_apart
from tests.support.streams import check_resumes, rows_of, run

EXACT = [
    *(streams.Plain, streams.Noisy, streams.ByEpoch, streams.CountsPasses, streams.OwnGenerator),
    *(streams.Continues, streams.ContinuesNoisily, streams.Lags, streams.NeverResets),
    *(streams.Restarts, streams.Sticky, streams.Heavy, streams.OwnIterator),
    streams.StatefulIterator,
]
INEXACT = [streams.Buffered, streams.ShufflesFirst]
replays = pytest.mark.filterwarnings("ignore:The saved state of .* so it is replayed")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stream", [*EXACT, *(pytest.param(s, marks=replays) for s in INEXACT)])
@pytest.mark.parametrize(("size", "batch_size"), [(22, 4), (12, 4), (7, 1), (3, 4)])
def test_every_cut_of_three_passes(stream, size, batch_size):
    with warnings.catch_warnings():
        if stream in INEXACT:
            warnings.simplefilter("ignore")
        seen = check_resumes(lambda: DataLoader(stream(size), batch_size))
    assert [sorted(rows_of(seen, epoch)) for epoch in range(3)] == [list(range(size))] * 3


@replays
@pytest.mark.parametrize(
    ("stream", "persistent"),
    [
        *((s, False) for s in (streams.Noisy, streams.Lags, streams.StatefulIterator)),
        *((s, True) for s in (streams.Restarts, streams.ByEpoch, streams.CountsPasses)),
        (streams.Buffered, True),
    ],
)
def test_with_workers(stream, persistent):
    def make():
        return DataLoader(stream(25), 4, num_workers=2, persistent_workers=persistent)

    seen = check_resumes(make, 2, lambda steps: [0, 5, 6, 9])
    assert [sorted(rows_of(seen, epoch)) for epoch in range(2)] == [list(range(25))] * 2


@pytest.mark.parametrize("drop_last", [False, True])
def test_uneven_workers_come_in_torchs_order(drop_last):
    arguments = {"batch_size": 2, "num_workers": 3, "drop_last": drop_last}
    seen = check_resumes(lambda: DataLoader(streams.Lopsided(12), **arguments), 1, lambda n: [0, 2])
    assert [step[0] for step in seen] == take(data.DataLoader(streams.Lopsided(12), **arguments))
    assert seen[-1][-2:] == (1, 0)


@pytest.mark.parametrize("stream", [streams.Noisy, streams.ContinuesNoisily])
@pytest.mark.parametrize(
    "arguments", [{"rng": "sample"}, {"batch_size": None}, {"drop_last": True}]
)
def test_other_arguments(stream, arguments):
    check_resumes(lambda: DataLoader(stream(10), **{"batch_size": 3, **arguments}), 2)


@pytest.mark.parametrize("stream", [streams.Plain, streams.Continues])
def test_an_endless_stream_without_seeding(stream):
    class Endless(stream):
        def __iter__(self):
            while True:
                yield from super().__iter__()

    loader = DataLoader(Endless(7), 3, rng=None)
    loader.load_state_dict(cut(DataLoader(Endless(7), 3, rng=None), 5))
    assert flat(take(loader, 4)) == [row % 7 for row in range(15, 27)]


def test_noise_in_collate_is_resumed_and_the_loops_generators_are_left_alone():
    def make():
        def collate(rows):
            return torch.stack(rows) + torch.rand(1)

        return DataLoader(streams.Noisy(10), 3, collate_fn=collate, seed=0)

    before = (random.getstate(), torch.get_rng_state().tolist())
    seen = check_resumes(make, 2)
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
    assert len({row[1] for step in seen for row in step[0]}) == 20


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stream", [streams.Plain, streams.Continues])
def test_a_transform_is_seeded_like_the_stream(stream, workers):
    def make():
        return DataLoader(stream(14), 3, num_workers=workers, transform=streams.noisy)

    seen = check_resumes(make, 2, lambda steps: [1, 7])
    assert sorted(rows_of(seen, 1)) == list(range(14))
    assert len({row[1] for step in seen for row in step[0]}) == 28


class ShuffledByWorker(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        rows = range(30) if info is None else range(info.id, 30, info.num_workers)
        return iter(random.Random((info and info.seed) or 0).sample(rows, len(rows)))


@pytest.mark.parametrize("checks", [True, False])
@pytest.mark.parametrize("workers", [(0, 1, 0), (0, 2, 1), (1, 0, 0), (1, 0, 2)])
def test_an_epoch_sees_the_workers_that_began_it_even_if_there_were_none(workers, checks):
    def make(count):
        return DataLoader(ShuffledByWorker(), 4, num_workers=count, seed=0, checks=checks)

    seen, state = [], None
    for count in workers:
        loader = make(count)
        if state is not None:
            loader.load_state_dict(state)
        batches = iter(loader)
        seen += take(batches, 2)
        state = through_json(loader.state_dict())
    assert seen + take(batches) == take(make(workers[0]))

    unbroken = make(workers[-1])
    unbroken.set_epoch(1)
    assert take(loader) == take(unbroken)


@pytest.mark.parametrize("workers", [(1, 0), (2, 0), (2, 2), (2, -2), (-2, 2), (-1, 1)])
def test_an_epoch_keeps_its_workers_seeds_whether_or_not_they_persist(workers):
    def make(count):  # Below 0, they do not persist.
        options = {"num_workers": abs(count), "persistent_workers": count > 0}
        return DataLoader(ShuffledByWorker(), 4, seed=0, **options)

    first, second, unbroken = map(make, (*workers, workers[1]))
    take(first)
    take(batches := iter(first), 2)
    second.load_state_dict(through_json(first.state_dict()))
    assert take(second) == take(batches)
    unbroken.set_epoch(2)
    assert take(second) == take(unbroken)


@pytest.mark.parametrize("stream", [streams.CountsPasses, streams.Continues, streams.Restarts])
@pytest.mark.parametrize("workers", [(0, 1), (1, 0)])
def test_what_a_stream_keeps_passes_between_one_persistent_worker_and_none(stream, workers):
    first, second = (
        DataLoader(stream(14), 3, num_workers=n, persistent_workers=n > 0, seed=0) for n in workers
    )
    take(first)
    take(batches := iter(first), 2)
    second.load_state_dict(through_json(first.state_dict()))
    assert [take(second) for _ in range(3)] == [take(batches), take(first), take(first)]


@pytest.mark.parametrize("is_used", [False, True])
def test_a_resume_that_takes_several_trials_leaves_no_state_to_the_next_epoch(is_used):
    class StartsOver(data.IterableDataset):
        done = 0

        def __iter__(self):
            info = data.get_worker_info()
            rows = range(14) if info is None else range(info.id, 14, info.num_workers)
            while self.done < len(rows):
                self.done += 1
                yield rows[self.done - 1]
            self.done = 0

        def state_dict(self):
            return {"done": self.done}

        def load_state_dict(self, state):
            self.done = state["done"]

    options = {"transform": lambda row: row + random.random() / 2, "seed": 0}
    first, second = (DataLoader(StartsOver(), 3, **options) for _ in range(2))
    take(batches := iter(first), 1)
    if is_used:
        take(_ := iter(second), 2)
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == len(list(batches)) == 4
    third = DataLoader(StartsOver(), 3, num_workers=2, **options)
    third.load_state_dict(second.state_dict())
    assert sorted(int(row) for batch in third for row in batch) == list(range(14))


class Files(data.IterableDataset):
    files = tuple(range(8))

    def __iter__(self):
        return (100 * file + row for file in self.files for row in range(30))


def take_files(count, worker):
    info = data.get_worker_info()
    info.dataset.files = info.dataset.files[worker :: count or info.num_workers]


@pytest.mark.parametrize("workers", [(0, 2), (2, 4), (4, 2), (2, 0), (2, 2)])
@pytest.mark.parametrize("asks", [True, False])
def test_worker_init_fn_cannot_split_a_resumed_epoch_by_the_new_count(workers, asks):
    first, second = (
        DataLoader(
            Files(), 2, num_workers=n, worker_init_fn=partial(take_files, 0 if asks else max(n, 1))
        )
        for n in workers
    )
    take(batches := iter(first), 4)
    second.load_state_dict(through_json(first.state_dict()))
    if asks or workers[0] == workers[1]:
        assert take(second) == take(batches)
        assert sorted(flat(take(second))) == list(Files())
    else:
        seen = []  # A worker whose slice is the whole list cannot tell, but its neighbour does.
        with pytest.raises(StateError, match=f"`files`.*resume with num_workers={workers[0]}"):
            seen.extend(batch.tolist() for batch in second)
        assert seen == take(batches, int(not workers[1]))


def test_a_transform_sees_each_row_as_it_is_read_and_cannot_end_the_stream():
    class Reuses(data.IterableDataset):
        def __iter__(self):
            return map(torch.zeros(()).fill_, range(4))

    assert take(DataLoader(Reuses(), 2, transform=torch.clone)) == [[0, 1], [2, 3]]
    with pytest.raises(RuntimeError, match="transform raised StopIteration"):
        take(DataLoader(Reuses(), 2, transform=lambda row: next(iter(()))))


class MakesItsGenerator:
    generator = None

    def __call__(self, rows):
        self.generator = self.generator or torch.Generator().manual_seed(1)
        return torch.tensor(rows) + torch.rand((), generator=self.generator) + torch.rand(())


@pytest.mark.parametrize("arguments", [{}, {"rng": "sample"}, {"num_workers": 2}])
def test_a_generator_that_a_collator_makes_at_its_first_call_is_seeded(arguments):
    def make():
        return DataLoader(streams.Continues(8), 2, collate_fn=MakesItsGenerator(), **arguments)

    seen = check_resumes(make, 2, lambda steps: [1, 5])
    assert len({step[0][0] for step in seen}) == 8


def cut(loader, steps):
    take(loader, steps)
    return through_json(loader.state_dict())


@pytest.mark.parametrize("stream", [streams.Continues, streams.Lags, streams.Heavy])
def test_a_stateful_stream_reads_no_more_for_a_later_place(stream):
    class Counted(stream):
        def make(self, row):
            reads.append(row)
            return row

    counts = []
    for steps in (6, 600):
        reads = []
        state = cut(DataLoader(Counted(4000), 4), steps)
        loader, reads = DataLoader(Counted(4000), 4), []
        loader.load_state_dict(state)
        assert reads == []
        assert take(loader, 1) == [list(range(steps * 4, steps * 4 + 4))]
        assert describe(loader).resume == "stream-state"
        counts.append(len(reads))
    assert counts[0] == counts[1] < 20


def test_a_replay_does_not_collate_and_logs_its_progress(monkeypatch, caplog):
    monkeypatch.setattr(resuming, "_FIRST_REPORT", 0)
    collated = []
    loader = DataLoader(
        streams.Plain(100), 4, collate_fn=lambda rows: collated.append(rows) or rows
    )
    loader.load_state_dict(cut(DataLoader(streams.Plain(100), 4), 20))
    with caplog.at_level(logging.WARNING, "seekloader"):
        assert flat(loader) == flat(collated) == list(range(80, 100))
    assert "Resuming Plain by replay: 1 of 20 batches" in caplog.text


def test_an_inexact_state_is_reported():
    loader = DataLoader(streams.Buffered(40), 4)
    loader.load_state_dict(cut(DataLoader(streams.Buffered(40), 4), 3))
    with pytest.warns(UserWarning, match="so it is replayed"):
        take(loader, 1)
    assert describe(loader).resume == "stream-replay"
    assert "so it is replayed" in describe(loader).problems[0]


class Unseeded(streams.Plain):
    def __iter__(self):
        return iter(streams.shuffled(self.rows(), None))


@replays
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("saved", "other"),
    [
        (Unseeded(400), Unseeded(400)),
        (streams.Plain(40), streams.Plain(8)),
        (streams.Continues(40), streams.Continues(40, first=1)),
    ],
)
def test_other_data_is_refused_and_can_be_resumed_on_purpose(saved, other, workers):
    state = cut(DataLoader(saved, 4, num_workers=workers), 3)
    loader = DataLoader(other, 4, num_workers=workers)
    loader.load_state_dict(state)
    with pytest.raises(StateError, match=r"does not give the samples.*seek"):
        take(loader, 1)
    assert loader.state_dict() == state
    loader.seek(loader.epoch, loader.position)
    assert len(flat(take(loader))) == max(other.size - 12, 0)


@pytest.mark.parametrize("stream", [streams.Plain, streams.Continues, streams.Lags])
def test_unseeded_float_noise_warns_and_keeps_the_rows(stream):
    class Augmented(stream):
        def __iter__(self):
            return ({"id": row, "x": random.SystemRandom().random()} for row in super().__iter__())

    first = DataLoader(Augmented(20), 4)
    list(zip(range(2), first, strict=False))
    loader = DataLoader(Augmented(20), 4)
    loader.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="other (values|floats)"):
        assert rows_of(run(loader, 1), 0) == list(range(8, 20))


@pytest.mark.parametrize("odd", [object(), lambda: None])
def test_a_state_that_cannot_be_saved_falls_back_to_replay(odd):
    class Odd(streams.Continues):
        def state_dict(self):
            return {"done": self.done, "odd": odd}

    with pytest.warns(UserWarning, match="resumed by replay"):
        state = cut(DataLoader(Odd(20), 4), 2)
    loader = DataLoader(Odd(20), 4)
    loader.load_state_dict(state)
    with warnings.catch_warnings(action="ignore"):
        assert flat(take(loader)) == list(range(8, 20))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stream", [streams.Plain, streams.Continues])
def test_an_error_comes_in_its_turn_and_nothing_is_lost(stream, workers):
    broken = multiprocessing.Value("b", True)

    class Flaky(stream):
        def __iter__(self):
            for row in super().__iter__():
                if row == 17 and broken.value:
                    raise OSError("row 17")
                yield row

    expected = take(DataLoader(stream(30), 4, num_workers=workers))
    before = set(multiprocessing.active_children())
    loader, seen = DataLoader(Flaky(30), 4, num_workers=workers), []
    with pytest.raises(OSError, match="row 17"):
        for batch in loader:
            seen.append(batch.tolist())
    assert 17 in expected[len(seen)]
    assert set(multiprocessing.active_children()) <= before
    broken.value = False
    assert seen + take(loader) == expected


class Slow(streams.Plain):
    def __iter__(self):
        for row in self.rows():
            time.sleep(0.02)
            yield row


def test_the_timeout_is_for_one_batch_and_not_for_a_whole_replay():
    loader = DataLoader(Slow(100), 2, num_workers=1, timeout=1.5)
    loader.load_state_dict(cut(DataLoader(streams.Plain(100), 2), 48))
    assert take(loader) == [[96, 97], [98, 99]]


def test_a_killed_worker_raises_and_the_state_goes_on():
    class Fatal(streams.Continues):
        def make(self, row):
            if row == 21:
                os.kill(os.getpid(), signal.SIGKILL)
            return row

    def crash():
        loader, seen = DataLoader(Fatal(30), 2, num_workers=2), []
        with pytest.raises(RuntimeError, match="DataLoader worker"):
            for batch in loader:
                seen.append(batch)
        return loader.state_dict()

    state = run_apart(crash)  # Torch raises from a signal handler, at any line.
    loader = DataLoader(streams.Continues(30), 2, num_workers=2)
    unbroken = take(loader)
    loader.load_state_dict(state)
    assert take(loader) == unbroken[state["step"] :]


def padded(row):
    return [1, *(100 * row + token for token in range(40)), *[0] * 471]


PADDED = {
    "list": padded,
    "tensor": lambda row: torch.eye(1000)[3 * row + 1],
    "image": lambda row: torch.zeros(2**16).index_fill(0, torch.tensor(row + 1), 1),
    "text": lambda row: f"a{chr(65 + row)}{' ' * 2000}",
}


@pytest.mark.parametrize("form", PADDED)
def test_rows_that_are_mostly_padding_are_told_apart(form):
    class Unseeded(streams.Plain):
        def __iter__(self):
            return map(PADDED[form], random.SystemRandom().sample(range(40), 40))

    class Late(streams.Lags):
        def make(self, row):
            return PADDED[form](row)

    def resumed(kind):
        loader, other = (DataLoader(kind(40), 4, collate_fn=repr) for _ in range(2))
        batches = iter(loader)
        next(batches), next(batches)
        other.load_state_dict(loader.state_dict())
        return list(other), list(batches)

    with pytest.raises(StateError, match="does not give the samples"):
        resumed(Unseeded)
    rest, expected = resumed(Late)
    assert rest == expected


@pytest.mark.parametrize("stream", [streams.Lags, streams.Continues])
@pytest.mark.parametrize(("length", "batch_size"), [(16, 4), (3, 4), (7, 1)])
def test_runs_of_equal_rows_resume_exactly(stream, length, batch_size):
    class Repeats(stream):
        def make(self, row):
            return row // length

    check_resumes(lambda: DataLoader(Repeats(32), batch_size), 1, range)
