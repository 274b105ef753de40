"""The fingerprint of a dataset's rows: what changes it, and the check at a resume."""

import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DistributedSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
)

from seekloader import DataLoader, MixtureSampler, PackedDataset, StateError, Topology
from seekloader.tables.rows import fingerprint
from tests.support.data import Countdown, Rows, flat, take, through_json
from tests.support.ranks import outcome, run_ranks
from tests.support.states import fields, forged
from tests.support.tables import Holder, files

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")
RELEASED = "aedacbc306a4313d"
"""What release 0.1 took of `Holder(files=files(range(20)))`."""


@dataclass
class Example:
    label: int
    path: Path


def padded(row):
    return [row + 1, 7] + [0] * 510


def image(row):
    pixels = torch.zeros(3, 28, 28)
    pixels[:, 4:-4, 4:-4] = row
    return pixels


# Each makes a dataset that has these rows in this order.
KINDS = {
    "list": list,
    "array": np.array,
    "tensor": torch.tensor,
    "tensors": lambda rows: TensorDataset(torch.zeros(len(rows)), torch.tensor(rows).bfloat16()),
    "few values": lambda rows: TensorDataset(torch.tensor(rows) % 5),
    "images": lambda rows: TensorDataset(torch.stack([image(row) for row in rows])),
    "padded tokens": lambda rows: [{"input_ids": padded(row), "mask": [1]} for row in rows],
    "list of tensors": lambda rows: [torch.tensor(padded(row)) for row in rows],
    "subset": lambda rows: Subset(Rows(10**6), rows),
    "subset by tensor": lambda rows: Subset(Rows(10**6), torch.tensor(rows)),
    "subset of files": lambda rows: Subset(Holder(files=files(rows)), range(len(rows))),
    "concatenation": lambda rows: ConcatDataset([Rows(3), Holder(files=files(rows))]),
    "files": lambda rows: Holder(files=files(rows)),
    "paths": lambda rows: Holder(files=[Path(name) for name in files(rows)]),
    "text array": lambda rows: Holder(files=np.array(files(rows))),
    "folders": lambda rows: Holder(files=[f"/data/{row}/image.png" for row in rows]),
    "labelled": lambda rows: Holder(labels=[0] * len(rows), samples=[(0, f) for f in files(rows)]),
    "records": lambda rows: Holder(items=[Example(1, Path(name)) for name in files(rows)]),
    "structured": lambda rows: Holder(table=np.array([(0, row) for row in rows], "i4,i8")),
    "columns": lambda rows: Holder(len(rows), encodings={"ids": [padded(row) for row in rows]}),
    "wrapped": lambda rows: Holder(len(rows), inner=Holder(files=files(rows))),
    "wrapped subset": lambda rows: Holder(len(rows), inner=Subset(Rows(10**6), rows)),
    "numbered": lambda rows: Holder(ids=np.arange(len(rows)), files=files(rows)),
    "own order": lambda rows: Holder(files=files(sorted(rows)), order=np.array(rows)),
    "packed": lambda rows: PackedDataset([[row + 1] * 4 for row in rows], 4),
}


def rows_of(dataset):
    return fingerprint(dataset)


@pytest.mark.parametrize("kind", KINDS)
def test_two_rows_that_trade_places_change_it(kind):
    rows = list(range(200))
    before = rows_of(KINDS[kind](rows))
    assert before and before == rows_of(KINDS[kind](list(rows)))
    rows[17], rows[101] = rows[101], rows[17]
    assert rows_of(KINDS[kind](rows)) not in (before, None)


def test_in_a_large_table_a_shuffle_changes_it():
    rows = np.arange(10**6)
    assert rows_of(Holder(rows=rows)) != rows_of(Holder(rows=np.roll(rows, 1)))


def half_filled(cache):
    for row in range(0, 50, 2):
        cache[row] = random.random()
    return cache


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: half_filled([None] * 50),
        lambda: half_filled(np.zeros(50)),
        lambda: half_filled({}),
        lambda: [object() for _ in range(50)],
        lambda: [random.Random() for _ in range(50)],
        lambda: torch.zeros(50, device="meta"),
        lambda: f"/scratch/{random.random()}",
        np.random.default_rng,
    ],
)
def test_caches_handles_and_generators_do_not_change_it(make, first):
    tables = {"files": files(range(50)), "other": make()}
    dataset = Holder(50, **dict(reversed(tables.items())) if first else tables)
    assert rows_of(dataset) == rows_of(Holder(files=files(range(50))))


