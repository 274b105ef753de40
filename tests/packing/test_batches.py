"""Batches of packs: their boundaries, and every way by which a loader comes to make them."""

import copy
import io
import pickle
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


def test_other_samples_with_these_keys_are_collated_as_in_torch():
    first, _ = rows = list(pack(DOCUMENTS[:4], 8))
    unmasked = {**first, "labels": first["input_ids"]}
    reordered = {key: first[key] for key in sorted(first)}
    for sample in (unmasked, reordered, {**first, "attention_mask": torch.ones(8)}):
        assert list(next(iter(DataLoader([sample] * len(rows), 2)))) == list(sample)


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
