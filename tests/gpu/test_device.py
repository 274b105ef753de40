"""`device=`, on the device under test."""

from dataclasses import dataclass

import pytest
import torch

from seekloader import DataLoader, ShardedStream
from tests.gpu.support import apart
from tests.gpu.test_loading import Images, OnDevice, Stream
from tests.support.data import Rows, take


def kinds(rows):
    shards = [range(start, start + 16) for start in range(0, len(rows), 16)]
    return rows, Stream(rows), ShardedStream(shards, lambda shard: (rows[i] for i in shard))


def hold_up(device):
    """The step's kernels wait in line while the loader goes on."""
    if device == "cuda":
        torch.cuda._sleep(50_000_000)


@pytest.mark.parametrize("workers", [0, 2])
@apart
def test_a_batch_is_whole_when_the_step_reads_it_though_the_loop_has_dropped_it(device, workers):
    for dataset in kinds(Images(64)):
        extremes = []
        for batch in DataLoader(dataset, 2, num_workers=workers, device=device):
            assert batch.device.type == device
            first = batch.flatten(1).amin(1)  # at once, which shows a copy that is not waited for
            hold_up(device)
            extremes.append(torch.stack([first, *batch.flatten(1).aminmax(dim=1)], 1))
        found = torch.cat(extremes).tolist()
        assert sorted(found) == [[row] * 3 for row in range(64)]


@pytest.mark.parametrize("workers", [0, 2])
@apart
def test_a_state_counts_no_batch_that_is_only_copied(device, workers):
    for dataset in kinds(Rows(32)):
        loader = DataLoader(dataset, 4, num_workers=workers, seed=0, device=device)
        batches, states = zip(*((b.tolist(), loader.state_dict()) for b in loader), strict=True)
        loader.load_state_dict(states[2])
        assert take(loader) == list(batches[3:])


@dataclass
class Parts:
    ids: torch.Tensor
    others: list


def mixed(rows):
    from transformers import BatchEncoding

    ids = torch.tensor(rows)
    odd = [ids[:1].expand(3), ids[::2], ids.to_sparse(), ids.double().requires_grad_()]
    packed = torch.nn.utils.rnn.pack_sequence([ids])
    return BatchEncoding({"ids": ids}), Parts(ids, odd), packed, "name"


@pytest.mark.parametrize("workers", [0, 1])
@apart
def test_custom_batches(device, workers):
    expected = [mixed([row, row + 1]) for row in range(0, 8, 2)]
    loader = DataLoader(Rows(8), 2, num_workers=workers, collate_fn=mixed, device=device)

    def tensors(batch):
        return batch[0]["ids"], batch[1].ids, *batch[1].others, batch[2].data

    for batch, plain in zip(loader, expected, strict=True):
        assert list(map(type, batch)) == list(map(type, plain))
        assert batch[2].batch_sizes.is_cpu
        for there, here in zip(tensors(batch), tensors(plain), strict=True):
            assert there.device.type == device
            assert torch.equal(there.to_dense().cpu(), here.to_dense())


@apart
def test_rows_that_are_on_the_device_already(device):
    for more in ({}, {"num_workers": 1, "multiprocessing_context": "spawn"}):
        loader = DataLoader(OnDevice(8, device), 2, device=device, **more)
        assert [row for batch in loader for row in batch[:, 0].tolist()] == list(range(8))
