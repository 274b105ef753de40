"""Shards that are sequences: shuffled whole, shared among lanes, and not read again at a resume."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from seekloader import DataLoader, ShardedStream, StateError
from tests.support.ranks import run_ranks
from tests.support.shards import Rows, flat, loader_of, real_rows, samples_of, simulate, stream_of

legs_ = st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(0, 5))


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, 25), min_size=1, max_size=6),
    st.none() | st.integers(1, 12),
    st.booleans(),
    st.lists(legs_, max_size=3),
    legs_,
)
def test_each_row_is_asked_for_once_over_any_chain_of_resumes(sizes, lanes, shuffle, legs, last):
    asked, state, seen = [], None, []
    make = partial(stream_of, sizes, partial(Rows, asked=asked), lanes=lanes, shuffle=shuffle)
    for ranks, size, steps in [*legs, (*last[:2], None)]:
        job = simulate(make, ranks, size, steps, state, tail="exact")
        seen, state = seen + flat(job.steps), json.loads(json.dumps(job.states))
        if all(one["epoch"] for one in state):
            break
    assert sorted(seen) == sorted(asked) == samples_of(sizes)


@pytest.mark.parametrize("lanes", [1, 3])
def test_a_huge_one_is_shuffled_whole_and_resumes_anywhere(lanes):
    asked = []
    make = partial(stream_of, [10**12], partial(Rows, asked=asked), lanes=lanes, endless=True)
    loader = loader_of(make(), 50)
    loader.skip(10**11)
    batches = iter(loader)
    seen = next(batches) + next(batches)
    (resumed := loader_of(make(), 50)).load_state_dict(loader.state_dict())
    assert next(iter(resumed)) == next(batches) and len(asked) == 200
    assert len({sample // 10**11 for sample in seen}) == 10


def test_without_shuffling_lanes_keep_its_order():
    assert flat(loader_of(stream_of([50], Rows, lanes=4, shuffle=False), 3)) == [*range(50)]


def test_outside_the_loader_it_comes_in_the_same_order():
    stream = stream_of([9, 2000, 14], Rows)
    torch.manual_seed(3)
    inside = flat(DataLoader(stream, 5, collate_fn=list))
    torch.manual_seed(3)
    assert list(stream) == inside


def rows_of(path, length=4):
    tokens = np.memmap(path, np.uint16, "r")
    return tokens[: len(tokens) // length * length].reshape(-1, length)


@pytest.fixture
def files(tmp_path):
    for number, size in enumerate([401, 1200, 82]):
        np.arange(2000 * number, 2000 * number + size, dtype=np.uint16).tofile(
            tmp_path / f"{number}.bin"
        )
    return sorted(tmp_path.iterdir())


def test_token_files_resume_on_other_real_ranks(files):
    def run(rank, state, steps):
        stream = ShardedStream(files, rows_of, transform=lambda row: row.astype(np.int64))
        loader = DataLoader(stream, 8, num_workers=2 * (state is None))
        if state is not None:
            loader.load_state_dict(state)
        rows = torch.cat(real_rows(loader, steps))
        return rows.flatten().tolist(), loader.gather_state()

    first, states = zip(*run_ranks(2, run, None, 9, timeout=50), strict=True)
    rest, _ = zip(*run_ranks(3, run, states[0], None, timeout=50), strict=True)
    assert sorted(flat(first + rest)) == [*range(400), *range(2000, 3200), *range(4000, 4080)]


def test_a_mapped_row_may_be_written_to(files):
    stream = ShardedStream(files[:1], rows_of, transform=lambda row: np.add(row, 1, out=row))
    assert sorted(np.concatenate(flat(loader_of(stream))).tolist()) == [*range(1, 401)]


@pytest.mark.parametrize("arange", [np.arange, torch.arange])
def test_a_transform_cannot_change_the_array_that_it_gets_rows_of(arange):
    def negate(row):
        row *= -1
        return int(row[0])

    rows = arange(1, 21).reshape(-1, 1)
    stream = ShardedStream([0], lambda _: rows, transform=negate)
    assert sorted(flat(loader_of(stream))) == sorted(flat(loader_of(stream))) == [*range(-20, 0)]


def test_read_may_fill_one_list_again_for_each_shard():
    rows = []

    def read(shard):
        rows[:] = Rows(shard)
        return rows

    assert sorted(flat(loader_of(stream_of([9, 5, 7], read)))) == samples_of([9, 5, 7])


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_an_array_that_read_fills_again_is_refused(zeros):
    rows = zeros((5, 2))

    def read(shard):
        rows[:] = shard
        return rows[:4]

    with pytest.raises(ValueError, match="return a new array for each"):
        next(iter(loader_of(ShardedStream(range(3), read), max_errors=5)))


@pytest.mark.parametrize(("module", "make"), [("pandas", "DataFrame"), ("pyarrow", "table")])
def test_a_table_whose_items_are_columns_is_refused(module, make):
    table = getattr(pytest.importorskip(module), make)({"a": [1], "b": [2]})
    with pytest.raises(TypeError, match="whose items are its columns"):
        list(loader_of(ShardedStream([0], lambda _: table)))


def test_rows_of_another_length_need_an_epochs_end(files):
    def make(length):
        return loader_of(ShardedStream(files, partial(rows_of, length=length)), 4)

    real_rows(loader := make(4), 3)
    (resumed := make(8)).load_state_dict(loader.state_dict())
    with pytest.raises(StateError, match="does not give the samples"):
        next(iter(resumed))
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert [len(row) for row in flat(resumed)] == [8] * (50 + 150 + 10)


def test_a_file_with_other_tokens_is_refused(files):
    make = partial(ShardedStream, files[:1], rows_of)
    real_rows(loader := loader_of(make()), 3)
    np.zeros(401, np.uint16).tofile(files[0])
    (resumed := loader_of(make())).load_state_dict(loader.state_dict())
    with pytest.raises(StateError, match=r"0\.bin.*has changed"):
        next(iter(resumed))


class Augmented(Rows):
    def __getitem__(self, row):
        return super().__getitem__(row) // (row != 3), torch.rand(()).item()


def test_its_getitem_is_seeded_and_may_fail_like_a_transform():
    make = partial(stream_of, [8, 8], Augmented, lanes=4)
    with pytest.raises(ZeroDivisionError, match="while reading sample 3 of shard"):
        list(loader_of(make()))
    alone, shared = (flat(simulate(make, n, 2, max_errors=2).steps) for n in (1, 2))
    assert sorted(alone) == sorted(shared) and len({noise for _, noise in alone}) == 14


class SizedStream(torch.utils.data.IterableDataset):
    def __init__(self, shard):
        self.rows = range(shard[1])

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        return iter(self.rows)


class WithoutItems(torch.utils.data.Dataset):
    __init__, __len__, __iter__ = SizedStream.__init__, SizedStream.__len__, SizedStream.__iter__


class ByLabel(Rows):
    """As a Series of pandas, which is indexed by its labels."""

    keys = None

    def __getitem__(self, label):
        raise KeyError(label)

    def __iter__(self):
        return iter(range(len(self)))


@pytest.mark.parametrize("read", [SizedStream, WithoutItems, ByLabel])
def test_what_only_looks_like_one_is_iterated_over(read):
    assert sorted(flat(loader_of(stream_of([9], read)))) == [*range(9)]
