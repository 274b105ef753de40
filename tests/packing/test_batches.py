"""Batches of packs: their boundaries, and every way by which a loader comes to make them."""

import copy
import io
import pickle
from collections import OrderedDict, UserDict
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from seekloader import DataLoader, PackedDataset, ShardedStream, collate_packs, pack

DOCUMENTS = [list(range(10, 10 + size)) for size in (5, 3, 4, 4, 7, 1, 2, 6, 8, 3)]
KEYS = ["input_ids", "position_ids", "labels"]


def as_lists(batch):
    return {key: value.tolist() for key, value in batch.items()}


def assert_has_boundaries(batch):
    positions = batch["position_ids"]
    assert all(type(value) is torch.Tensor for value in batch.values())
    assert {batch[key].shape for key in [*KEYS, "seq_idx"]} == {positions.shape}
    assert not batch["use_cache"]
    assert batch["seq_idx"].tolist() == [
        (np.cumsum(r == 0) - 1).tolist() for r in positions.numpy()
    ]
    for side in "qk":
        edges = batch[f"cu_seq_lens_{side}"]
        assert edges.dtype == batch["seq_idx"].dtype == torch.int32
        sizes = [stop - start for start, stop in pairwise(edges.tolist())]
        assert [place for size in sizes for place in range(size)] == positions.flatten().tolist()
        assert batch[f"max_length_{side}"] == max(sizes)


@given(lengths=st.lists(st.integers(1, 20), min_size=1, max_size=12), length=st.integers(1, 12))
def test_the_boundaries_are_those_of_the_positions(lengths, length):
    packs = list(pack([[5] * size for size in lengths], length))
    batch = collate_packs(packs)
    assert_has_boundaries(batch)
    for key in KEYS:
        assert torch.equal(batch[key], torch.stack([row[key] for row in packs]))


class Stream(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        return pack(DOCUMENTS[worker.id :: worker.num_workers] if worker else DOCUMENTS, 8)


def sharded(**arguments):
    return ShardedStream(range(2), lambda shard: pack(DOCUMENTS[shard::2], 8), **arguments)


DATASETS = {
    "table": lambda: PackedDataset(DOCUMENTS, 8),
    "subset": lambda: data.Subset(PackedDataset(DOCUMENTS, 8), [3, 0, 1]),
    "concat": lambda: data.ConcatDataset([PackedDataset(DOCUMENTS, 8)] * 2),
    "list": lambda: list(pack(DOCUMENTS, 8)),
    "stream": Stream,
    "sharded": sharded,
    "copied": lambda: sharded(transform=lambda row: {"weight": 2, **row}),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", DATASETS)
def test_our_loader_gives_boundaries_by_default(name, workers):
    batches = list(DataLoader(DATASETS[name](), 2, num_workers=workers))
    assert batches
    for batch in batches:
        assert_has_boundaries(batch)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"collate_fn": collate_packs}])
def test_torchs_loader_gives_the_same_batches(options):
    packs = PackedDataset(DOCUMENTS, 8)
    theirs, ours = data.DataLoader(packs, 4, **options), DataLoader(packs, 4)
    assert list(map(as_lists, theirs)) == list(map(as_lists, ours))


def test_the_users_own_collate_fn_wins():
    packs = PackedDataset(DOCUMENTS, 8)
    rows = next(iter(DataLoader(packs, 2, collate_fn=list)))
    assert list(map(as_lists, rows)) == [as_lists(packs[0]), as_lists(packs[1])]
    assert list(next(iter(DataLoader(packs, None)))) == KEYS


def example(positions, labels=(-100, -100, 7, 8), **more):
    return {"input_ids": [5, 6, 7, 8], "labels": labels, "position_ids": positions, **more}


