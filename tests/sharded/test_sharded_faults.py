"""Sharded streams with workers, errors, and data that has changed."""

import os
import signal
import time
from functools import partial
from itertools import islice

import pytest
import torch

from seekloader import DataLoader, ShardedStream, StateError
from seekloader.sharded import windows
from seekloader.workers import pool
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
from tests.support.states import fields

SIZES = [17, 0, 30, 9, 22, 14, 1, 25]


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 1},
        {"num_workers": 3, "persistent_workers": True, "in_order": False},
        {"num_workers": 2, "prefetch_factor": 1, "pin_memory": True},
    ],
)
@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_workers_change_neither_batches_nor_noise_and_read_each_shard_once(tmp_path, options):
    read = Logged(count_up, tmp_path / "read")
    make = partial(stream_of, SIZES, read, lanes=4, window=4, transform=noisy)
    loader, plain = loader_of(make(), 5, **options), loader_of(make(), 5)
    for _ in range(2):
        batches = [list(map(tuple, batch)) for batch in loader]
        assert sorted(read.calls()) == [*range(len(SIZES))]
        assert batches == list(plain)
        read.calls()


def test_spawned_workers_and_tensors():
    stream = stream_of(SIZES, transform=torch.tensor)
    loader = DataLoader(stream, 8, num_workers=1, multiprocessing_context="spawn")
    assert torch.cat(list(loader)).sort().values.tolist() == samples_of(SIZES)


def test_samples_come_from_workers_as_they_were_made():
    def make(n):
        ragged, turned = torch.arange(n % 3), torch.full((2, 3), n).T
        return {"pair": (torch.tensor(n), f"{n}"), "ragged": ragged, "turned": turned, "none": ()}

    stream = stream_of([9, 7], transform=lambda n: make(n) if n != 5 else [n], lanes=2)
    there, here = (flat(loader_of(stream, 6, num_workers=workers)) for workers in (1, 0))
    assert repr(there) == repr(here) and len(here) == 16
    assert {row["turned"].stride() for row in there if type(row) is dict} == {(1, 3)}


def test_torchs_own_loader_gets_each_sample_once():
    loader = torch.utils.data.DataLoader(stream_of(SIZES), None, num_workers=2)
    assert sorted(loader) == sorted(DataLoader(stream_of(SIZES), None)) == samples_of(SIZES)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("mix", [False, True])
def test_in_torchs_own_loader_each_pass_draws_its_seed(options, mix):
    def passes(seed):
        stream = ShardedStream.mix([stream_of(SIZES)] * 2, [1, 2]) if mix else stream_of(SIZES)
        loader = torch.utils.data.DataLoader(stream, None, **options)
        torch.manual_seed(seed)
        return [tuple(islice(loader, 200)) for _ in range(2)]

    first = passes(0)
    assert passes(0) == first and len({*first, *passes(1)}) == 4
    assert mix or all(sorted(rows) == samples_of(SIZES) for rows in first)


def test_torchs_workers_share_the_shards_of_an_endless_stream_evenly():
    loader = torch.utils.data.DataLoader(stream_of([2] * 3, endless=True), None, num_workers=2)
    assert sorted(islice(loader, 12)) == sorted(samples_of([2] * 3) * 2)


def test_an_idle_worker_reads_one_window_ahead(tmp_path):
    read = Logged(count_up, tmp_path / "read")
    batches = iter(loader_of(stream_of([100] * 9, read, shuffle=False), num_workers=1))
    next(batches)
    opened, deadline = [], time.monotonic() + 60
    while len(opened) < 2 and time.monotonic() < deadline:
        time.sleep(0.05)
        opened = read.path.read_text().split()
    next(batches), time.sleep(0.2)
    assert read.calls() == [0, 1]


@pytest.mark.parametrize("endless", [False, True])
def test_slow_windows_send_steps_in_groups_and_change_nothing(monkeypatch, tmp_path, endless):
    monkeypatch.setattr(windows, "_SLOW", 0)
    transform = Logged(fails, tmp_path / "transform")
    make = partial(stream_of, [90, 0, 200, 150, 30], transform=transform, lanes=3, endless=endless)
    loader, seen = loader_of(make(), 3, num_workers=2, max_errors=9), []
    batches = iter(loader)
    while len(transform.path.read_text().split()) < 3 * len(seen) + 40:  # more than is prefetched
        seen.append(next(batches))
        time.sleep(0.02 * (len(seen) < 100))
    seen += islice(batches, 150 - len(seen))
    resumed = loader_of(make(), 3, max_errors=9)
    resumed.load_state_dict(loader.state_dict())
    assert seen + real_rows(resumed, 50) == real_rows(loader_of(make(), 3, max_errors=9), 200)


