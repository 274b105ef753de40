"""The fingerprint of a dataset's rows: what changes it, and the check at a resume."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DistributedSampler, Subset, TensorDataset

from seekloader import DataLoader, DataWarning, MixtureSampler, PackedDataset, Topology
from seekloader.loading.rows import fingerprint
from tests.support.data import Countdown, Rows, take, through_json
from tests.support.tables import Holder, files

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")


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


def test_nothing_of_the_dataset_is_called_or_drawn_from(tmp_path):
    calls = []

    class Lazy:
        def __getattr__(self, name):
            calls.append(name)
            raise AttributeError(name)

        def __len__(self):
            calls.append("len")

        def __getitem__(self, row):
            calls.append(row)

    mapped = np.memmap(tmp_path / "tokens", np.int32, "w+", shape=50)
    mapped[:] = range(50)
    before = torch.get_rng_state(), random.getstate()
    assert rows_of(Holder(50, store=Lazy(), mapped=mapped)) is None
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
def test_a_resume_over_other_rows_is_told_and_goes_on(arguments):
    def make(rows, root="/data"):
        return DataLoader(**arguments(Holder(files=files(rows, root))), batch_size=4)

    loader = make(range(200))
    batches = iter(loader)
    take(batches, 3)
    state, moved = through_json(loader.state_dict()), make(range(200), "/moved")
    assert state["version"] == 1
    moved.load_state_dict(state)
    assert moved.state_dict() == state

    other = make(range(199, -1, -1))
    with pytest.warns(DataWarning, match="other rows, or in another order"):
        other.load_state_dict(state)
    assert take(other, 2) == take(batches, 2)


def test_as_an_error_it_changes_nothing():
    loader, other = DataLoader([1, 2, 3, 4]), DataLoader([4, 3, 2, 1])
    take(loader, 2)
    with pytest.raises(DataWarning):
        other.load_state_dict(loader.state_dict())
    assert other.position == 0


def test_a_state_without_it_loads_untold():
    loader = DataLoader(Rows(4))
    take(loader, 2)
    assert loader.state_dict()["extra"] == "null"
    DataLoader([4, 3, 2, 1]).load_state_dict(loader.state_dict())


def test_a_dataset_that_reorders_itself_each_epoch_resumes_untold():
    class Reordering(Holder):
        def set_epoch(self, epoch):
            self.files = random.Random(epoch).sample(sorted(self.files), 20)

    loader, resumed = (DataLoader(Reordering(files=files(range(20))), 4) for _ in range(2))
    take(loader), take(loader, 2)
    resumed.load_state_dict(loader.state_dict())
    assert len(take(resumed)) == 3


def test_a_dataset_whose_own_state_holds_its_order_resumes_untold():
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
    with pytest.warns(DataWarning, match="other rows"):
        make([*range(100, 150), *range(100)]).load_state_dict(loader.state_dict(), appended=True)


@pytest.mark.parametrize("shard", [None, False])
def test_states_stay_equal_on_all_ranks(shard):
    def make(rank):
        rows = range(50 * rank, 50 * rank + 50) if shard is False else range(50)
        dataset = Holder(files=files(rows, f"/rank{rank}"))
        return DataLoader(dataset, 4, shuffle=True, shard=shard, topology=Topology(rank, 2))

    assert make(0).state_dict() == make(1).state_dict()
    make(1).load_state_dict(make(0).state_dict())


@pytest.mark.parametrize("damage", [5, "", "x", ["a", 1], [1], [-1, "a"], [10**30, "a"]])
def test_a_damaged_fingerprint_is_refused(damage):
    loader = DataLoader([3, 1, 2])
    state = loader.state_dict() | {"extra": json.dumps({"rows": damage})}
    with pytest.raises(ValueError, match="damaged"):
        loader.load_state_dict(state)