NO_PACKS = {
    "one example": example([0, 1, 2, 3]),
    "unpadded": example([0, 1, 2, 3], attention_mask=[1, 1, 1, 1]),
    "padded right": example([0, 1, 0, 0], [-100, 6, -100, -100], attention_mask=[1, 1, 0, 0]),
    "padded, no mask": example([0, 1, 0, 0], [-100, 6, -100, -100]),
    "padded left": example([0, 0, 0, 1], [-100, -100, -100, 8], attention_mask=[0, 0, 1, 1]),
    "other labels": example([0, 1, 0, 1], [6, 7, 8, 9]),
    "numbered pieces": example([0, 1, 0, 1], [-100, 6, -100, 8], attention_mask=[1, 1, 2, 2]),
    "a pair of texts": {"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1]},
    "a padded pair": example([0, 1, 0, 1], [-100, 6, -100, -100], attention_mask=[1, 1, 1, 0]),
    "a grid": example([[0, 0, 1, 1], [0, 1, 0, 1]]),
    "jumps": example([0, 2, 0, 1], [-100, 6, -100, 8]),
    "no positions": {"input_ids": [5, 6], "labels": [-100, 6]},
}


@pytest.mark.parametrize("convert", [torch.tensor, np.array, list])
def test_other_samples_with_these_keys_are_collated_as_in_torch(convert):
    alive = next(pack(DOCUMENTS, 8))
    for name, given_row in NO_PACKS.items():
        rows = [{key: convert(part) for key, part in given_row.items()}] * 2
        wanted = {key: data.default_collate([row[key] for row in rows]) for key in given_row}
        for loader in (DataLoader, data.DataLoader):
            assert repr(next(iter(loader(rows, 2)))) == repr(wanted), name
    # Torch's loader is anybody's, so there the form alone does not count.
    alike = {key: part.clone() for key, part in alive.items()}
    assert list(data.default_collate([alike])) == KEYS


REBUILT = {
    "dict": dict,
    "sorted": lambda row: dict(sorted(row.items())),
    "ordered": OrderedDict,
    "user": UserDict,
    "added": lambda row: {"weight": 2, **row},
    "ones": lambda row: {**row, "attention_mask": torch.ones(8)},
    "padding": lambda row: {**row, "attention_mask": row["input_ids"] != 0},
    "no labels": lambda row: {key: row[key] for key in KEYS[1::-1]},
    "new labels": lambda row: {**row, "labels": row["input_ids"].clone()},
    "sliced": lambda row: {key: part[:-1] for key, part in row.items()},
    "narrowed": lambda row: {**row, "input_ids": row["input_ids"].int()},
}


def rebuilt_batch(loader, rows):
    batch = next(iter(loader(rows, len(rows))))
    assert "attention_mask" not in batch
    return {"labels": batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100), **batch}


@pytest.mark.parametrize("loader", [DataLoader, data.DataLoader])
@pytest.mark.parametrize("name", REBUILT)
def test_a_rebuilt_pack_keeps_its_boundaries_in_any_loader(name, loader):
    packs = list(PackedDataset(DOCUMENTS, 8))
    for some in (packs, pickle.loads(pickle.dumps(packs)), *([row] for row in packs)):
        batch = rebuilt_batch(loader, [REBUILT[name](row) for row in some])
        assert_has_boundaries(batch)
        assert (batch["labels"][batch["position_ids"] == 0] == -100).all()


@pytest.mark.parametrize("convert", [torch.Tensor.tolist, torch.Tensor.numpy, torch.clone])
@pytest.mark.parametrize("name", ["dict", "sorted", "added", "ones"])
def test_our_loader_knows_a_stored_pack_by_its_form(name, convert):
    packs = pack([range(1, 9), [1, 2, 3], [4, 5, 6]], 8)  # The first has only one piece.
    rows = [REBUILT[name](row) for row in packs]
    rows = [{k: convert(torch.as_tensor(part)) for k, part in row.items()} for row in rows]
    assert_has_boundaries(rebuilt_batch(DataLoader, rows))


def test_other_labels_and_a_mask_for_each_pair_of_tokens_are_kept():
    row = next(pack(DOCUMENTS, 8))
    for key, part in (
        ("labels", row["input_ids"].roll(-1)),
        ("labels", torch.tensor(0.5)),
        ("attention_mask", torch.eye(8)[None]),
    ):
        assert torch.equal(data.default_collate([{**row, key: part}])[key], part[None])


@pytest.mark.parametrize("loader", [DataLoader, data.DataLoader])
def test_a_pack_without_its_positions_is_refused(loader):
    ids = next(pack(DOCUMENTS, 8))["input_ids"]
    for row in ({"input_ids": ids}, {"input_ids": ids[:-1], "labels": ids[1:]}):
        with pytest.raises(ValueError, match="lost their position_ids"):
            list(loader([row]))
    assert list(next(iter(loader([{"input_ids": ids.clone()}])))) == ["input_ids"]


@pytest.mark.parametrize(
    "name", ["sorted", "ordered", "user", "padding", "no labels", "new labels"]
)
def test_packs_that_are_rebuilt_in_workers_keep_their_boundaries(name):
    loader = DataLoader(sharded(transform=REBUILT[name]), 3, num_workers=1)
    assert_has_boundaries(rebuilt_batch(lambda *_: loader, []))


