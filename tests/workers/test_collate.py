"""The fast paths give exactly what torch's loader gives."""

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data._utils.collate import default_collate_fn_map

from seekloader import DataLoader
from seekloader.workers.collate import is_table, select_rows
from tests.workers.test_transport import Pair, Tagged, assert_same


def assert_as_in_torch(dataset, **arguments):
    expected = list(data.DataLoader(dataset, **arguments))
    found = list(DataLoader(dataset, **arguments))
    assert_same(found, expected)
    for ours, theirs in zip(*map(torch.utils._pytree.tree_leaves, (found, expected)), strict=True):
        if isinstance(theirs, torch.Tensor):
            assert ours.is_contiguous() == theirs.is_contiguous()


def table(rows=10):
    numbers = torch.arange(rows * 24.0).reshape(rows, 2, 3, 4)
    columns = (numbers, numbers[:, 0, 0, 0].long(), numbers[:, 0].mT.bfloat16(), numbers > 9)
    return data.TensorDataset(*columns)


class Doubled(data.TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * value for value in super().__getitem__(index))


class Together(data.TensorDataset):
    def __getitems__(self, indices):
        return [(-index,) for index in indices]


class Renamed(data.TensorDataset):
    pass


IMAGES = torch.arange(240.0).reshape(10, 2, 4, 3)
TABLES = {
    "plain": table(),
    "subclass": Renamed(torch.arange(10)),
    "own __getitem__": Doubled(torch.arange(10)),
    "own __getitems__": Together(torch.arange(10)),
    "subsets": data.Subset(data.Subset(table(), [9, 7, 5, 3, 1, 0]), np.array([4, 0, 2, 5, 1])),
    "subset by tensor": data.Subset(table(), torch.tensor([3, 1, 2])),
    "negative subset": data.Subset(table(), [-1, 2, -3]),
    "channels last": data.TensorDataset(IMAGES.permute(0, 3, 1, 2)),
    "tensor subclass": data.TensorDataset(IMAGES.as_subclass(Tagged)),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", TABLES)
def test_tensor_datasets(name, workers):
    assert_as_in_torch(TABLES[name], batch_size=4, num_workers=workers)


@pytest.mark.parametrize(
    "arguments",
    [
        {"batch_size": None},
        {"batch_size": 3, "collate_fn": list},
        {"batch_size": 2, "sampler": [1, -1, 3, 3]},
        {"batch_sampler": [[[0, 1], [2, 3]]]},
    ],
)
def test_other_ways_to_read_a_tensor_dataset(arguments):
    assert_as_in_torch(table(), **arguments)


def test_the_usual_tables_take_the_fast_path():
    for name in ("plain", "subclass", "subsets"):
        assert is_table(TABLES[name])
        assert select_rows(TABLES[name], [0, 1]) is not None


def test_gradients_flow_into_a_table_and_batches_do_not_alias_it():
    weights, labels = torch.ones(4, 2, requires_grad=True), torch.zeros(4)
    next(iter(DataLoader(data.TensorDataset(weights), 2)))[0].sum().backward()
    assert weights.grad.sum() == 4
    next(iter(DataLoader(data.TensorDataset(labels), 4)))[0].add_(1)
    assert not labels.any()


def test_a_row_outside_the_table_is_named():
    with pytest.raises(IndexError, match="dataset index 12 at step 1"):
        list(DataLoader(table(), 2, sampler=[0, 1, 2, 12]))


@pytest.mark.parametrize("workers", [0, 1])
def test_the_users_entry_in_torchs_collate_map_is_respected(monkeypatch, workers):
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda rows, **_: len(rows))
    assert_as_in_torch(table(), batch_size=4, num_workers=workers)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("width", [2, 250])
def test_rows_of_all_kinds(width, workers):
    def row(index):
        image = torch.full((width, width, 3), float(index))
        return {
            "image": image.permute(2, 0, 1),
            "array": image.numpy()[0],
            "subclass": image.as_subclass(Tagged),
            "nested": Pair([index, 0.5], ("a", np.int16(index))),
            "scalar": torch.tensor(index),
            "empty": torch.empty(0, 2),
        }

    assert_as_in_torch([row(index) for index in range(3)], batch_size=2, num_workers=workers)


@pytest.mark.parametrize("odd", [None, "dtype", "layout", "grad"])
def test_large_batches_without_workers_are_torchs_and_may_be_kept(odd):
    images = list(torch.arange(6 * 2.0**19).reshape(6, 2, 512, 512))
    if odd == "dtype":
        images[1] = images[1].double() / 3
    elif odd == "layout":
        images = [image.mT for image in images]
    elif odd == "grad":
        images[1] = images[1].clone().requires_grad_()
    rows = [{"id": index, "name": "a", "inner": {"x": x}} for index, x in enumerate(images)]
    assert_as_in_torch(rows, batch_size=2)
    assert_as_in_torch(images, batch_size=2)


@pytest.mark.parametrize("rows", [[3, -1, 2**63 - 1], [1, True], [1, 2.5], [1, np.int8(2)]])
def test_integers_become_the_tensor_that_torch_makes(rows):
    expected, found = data.default_collate(rows), next(iter(DataLoader(rows, len(rows))))
    assert found.dtype == expected.dtype and torch.equal(found, expected)
    assert found.resize_(99).shape == (99,)
    with torch.device("meta"):
        assert next(iter(DataLoader(rows, len(rows), rng=None))).is_meta