def test_the_folder_that_holds_all_files_does_not_change_it():
    here, there = (files(range(50), root) for root in ("/scratch/rank0/train", "s3://copy"))
    assert rows_of(Holder(files=here)) == rows_of(Holder(files=[Path(name) for name in there]))
    assert rows_of([{"image": name} for name in here]) == rows_of([{"image": n} for n in there])


def test_noise_beside_the_table_does_not_change_it():
    datasets = (Holder(files=files(range(50)), seeds=torch.randint(2**31, (50,))) for _ in range(2))
    assert len(set(map(rows_of, datasets))) == 1


def test_nothing_of_the_dataset_is_called_or_drawn_from():
    calls = []

    class Lazy:
        def __getattr__(self, name):
            calls.append(name)
            raise AttributeError(name)

        def __len__(self):
            calls.append("len")

        def __getitem__(self, row):
            calls.append(row)

    before = torch.get_rng_state(), random.getstate()
    assert rows_of(Holder(50, store=Lazy())) is None
    assert rows_of(Subset(Lazy(), [4, 2]))
    assert {*calls} <= {"set_epoch", "state_dict", "load_state_dict", "__getitems__"}
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()


def plain(dataset):
    return {"dataset": dataset, "shuffle": True}


def mixed(dataset):
    both = ConcatDataset([dataset, Rows(5)])
    return {"dataset": both, "sampler": MixtureSampler(both, [3, 1])}


LOADERS = [
    plain,
    mixed,
    lambda dataset: {"dataset": dataset, "sampler": Countdown(200)},
    lambda dataset: {"dataset": dataset, "sampler": DistributedSampler(dataset, 2, 1)},
]


@pytest.mark.parametrize("arguments", LOADERS)
def test_a_resume_over_other_rows_is_refused(arguments):
    def make(rows, root="/data", **more):
        return DataLoader(**arguments(Holder(files=files(rows, root))), batch_size=4, **more)

    loader = make(range(200))
    batches = iter(loader)
    take(batches, 3)
    state, moved = through_json(loader.state_dict()), make(range(200), "/moved")
    moved.load_state_dict(state)
    assert moved.state_dict() == state

    with pytest.raises(StateError, match="other rows, or in another order"):
        (other := make(range(199, -1, -1))).load_state_dict(state)
    assert other.position == 0
    (other := make(range(199, -1, -1), checks=False)).load_state_dict(state)
    assert take(other, 2) == take(batches, 2)


def loads(saved, resumed, **arguments):
    loader = DataLoader(saved, 2, collate_fn=len)
    next(batches := iter(loader)), next(batches)
    try:
        DataLoader(resumed, 2).load_state_dict(through_json(loader.state_dict()), **arguments)
    except StateError as error:
        assert "other rows" in str(error)
        return False
    return True


def write_shards(folder):
    folder.mkdir()
    for number in range(3):
        np.arange(400 * number, 400 * number + 400).tofile(folder / f"{number}.bin")
    return sorted(folder.iterdir())


def mapped(path, mode="r"):
    return np.memmap(path, np.int64, mode)


def joined(paths):
    np.concatenate([mapped(path) for path in paths]).tofile(path := paths[0].parent / "all")
    return Holder(30, tokens=mapped(path.rename(f"{path}{paths[0].stem}{paths[1].stem}"), "r+"))


SHARDED = {
    "maps": lambda paths: Holder(30, maps=[mapped(path) for path in paths]),
    "names": lambda paths: Holder(30, shards=[str(path) for path in paths]),
    "names and an index": lambda paths: Holder(index=np.arange(30), shards=paths),
    "records": lambda paths: Holder(30, shards=[{"path": path, "rows": 10} for path in paths]),
    "sources": lambda paths: ConcatDataset([Holder(10, tokens=mapped(path)) for path in paths]),
    "lazy sources": lambda paths: ConcatDataset([Holder(10, path=path) for path in paths]),
    "subset": lambda paths: Subset(Holder(30, shards=paths), range(20)),
    "one map": joined,
}