def test_large_samples_are_not_fetched_far_ahead(monkeypatch, tmp_path):
    monkeypatch.setattr(windows, "_SLOW", 0)
    monkeypatch.setattr(pool, "EXTRA_BYTES", 2**20)
    transform = Logged(lambda _: bytes(2**18), tmp_path / "transform")
    real_rows(loader_of(stream_of([900], transform=transform), 2, num_workers=1), 20)
    assert len(transform.calls()) <= 2 * (20 + 3)


@pytest.mark.parametrize("where", ["read", "transform"])
def test_a_killed_worker_is_replaced(tmp_path, where):
    def die_once(sample):
        if sample == 4015 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return sample

    read = count_up if where == "transform" else lambda shard: map(die_once, count_up(shard))
    make = partial(stream_of, SIZES, read, transform=die_once, lanes=2, window=4)
    with pytest.warns(UserWarning, match="is replaced"):
        batches = list(loader_of(make(), 4, num_workers=2))
    assert batches == list(loader_of(make(), 4))


def kills(sample):
    if sample == 2013:
        os.kill(os.getpid(), signal.SIGKILL)
    return sample


@pytest.mark.filterwarnings("ignore:.*is replaced")
@pytest.mark.parametrize(
    ("options", "lost"),
    [
        ({"read": lambda shard: map(kills, count_up(shard))}, range(2013, 2030)),
        ({"read": lambda shard: [*map(kills, count_up(shard))]}, range(2000, 2030)),
        ({"transform": kills}, [2013]),
    ],
)
def test_what_kills_its_worker_is_passed_over_or_named(options, lost, caplog):
    stream = stream_of(SIZES, window=4, **options)
    assert sorted(flat(loader_of(stream, 16, num_workers=2, max_errors=1))) == without(lost)
    assert "shard '(2, 30)'" in caplog.text
    with pytest.raises(RuntimeError, match=r"has died.*max_errors.*shard '\(2, 30\)'"):
        list(loader_of(stream, 16, num_workers=1, concurrency=2))


def test_a_shard_that_kills_does_not_cost_a_worker_at_each_step_before_it_is_due(monkeypatch):
    monkeypatch.setattr(windows, "_SLOW", 60)  # Each step under way may cost three.
    stream = stream_of([0, 200, 30], lambda shard: map(kills, count_up(shard)), shuffle=False)
    loader, seen = loader_of(stream, 2, num_workers=1, max_errors=1), []
    with pytest.warns(UserWarning, match="is replaced") as deaths:
        for batch in loader:
            seen += batch
            time.sleep(0.005)
    assert seen == [*range(1000, 1200), *range(2000, 2013)] and len(deaths) < 25


def breaks(shard):
    for sample in count_up(shard):
        if sample in (2013, 5000):
            raise OSError("bad block")
        yield sample


def fails(sample):
    return sample // (sample not in (3, 4010))


def without(*lost):
    return sorted(set(samples_of(SIZES)).difference(*lost))


@pytest.mark.parametrize("workers", [0, 2])
def test_max_errors_passes_over_samples_and_the_rest_of_shards(workers, caplog):
    stream = stream_of(SIZES, breaks, transform=fails, window=4)
    loader = loader_of(stream, 4, num_workers=workers, max_errors=4)
    for _ in range(2):
        caplog.clear()
        assert sorted(flat(loader)) == without([3, 4010], range(2013, 2030), range(5000, 5014))
        assert len(caplog.records) == 4
    assert "the rest of shard '(2, 30)'" in caplog.text and "OSError: bad block" in caplog.text
    assert "sample 10 of shard '(4, 22)'" in caplog.text
    with pytest.raises((OSError, ZeroDivisionError), match="max_errors=3"):
        list(loader_of(stream, 4, num_workers=workers, max_errors=3))


