"""`device=` with the batches of other libraries, which have a `to` of their own."""

import torch
from tensordict import TensorDict
from torch_geometric.data import Batch, Data
from transformers import BatchEncoding

from seekloader import DataLoader
from tests.device.conftest import gpus  # noqa: F401
from tests.support.data import Rows, flat


def graphs(rows):
    edges = torch.zeros(2, 1, dtype=torch.long)
    return Batch.from_data_list([Data(torch.tensor([[row]]), edges, name="a") for row in rows])


def encoding(rows):
    return BatchEncoding({"x": torch.tensor(rows)})


def tensor_dict(rows):
    return TensorDict({"x": torch.tensor(rows)}, [len(rows)])


def test_they_keep_their_class_and_the_datasets_own_stay():
    for collate in (graphs, encoding, tensor_dict):
        own = collate([1, 2])
        (batch,) = DataLoader([own], None, collate_fn=lambda row: row, device="meta")
        assert type(batch) is type(own)
        assert batch["x"].is_meta
        assert own["x"].is_cpu


def test_their_tensors_are_copied_on_the_side_stream(gpus):  # noqa: F811
    for collate in (graphs, encoding):
        gpus.copies.clear()
        loader = DataLoader(Rows(12), 3, collate_fn=collate, num_workers=1, device="cuda")
        read = [gpus.read(batch["x"]) for batch in loader]
        gpus.finish(copies_first=True)
        assert flat(read) == list(range(12))
        assert {3, 6, 9} <= set(gpus.copies)
