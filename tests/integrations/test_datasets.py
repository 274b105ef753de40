"""Real Hugging Face streams over local Parquet and JSON Lines files."""

import json
import warnings
from itertools import islice, product

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node
from datasets.io.json import JsonDatasetReader
from datasets.io.parquet import ParquetDatasetReader
from torch.utils import data

from seekloader import DataLoader, DataWarning, StateError, Topology, describe
from tests.integrations.old_versions import allow_replays_of_old_datasets
from tests.support.data import take
from tests.support.ranks import run_apart, run_ranks
from tests.support.streams import as_list, check_resumes, rows_of, run

SIZES = [17, 12, 21, 10]
ROWS = list(range(sum(SIZES)))


@pytest.fixture(autouse=True)
def no_sleep(monkeypatch):
    """`datasets` waits for seconds whenever an iterator over several Parquet files ends."""
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("streams"), {"parquet": [], "json": []}
    for part, size in enumerate(SIZES):
        rows = [{"id": row, "text": f"row {row}"} for row in ROWS[sum(SIZES[:part]) :][:size]]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{part}.parquet", row_group_size=5)
        (folder / f"{part}.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
        for kind, names in found.items():
            names.append(str(folder / f"{part}.{kind}"))
    return found


def load(files, kind="parquet", count=4):
    # Unlike load_dataset, these never ask the Hub anything.
    # This is IterableDataset.from_parquet or from_json, which datasets 4.0 lacks.
    reader = {"parquet": ParquetDatasetReader, "json": JsonDatasetReader}[kind]
    return reader(files[kind][:count], streaming=True).read()


def apart(test):
    """Arrow starts threads, which the test process must not have when it forks."""

    def wrapper(files):
        run_apart(test, files)

    wrapper.__name__ = test.__name__
    return wrapper


def ends(steps):
    """Early, in the middle and at the end of the first of two passes, and inside the second."""
    return [0, steps // 4, steps // 2 - 2, steps // 2 - 1, steps * 3 // 4]


def _noisy(row):
    return {"id": row["id"] + 1000 * int(torch.randint(1000, ()))}


def _doubled(rows):
    return {"id": [row for row in rows["id"] for _ in range(2)]}


CHAINS = {
    "plain": lambda stream: stream,
    "formatted": lambda stream: stream.with_format("torch"),
    "noisy": lambda stream: stream.map(_noisy),
    "batched": lambda s: s.map(_doubled, batched=True, batch_size=7, remove_columns="text"),
    "filtered": lambda stream: stream.filter(lambda row: row["id"] % 3).skip(2).take(30),
    "repeated": lambda stream: datasets.concatenate_datasets([stream.take(9), stream]).repeat(2),
    "mixed": lambda s: datasets.interleave_datasets(
        [s.take(20), s.skip(40)], [0.3, 0.7], seed=1, stopping_strategy="all_exhausted"
    ),
    "shuffled": lambda stream: stream.shuffle(seed=1, buffer_size=16),
    "shuffled inside": lambda s: datasets.interleave_datasets(
        [s.shuffle(seed=1, buffer_size=16), s]
    ).map(_noisy),
}


@pytest.mark.parametrize("kind", ["parquet", "json"])
def test_every_kind_of_chain_resumes_exactly(files, kind):
    def check():
        for name, chain in CHAINS.items():
            stream = chain(load(files, kind))
            with warnings.catch_warnings(action="error", category=UserWarning):
                allow_replays_of_old_datasets()
                check_resumes(lambda: DataLoader(stream, 8), 2, ends)  # noqa: B023
            expected = "stream-replay" if "shuffled" in name else "stream-state"
            assert describe(DataLoader(stream)).resume == expected

    run_apart(check)


@apart
def test_workers_give_torchs_batches_and_resume(files):
    for name, persistent in (("plain", False), ("shuffled", True)):
        stream = CHAINS[name](load(files))
        arguments = {"num_workers": 2, "persistent_workers": persistent}
        seen = check_resumes(lambda: DataLoader(stream, 8, **arguments), 2, lambda n: [0, 6, 11])  # noqa: B023
        stream.set_epoch(1)
        theirs = list(map(as_list, data.DataLoader(stream, 8, num_workers=2)))
        assert [step[0] for step in seen if step[1] == 1] == theirs
        assert sorted(rows_of(seen, 0)) == ROWS
    assert rows_of(seen, 0) != rows_of(seen, 1)


@apart
def test_a_shuffle_resumes_in_a_worker_or_out_of_one(files):
    """`datasets` gives it another order in a worker, even in the only one."""
    for counts, shard in product([(0, 2), (1, 0)], [None, True]):
        stream = load(files).shuffle(seed=1, buffer_size=8).skip(5)
        first, second = (DataLoader(stream, 4, num_workers=n, shard=shard) for n in counts)
        batches = iter(first)
        next(batches), next(batches)
        second.load_state_dict(first.state_dict())
        assert [b["id"].tolist() for b in second] == [b["id"].tolist() for b in batches]


@apart
def test_a_loaded_state_does_not_stick_to_the_stream(files):
    first, loader = DataLoader(load(files), 8), DataLoader(load(files), 8)
    list(zip(range(3), first, strict=False))
    loader.load_state_dict(first.state_dict())
    assert rows_of(run(loader, 1), 0) == ROWS[24:]
    loader.seek(0)
    assert rows_of(run(loader, 1), 0) == ROWS


@apart
def test_a_preview_inside_a_resumed_loop_has_the_whole_epoch_and_moves_nothing(files):
    first, loader = DataLoader(load(files), 8), DataLoader(load(files), 8)
    list(zip(range(2), first, strict=False))
    loader.load_state_dict(first.state_dict())
    found = []
    for batch in loader:
        found += as_list(batch)
        if loader.position:
            assert [*map(as_list, islice(loader.preview(), 2))] == [ROWS[:8], ROWS[8:16]]
    assert found == ROWS[16:]


@apart
def test_an_unseeded_shuffle_is_refused(files):
    first, loader = (DataLoader(load(files).shuffle(buffer_size=30), 8) for _ in range(2))
    list(zip(range(3), first, strict=False))
    loader.load_state_dict(first.state_dict())
    with pytest.raises(StateError, match="same data and seeds"):
        run(loader, 1)


@apart
def test_a_wrapper_around_a_shuffled_stream_is_replayed(files):
    class Wrapper(data.IterableDataset):
        def __init__(self):
            self.stream = load(files).shuffle(seed=1, buffer_size=16)
            self.state_dict, self.load_state_dict = (
                self.stream.state_dict,
                self.stream.load_state_dict,
            )

        def __iter__(self):
            return (row["id"] for row in self.stream)

    assert describe(DataLoader(Wrapper())).resume == "stream-replay"
    check_resumes(lambda: DataLoader(Wrapper(), 8), 2, ends)


def in_memory(size, shards):
    return datasets.Dataset.from_dict({"id": range(size)}).to_iterable_dataset(shards)


class Forwards(data.IterableDataset):
    """Gives ten rows for each of a stream that is held where no search of attributes finds it."""

    def __init__(self, stream, laps=1):
        self.stream, self.laps, self.lap, self.left = lambda: stream, laps, 0, []

    def __iter__(self):
        while self.lap < self.laps:
            documents = iter(self.stream())
            while self.left or (document := next(documents, None)):
                self.left = self.left or [document["id"] * 10 + piece for piece in range(10)]
                yield self.left.pop(0)
            self.lap += 1
        self.lap = 0

    def state_dict(self):
        return {"lap": self.lap, "left": [*self.left], "sources": [self.stream().state_dict()]}

    def load_state_dict(self, state):
        self.lap, self.left = state["lap"], [*state["left"]]
        self.stream().load_state_dict(state["sources"][0])


def test_a_forwarded_state_is_used_once_and_only_if_its_stream_is_not_shuffled():
    def check():
        for workers in (0, 2):

            def make(stream):
                return DataLoader(Forwards(stream, laps=2), 2, num_workers=workers)  # noqa: B023

            with warnings.catch_warnings(action="error", category=DataWarning):
                allow_replays_of_old_datasets()
                check_resumes(lambda: make(in_memory(12, 2)), 2, lambda _: [15, 58, 59, 130])
            with warnings.catch_warnings(record=True, action="always") as caught:
                shuffled = lambda: make(in_memory(24, 2).shuffle(seed=1, buffer_size=8))  # noqa: E731
                check_resumes(shuffled, 1, lambda _: [0, 20, 41])
            assert any("leaves its buffer out" in str(each.message) for each in caught)

    run_apart(check)


class Packer(data.IterableDataset):
    """It is endless, and its state lacks the example in flight and the epoch of its stream."""

    def __init__(self):
        self.rows, self.lap, self.held = in_memory(40, 4), 0, []

    def __iter__(self):
        while True:
            for row in self.rows:
                tokens = [row["id"] + 1] * (2 + (row["id"] + 1) % 5)
                if len(self.held) + len(tokens) > 12:
                    full, self.held = self.held, []
                    yield torch.tensor(full + [0] * (12 - len(full)))
                self.held += tokens
            self.lap += 1
            self.rows.set_epoch(self.lap)

    def state_dict(self):
        return {"rows": self.rows.state_dict(), "held": list(self.held), "lap": self.lap}

    def load_state_dict(self, state):
        self.rows.load_state_dict(state["rows"])
        self.held, self.lap = list(state["held"]), state["lap"]


def test_a_packer_whose_state_lacks_its_inner_epoch_resumes_after_every_step():
    def check():
        warnings.simplefilter("ignore", DataWarning)
        loader, steps, states = DataLoader(Packer(), 2), [], []
        for batch in islice(loader, 40):
            steps.append(batch.tolist())
            states.append(loader.state_dict())
        for cut, state in enumerate(states[:24], 1):
            loader = DataLoader(Packer(), 2)
            loader.load_state_dict(state)
            assert take(loader, 16) == steps[cut : cut + 16], cut

    run_apart(check)


def _split(rank, files):
    found = []
    for kind, count, chain in [
        ("parquet", 4, "shuffled"),
        ("json", 4, "plain"),
        ("parquet", 3, "plain"),
        ("json", 3, "shuffled"),
    ]:
        stream = CHAINS[chain](load(files, kind, count))
        seen = check_resumes(lambda: DataLoader(stream, 4, shard=True, tail="pad"), 2, ends)  # noqa: B023
        already = split_dataset_by_node(stream, rank, 2)
        own = check_resumes(lambda: DataLoader(already, 4, tail="pad"), 2, lambda n: [3])  # noqa: B023
        for shard in (True, False):
            assert run(DataLoader(already, 4, shard=shard, tail="pad"), 2) == own
        found += [(count, seen), (count, own)]
    for arguments in ({"tail": "pad", "num_workers": 2}, {"split": "stride"}, {}):
        make = lambda: DataLoader(load(files), 4, shard=True, **arguments)  # noqa: B023, E731
        found.append((4, check_resumes(make, 2, lambda n: [8])))
        # Files of unequal length cost no repeats.
        assert sum(step[4] for step in found[-1][1]) == 0

    with pytest.raises(ValueError, match=r"shard=True.*shard=False"):
        run(DataLoader(load(files), 4), 1)
    already = DataLoader(split_dataset_by_node(in_memory(24, 4), rank, 2), 4)
    assert len(rows_of(run(already, 1, []), 0)) == 12

    # A run that was split goes on so, whatever the script says.
    saved, resumed = DataLoader(load(files), 4, shard=True, tail="pad"), DataLoader(load(files), 4)
    batches = iter(saved)
    next(batches), next(batches)
    resumed.load_state_dict(saved.state_dict())
    assert list(map(as_list, batches)) == list(map(as_list, resumed))
    return found


def test_ranks_split_a_stream_once(files):
    for (count, first), (_, second) in zip(*run_ranks(2, _split, files), strict=True):
        assert len(first) == len(second)
        for epoch in range(2):
            assert (
                sorted(rows_of(first, epoch) + rows_of(second, epoch)) == ROWS[: sum(SIZES[:count])]
            )


def _unlike(rank, files):
    least, own = 10, {"rank": rank}
    for split in (None, "stride"):
        alike = load(files).filter(lambda row: row["id"] >= least + 0 * rank)
        alike = rows_of(run(DataLoader(alike, 4, shard=True, split=split), 1), 0)
        assert alike and min(alike) >= least
        for stream in (
            load(files).shuffle(seed=rank, buffer_size=8),
            in_memory(60, 4).shard(2, rank),
            load(files).shard(2, rank),
            load(files).filter(lambda row: row["id"] % 2 == own["rank"]),
            load(files).filter(lambda row: row["id"] % 2 == dist.get_rank()),
            load(files).skip(30 * rank).take(30),
        ):
            with pytest.raises(RuntimeError, match=r"The ranks disagree.*shard=False"):
                run(DataLoader(stream, 2, shard=True, split=split), 1)
            dist.barrier()
    with pytest.raises(RuntimeError, match="The ranks disagree"):
        DataLoader(load(files).shuffle(seed=rank), 4, shard=True).verify()
    return rows_of(run(DataLoader(load(files).shard(2, rank), 4, shard=False, tail="pad"), 1), 0)


def test_ranks_with_unlike_streams_are_stopped(files):
    first, second = run_ranks(2, _unlike, files, timeout=50)
    assert first + second == ROWS


@apart
def test_a_stream_that_is_split_for_another_rank_is_refused(files):
    for stream, message in [
        (split_dataset_by_node(load(files), 0, 2), "split for rank 0 of 2"),
        (split_dataset_by_node(load(files), 1, 4), "split for rank 1 of 4"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(DataLoader(stream, topology=Topology(1, 2)), 1)


@pytest.mark.filterwarnings("error::seekloader.DataWarning")
@pytest.mark.parametrize("shuffles", [False, True])
def test_the_batch_size_changes_in_mid_epoch(shuffles):
    def make():
        stream = datasets.Dataset.from_dict({"id": range(40)}).to_iterable_dataset(num_shards=2)
        return DataLoader(stream.shuffle(seed=0, buffer_size=8) if shuffles else stream, 4)

    rows, loader = [row for batch in make() for row in as_list(batch)], make()
    batches = iter(loader)
    next(batches), next(batches)
    loader.batch_size = 3
    assert as_list(next(batches)) == rows[8:11]
    (resumed := make()).load_state_dict(loader.state_dict())
    assert [*map(as_list, resumed)] == [rows[start : start + 3] for start in range(11, 40, 3)]