@pytest.mark.parametrize("cut", [2, 9, 14])
def test_errors_keep_ranks_in_step_over_a_resume(cut):
    make = partial(stream_of, SIZES, breaks, transform=fails, window=4, lanes=4)
    first = simulate(make, 2, 1, cut, max_errors=4)
    rest = simulate(make, 3, 2, None, first.states, max_errors=4)
    assert len({len(batches) for batches in rest.batches}) == 1
    expected = without([3, 4010], range(2013, 2030), range(5000, 5014))
    assert sorted(flat(first.steps + rest.steps)) == expected


@pytest.mark.parametrize("endless", [False, True])
def test_errors_that_were_passed_over_count_once_after_a_resume(endless):
    def make():
        stream = stream_of(SIZES, breaks, transform=fails, shuffle=False, endless=endless)
        return loader_of(stream, 4, max_errors=2)

    real_rows(loader := make(), 6)  # It has passed over sample 3, and the rest of shard 2.
    (resumed := make()).load_state_dict(loader.state_dict())
    assert len(real_rows(resumed, 3)) == 3
    (again := make()).load_state_dict(resumed.state_dict())
    with pytest.raises((OSError, ZeroDivisionError), match="max_errors=2"):
        real_rows(again, 20)
    again.set_epoch(1)
    assert "passed" not in fields(again.state_dict())["ranks"][0]


def past_errors(loader):
    batches, rows, errors = iter(loader), [], 0
    while errors < 20:
        try:
            batch = next(batches)
        except StopIteration:
            break
        except Exception:
            errors += 1
            continue
        rows.append(batch[: len(batch) - loader.last_batch.padding])
    return rows, errors


@pytest.mark.parametrize(("workers", "max_errors"), [(0, 0), (2, 0), (0, 1)])
def test_an_iterator_that_raised_moves_past_what_failed(workers, max_errors):
    stream = stream_of(SIZES, breaks, transform=fails, window=4, lanes=2)
    loader = loader_of(stream, 4, num_workers=workers, max_errors=max_errors)
    for _ in range(2):
        rows, errors = past_errors(loader)
        assert sorted(flat(rows)) == without([3, 4010], range(2013, 2030), range(5000, 5014))
        assert errors == 4 - max_errors


@pytest.mark.filterwarnings("ignore:There is no process group")
def test_a_rank_that_moves_past_a_sample_stays_in_step():
    make = partial(stream_of, SIZES, transform=fails, lanes=2)
    first, second = (past_errors(loader_of(make(), 1, rank, 2))[0] for rank in range(2))
    assert len(first) == len(second) and sorted(flat(first + second)) == without([3, 4010])


