"""Sharded streams on other ranks, appended, excluded and open rows, through `save_state`."""

from itertools import islice

import pytest
from accelerate import Accelerator

from seekloader import DataLoader, StateError
from tests.integrations.hf_support import Scenarios, launch
from tests.orders.test_extension import Shuffle
from tests.support.data import Rows, flat, take
from tests.support.shards import samples_of, stream_of

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")

on_two = Scenarios(2)
SIZES = [6] * 12


def prepared(loader, folder=None):
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(loader)
    if folder is not None:
        accelerator.load_state(folder)
    return accelerator, loader


def steps(accelerator, batches, count=None):
    return [accelerator.gather_for_metrics(batch).tolist() for batch in islice(batches, count)]


def test_a_sharded_stream_resumes_on_other_ranks_with_no_replay(tmp_path):
    def run(world_size, load, count):
        loader = DataLoader(stream_of(SIZES, lanes=6, window=4), 6 // world_size, seed=0)
        accelerator, _ = prepared(loader, tmp_path if load else None)
        found = steps(accelerator, iter(loader), count)
        accelerator.save_state(tmp_path)
        return found

    whole = launch(1, run, 1, False, None)[0]
    assert sorted(flat(whole)) == samples_of(SIZES)
    chain = [(2, False, 3), (3, True, 3), (3, True, 2), (1, True, 2), (2, True, None)]
    assert flat(launch(link[0], run, *link)[0] for link in chain) == whole


def test_an_order_is_split_and_resumed_on_other_ranks(tmp_path):
    def run(world_size, load, count):
        loader = DataLoader(Rows(40), 6 // world_size, sampler=Shuffle(40), seed=0)
        accelerator, _ = prepared(loader, tmp_path if load else None)
        found = steps(accelerator, iter(loader), count)
        accelerator.save_state(tmp_path)
        return found

    whole = take(DataLoader(Rows(40), 6, sampler=Shuffle(40), seed=0))
    found = flat(launch(link[0], run, *link)[0] for link in [(2, False, 3), (3, True, None)])
    assert [*map(sorted, found)] == [*map(sorted, whole)]


@on_two
def test_a_run_goes_on_over_appended_rows_less_those_excluded(tmp_path):
    accelerator, loader = prepared(DataLoader(Rows(24), 2, shuffle=True))
    seen = flat(steps(accelerator, batches := iter(loader), 2))
    bad = [row for row in range(24) if row not in seen][:3]
    loader.exclude(bad)
    seen += flat(steps(accelerator, batches, 1))
    accelerator.save_state(tmp_path)
    accelerator.wait_for_everyone()

    with pytest.raises(StateError, match="appended=True"):
        prepared(DataLoader(Rows(30), 2, shuffle=True), tmp_path)
    accelerator, loader = prepared(DataLoader(Rows(30), 2, shuffle=True, appended=True), tmp_path)
    kept = [row for row in range(30) if row not in bad]
    assert sorted(seen + flat(steps(accelerator, loader))) == kept
    assert loader.end_of_dataloader
    assert sorted(flat(steps(accelerator, loader))) == kept


def test_ranks_that_commit_different_rows_resume_on_any_number(tmp_path):
    def first():
        accelerator, loader = prepared(DataLoader(Rows(12), 2, auto_commit=False))
        rank, batches = accelerator.process_index, list(islice(loader, 2))
        loader.commit(rank, [rank])
        accelerator.save_state(tmp_path)
        return batches[rank][rank].item()

    def rest():
        return flat(steps(*prepared(DataLoader(Rows(12), 2, auto_commit=False), tmp_path)))

    done = launch(2, first)
    for world_size in (1, 2):
        assert sorted(done + launch(world_size, rest)[0]) == list(range(12))


@on_two
def test_the_batch_size_may_change_in_mid_epoch():
    accelerator, loader = prepared(DataLoader(Rows(21), 4))
    skipping = accelerator.skip_first_batches(loader, 1)
    seen = steps(accelerator, batches := iter(skipping), 1)
    skipping.batch_size = 1
    assert loader.total_batch_size == 2
    seen += steps(accelerator, batches)
    assert seen == [list(range(8, 16)), [16, 17], [18, 19], [20]]
    assert (loader.end_of_dataloader, loader.remainder) == (True, 1)