@pytest.mark.parametrize("kind", SHARDED)
def test_files_of_many_rows_in_another_order_are_refused_and_moved_ones_are_not(kind, tmp_path):
    here, moved = write_shards(tmp_path / "here"), write_shards(tmp_path / "moved")
    assert loads(SHARDED[kind](here), SHARDED[kind](moved))
    assert not loads(SHARDED[kind](here), SHARDED[kind](moved[::-1]))


def test_a_mapped_cache_or_a_closed_map_does_not_count(tmp_path):
    cache = np.memmap(tmp_path / "features", np.float32, "w+", shape=(50, 8))
    cache[:20] = np.random.rand(20, 8)
    assert rows_of(Holder(50, features=cache)) is None
    closed = mapped(write_shards(tmp_path / "shards")[0])
    closed._mmap.close()
    assert rows_of(Holder(50, tokens=closed)) is None


@pytest.mark.parametrize(
    "make",
    [
        lambda: Holder(seeds=np.random.rand(50), rows=np.arange(50)[::-1] * 2),
        lambda: Holder(row_seeds=torch.randint(2**31, (50,))),
        lambda: Holder(draws=np.random.rand(50), files=files(range(50))),
        lambda: Holder(_cache=[random.random() for _ in range(50)]),
        lambda: Holder(50, suffixes=random.sample([".jpg", ".png", ".gif", ".bmp"], 4)),
    ],
)
def test_what_a_run_draws_or_fills_for_itself_is_no_cause_for_refusal(make):
    assert loads(make(), make())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda rows: rows,
        lambda rows: Subset(rows, range(10)),
        lambda rows: ConcatDataset([Rows(3), rows]),
        lambda rows: Holder(len(rows), inner=rows),
    ],
)
def test_a_datasets_own_fingerprint_wins(wrap):
    def make(name, rows=range(20)):
        return wrap(Holder(files=files(rows), fingerprint=name))

    assert loads(make("v1"), make("v1", range(19, -1, -1)))
    assert not loads(make("v1"), make("v2"))
    assert loads(make(None), make("v1"))


def test_a_released_fingerprint_still_counts_unless_it_is_of_a_runs_own_table():
    def load(saved, dataset):
        loader = DataLoader(dataset)
        loader.load_state_dict(forged(loader.state_dict(), rows=[len(dataset), saved]))

    load(RELEASED, Holder(files=files(range(20))))
    load("0" * 16, Holder(seeds=np.random.rand(20), files=files(range(20))))
    with pytest.raises(StateError, match="other rows"):
        load(RELEASED, Holder(files=files(range(19, -1, -1))))


class Opens(Holder):
    """It loads its table at the first read."""

    table = None

    def __getitem__(self, index):
        self.table = files(range(self.size))
        return index


def _on_ranks(rank, folders):
    def run(dataset, look=False):
        loader = DataLoader(dataset, 2, shuffle=True, shard=True, collate_fn=len)
        if look and not rank:
            next(iter(loader))
        return sum(loader)

    paths = folders[rank]
    sound = [
        outcome(run, SHARDED["maps"](paths)),
        outcome(run, Holder(seeds=np.random.default_rng(rank).random(30))),
        outcome(run, Opens(30), True),
        outcome(run, Reordering(files=files(range(30))), True),
    ]
    kinds = ("maps", "names", "lazy sources")
    return sound, [outcome(run, SHARDED[kind](paths[:: 1 - 2 * rank])) for kind in kinds]


def test_ranks_that_list_files_in_another_order_raise_and_sound_ones_run(tmp_path):
    folders = [write_shards(tmp_path / str(rank)) for rank in range(2)]
    for sound, errors in run_ranks(2, _on_ranks, folders, timeout=50):
        assert sound == [15] * 4
        assert all(isinstance(error, Exception) and "rows" in str(error) for error in errors)


def test_a_state_without_it_loads():
    loader = DataLoader(Rows(4))
    take(loader, 2)
    assert "rows" not in fields(loader.state_dict())
    DataLoader([4, 3, 2, 1]).load_state_dict(loader.state_dict())


class Reordering(Holder):
    def set_epoch(self, epoch):
        self.epoch, self.files = epoch, random.Random(epoch).sample(sorted(self.files), self.size)


def test_a_dataset_that_reorders_itself_each_epoch_resumes():
    loader, resumed = (DataLoader(Reordering(files=files(range(20))), 4) for _ in range(2))
    take(loader), take(loader, 2)
    resumed.load_state_dict(loader.state_dict())
    assert len(take(resumed)) == 3