def test_an_iterator_moves_past_batches_that_cannot_be_collated():
    def collate(samples):
        return [sample // (sample not in (5, 9, 17)) for sample in samples]

    loader = loader_of(stream_of([18], shuffle=False), 4, collate_fn=collate)
    assert past_errors(loader) == ([[0, 1, 2, 3], [12, 13, 14, 15]], 3) and loader.epoch == 1


def test_a_state_saved_at_an_error_still_holds_the_failed_batch():
    batches = iter(loader := loader_of(stream_of([8], transform=fails, shuffle=False), 2))
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    (repaired := loader_of(stream_of([8], shuffle=False), 2)).load_state_dict(loader.state_dict())
    assert next(batches) == [2] and flat(repaired) == [2, 3, 4, 5, 6, 7]


def test_an_error_that_went_away_excuses_no_later_one():
    failures = [OSError("once")]

    def flaky(sample):
        if failures:
            raise failures.pop()
        return fails(sample)

    assert past_errors(loader_of(stream_of([6], transform=flaky, shuffle=False), 2)) == (
        [[0, 1], [2], [4, 5]],
        2,
    )


def test_a_shard_that_broke_ends_there_after_a_resume_even_if_repaired():
    loader = loader_of(stream_of([0, 0, 30], breaks), 5, max_errors=1)
    seen = flat(real_rows(loader, 2))
    resumed = loader_of(stream_of([0, 0, 30]), 5)
    resumed.load_state_dict(loader.state_dict())
    assert sorted(seen + flat(resumed)) == [*range(2000, 2013)]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_names_its_shard_and_loses_nothing(tmp_path, workers):
    def read(shard):
        return count_up(shard) if (tmp_path / "repaired").exists() else breaks(shard)

    stream = stream_of(SIZES[:5], read, window=4, shuffle=False)
    loader, seen = loader_of(stream, 4, num_workers=workers), []
    with pytest.raises(OSError, match=r"bad block.*shard '\(2, 30\)', after 13 samples"):
        for batch in loader:
            seen += batch
    (tmp_path / "repaired").touch()
    assert seen and sorted(seen + flat(loader)) == samples_of(SIZES[:5])


def test_nothing_but_broken_shards_is_not_an_empty_epoch():
    stream = ShardedStream(["a", "b", "c"], open)
    with pytest.raises(FileNotFoundError, match="max_errors=2"):
        list(loader_of(stream, max_errors=2))
    with pytest.raises(TypeError, match="read must yield samples, but returned a dict"):
        list(loader_of(ShardedStream([1], lambda n: {"x": n})))


def lines_of(path):
    return path.read_text().split()


@pytest.fixture
def saved(tmp_path):
    paths = [tmp_path / "data" / f"{n}.txt" for n in range(6)]
    paths[0].parent.mkdir()
    for n, path in enumerate(paths):
        path.write_text(" ".join(f"{n}-{row:02}" for row in range(20)))

    def resume(shards):
        loader = loader_of(ShardedStream(shards, lines_of, shuffle=False, window=8), 3)
        loader.load_state_dict(state)
        return loader

    loader = loader_of(ShardedStream(paths, lines_of, shuffle=False, window=8), 3)
    real_rows(loader, 10)
    state = loader.state_dict()
    return paths, resume


@pytest.mark.parametrize(
    "change",
    [lambda text: text.replace("1-05", "1-xx"), lambda text: text + " more", lambda text: text[:9]],
)
def test_a_changed_shard_is_refused_by_name(saved, change):
    paths, resume = saved
    paths[1].write_text(change(paths[1].read_text()))
    loader = resume(paths)
    with pytest.raises(StateError, match=r"1\.txt' does not give the samples"):
        next(iter(loader))
    loader.seek(loader.epoch, loader.position)
    assert flat(loader)[-1] == "5-19"


def test_another_list_of_shards_is_refused_by_name_and_a_moved_one_is_not(saved, tmp_path):
    paths, resume = saved
    for shards, words in [
        ([*paths[:3], paths[3].with_name("new.txt"), *paths[4:]], r"shard 3, '.*new\.txt'"),
        (paths[::-1], r"shard 0, '.*5\.txt'"),
        (paths[:4], r"had 6 and has 4, and those after '.*3\.txt' are missing"),
    ]:
        with pytest.raises(StateError, match=f"another list of shards.*{words}"):
            resume(shards)
    moved = paths[0].parent.rename(tmp_path / "moved")
    assert next(iter(resume(sorted(moved.iterdir())))) == ["1-10", "1-11", "1-12"]


@pytest.mark.parametrize("other", [{"window": 5}, {"shuffle": False}, {"endless": True}])
def test_other_settings_are_refused(other):
    state = loader_of(stream_of(SIZES)).state_dict()
    with pytest.raises(StateError, match=next(iter(other))):
        loader_of(stream_of(SIZES, **other)).load_state_dict(state)
    with pytest.raises(StateError, match="'sharded' order"):
        DataLoader(range(5)).load_state_dict(state)


def test_arguments_are_checked():
    for shards in ("data/*.txt", {"a", "b"}, {"train": []}, 5):
        with pytest.raises(TypeError, match="sequence with a fixed order"):
            ShardedStream(shards, open)
    with pytest.raises(ValueError, match="shards is empty"):
        ShardedStream([], open)
    with pytest.raises(TypeError, match="needs read"):
        ShardedStream(["a"])
    with pytest.raises(ValueError, match="lanes must be at least 1"):
        ShardedStream(["a"], open, lanes=0)
    with pytest.raises(ValueError, match=r"always splits.*Topology\(0, 1\)"):
        next(iter(loader_of(stream_of(SIZES, endless=True), ranks=2, shard=False)))
    with pytest.raises(TypeError, match="no length"):
        len(loader_of(stream_of(SIZES)))


def test_a_rank_without_a_sample_pads_with_one_whose_transform_does_not_fail():
    make = partial(stream_of, [3], transform=lambda row: row // (row == 2), lanes=1, shuffle=False)
    assert simulate(make, 2, 3, max_errors=2).steps == [[2]]