WRAPPED = {
    "ordered": (OrderedDict, lambda batch: batch),
    "user": (UserDict, lambda batch: batch),
    "tuple": (lambda row: (7, row), lambda batch: batch[1]),
    "inner": (lambda row: {"text": UserDict(row)}, lambda batch: batch["text"]),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_a_pack_keeps_its_boundaries_in_other_containers(name):
    wrap, unwrap = WRAPPED[name]
    stored = [wrap({key: part.numpy() for key, part in row.items()}) for row in pack(DOCUMENTS, 8)]
    stream = sharded(transform=lambda row: wrap({**row, "labels": row["input_ids"].clone()}))
    for loader in (DataLoader(stored, 3), DataLoader(stream, 3, num_workers=1)):
        for batch in map(unwrap, loader):
            assert_has_boundaries(batch)
            assert (batch["labels"][batch["position_ids"] == 0] == -100).all()


@pytest.mark.parametrize("name", WRAPPED)
def test_other_samples_in_those_containers_are_collated_as_in_torch(name):
    for row in NO_PACKS.values():
        rows = [WRAPPED[name][0]({key: torch.tensor(part) for key, part in row.items()})] * 2
        assert repr(next(iter(DataLoader(rows, 2)))) == repr(data.default_collate(rows))


def test_packs_that_lose_their_positions_in_workers_are_refused():
    stream = sharded(transform=lambda row: {"input_ids": row["input_ids"]})
    with pytest.raises(ValueError, match="lost their position_ids"):
        list(DataLoader(stream, 3, num_workers=1))


def test_a_pack_stays_one_when_it_is_copied_extended_or_saved():
    row = next(pack(DOCUMENTS, 8))
    torch.save(row, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    copies = [row.copy(), copy.copy(row), copy.deepcopy(row), pickle.loads(pickle.dumps(row))]
    for each in (*copies, loaded, row | {"weight": 2}, {"weight": 2} | row):
        assert_has_boundaries(data.default_collate([each, each]))
    batch, sources = data.default_collate([(row | {"name": "a"}, 7)])
    assert (batch.pop("name"), sources.tolist()) == (["a"], [7])
    assert_has_boundaries(batch)


@pytest.mark.parametrize("convert", [torch.Tensor.tolist, lambda part: part.int().numpy()])
def test_stored_packs_are_collated_alike(convert):
    packs = list(pack(DOCUMENTS, 8))
    stored = [{key: convert(part) for key, part in row.items()} for row in packs]
    batch = collate_packs([row | {"attention_mask": [1] * 8} for row in stored])
    assert as_lists(batch) == as_lists(collate_packs(packs))
    assert batch["labels"].dtype == torch.int64


@pytest.mark.parametrize("convert", [copy.copy, dict])
def test_a_pack_beside_an_unpacked_row_is_refused_wherever_it_stands(convert):
    unpacked = {"input_ids": torch.arange(8), "labels": torch.arange(8)}
    row = convert(next(pack(DOCUMENTS, 8)))
    for rows in ([unpacked, row], [row, unpacked]):
        with pytest.raises(ValueError, match="every source of a mixture"):
            list(DataLoader(rows, 2))


def test_packs_that_a_table_gives_as_arrays_are_known():
    rows = [{key: part.numpy() for key, part in row.items()} for row in pack(DOCUMENTS, 8)]
    assert_has_boundaries(next(iter(DataLoader(rows, 2))))


def test_what_is_no_batch_of_packs_is_refused():
    for samples in ([], [[1, 2]], [{"input_ids": [1]}], next(pack(DOCUMENTS, 8))):
        with pytest.raises(ValueError, match="input_ids and position_ids"):
            collate_packs(samples)
    row = next(pack(DOCUMENTS, 8))
    with pytest.raises(ValueError, match="Only some"):
        collate_packs([{key: row[key] for key in KEYS[:2]}, row])
    with pytest.raises(ValueError, match="4 to 8 tokens"):
        collate_packs([next(pack(DOCUMENTS, 8)), next(pack(DOCUMENTS, 4))])
    huge = dict.fromkeys(KEYS, torch.zeros(1, dtype=torch.int64).expand(2**24))
    with pytest.raises(ValueError, match="at most 2,147,483,647 tokens"):
        collate_packs([huge] * 128)