def test_so_it_does_if_the_resumed_script_names_the_epoch_before_it_builds_the_loader():
    loader = DataLoader(Reordering(files=files(range(20))), 4)
    take(loader), take(loader, 2)
    (dataset := Reordering(files=files(range(20)))).set_epoch(1)
    (resumed := DataLoader(dataset, 4)).load_state_dict(loader.state_dict())
    assert len(take(resumed)) == 3


def test_one_whose_order_builds_on_the_last_raises():
    class Shuffles(Holder):
        def set_epoch(self, epoch):
            random.Random(epoch).shuffle(self.files)

    loader, resumed = (DataLoader(Shuffles(files=files(range(20))), 4) for _ in range(2))
    take(loader), take(loader, 2)
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(StateError, match="from the epoch alone"):
        take(resumed)


def test_a_dataset_whose_own_state_holds_its_order_resumes():
    class Stateful(Holder):
        def set_epoch(self, epoch):
            self.files = self.files[1:] + self.files[:1]

        def state_dict(self):
            return {"files": self.files}

        def load_state_dict(self, state):
            self.files = state["files"]

    def make(seed):
        return DataLoader(Stateful(files=random.Random(seed).sample(files(range(20)), 20)), 4)

    take(loader := make(0), 2)
    make(1).load_state_dict(loader.state_dict())


def test_a_tensor_can_still_be_resized():
    table = torch.rand(8, 3)
    assert rows_of(TensorDataset(table)) and rows_of(list(table))
    assert len(table.resize_(100, 3)) == 100


@pytest.mark.parametrize("kind", ["files", "subset", "concatenation", "tensors"])
def test_appended_rows_must_leave_the_old_ones_in_place(kind):
    def make(rows):
        return DataLoader(KINDS[kind](list(rows)), 4, shuffle=True, collate_fn=len)

    loader = make(range(100))
    next(iter(loader))
    make(range(150)).load_state_dict(loader.state_dict(), appended=True)
    with pytest.raises(StateError, match="other rows"):
        make([*range(100, 150), *range(100)]).load_state_dict(loader.state_dict(), appended=True)


def test_states_stay_equal_on_all_ranks():
    def make(rank):
        dataset = Holder(files=files(range(50), f"/rank{rank}"))
        return DataLoader(dataset, 4, shuffle=True, seed=0, topology=Topology(rank, 2))

    assert make(0).state_dict() == make(1).state_dict()
    make(1).load_state_dict(make(0).state_dict())


class Late(Holder):
    """It has no length until it is set up."""

    def __len__(self):
        if isinstance(self.size, type):
            raise self.size("not set up")
        return self.size

    def set_up(self, rows):
        self.files, self.size = files(rows), len(rows)


@pytest.mark.parametrize("before", [0, RuntimeError, AttributeError])
@pytest.mark.parametrize(
    "arguments",
    [
        lambda dataset: {},
        lambda dataset: {"shuffle": True},
        lambda dataset: {"sampler": Countdown(20)},
        lambda dataset: {"sampler": SequentialSampler(dataset)},
        lambda dataset: {"batch_sampler": [[row, row + 1] for row in range(0, 20, 2)]},
    ],
)
def test_a_dataset_may_have_no_length_until_after_the_loader_is_built(arguments, before):
    def make(rows):
        loader = DataLoader(dataset := Late(before), **arguments(dataset))
        dataset.set_up(rows)
        return loader

    loader, resumed = make(range(20)), make(range(20))
    first = take(batches := iter(loader), 2)
    resumed.load_state_dict(state := loader.state_dict())
    assert take(resumed) == (rest := take(batches))
    assert sorted(flat(first + rest)) == list(range(20))
    with pytest.raises(StateError, match="other rows"):
        make(range(19, -1, -1)).load_state_dict(state)


@pytest.mark.parametrize("damage", [5, "", "x", ["a", 1], [1], [-1, "a"], [10**30, "a"]])
def test_a_damaged_fingerprint_is_refused(damage):
    loader = DataLoader([3, 1, 2])
    state = forged(loader.state_dict(), rows=damage)
    with pytest.raises(ValueError, match="damaged"):
        loader.load_state_dict(state)
