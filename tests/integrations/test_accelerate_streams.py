"""Iterable datasets under Accelerate."""

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, skip_first_batches
from torch.utils import data

from seekloader import DataLoader, StateError
from tests.integrations.hf_support import Scenarios, launch, shuffled_stream
from tests.support.data import flat

on_two = Scenarios(2)


class Stream(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return ({"row": row} for row in self.rows)


def own_stream():
    """Rank 0 has a batch more than rank 1."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    return DataLoader(Stream(range(100 * rank, 100 * rank + 15 - 4 * rank)), 4, shard=False)


def run(loader, folder, save_at=None, resume=False):
    accelerator = Accelerator(gradient_accumulation_steps=100)
    accelerator.prepare(loader)
    if resume:
        accelerator.load_state(folder)
    steps = []
    for _ in loader.epochs(3):
        for batch in loader:
            with accelerator.accumulate():
                rows = accelerator.gather_for_metrics(batch["row"]).tolist()
                steps.append((rows, accelerator.sync_gradients))
            if len(steps) == save_at:
                accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    return steps


@on_two
def test_streams_are_split_once_gathered_and_resumed(tmp_path):
    for make, rows in (
        (lambda: DataLoader(Stream(range(21)), 4), range(21)),
        (own_stream, [*range(15), *range(100, 111)]),
        (lambda: DataLoader(shuffled_stream(40), 4), range(40)),
    ):
        whole = run(make(), tmp_path, save_at=6)
        epoch = whole[: len(whole) // 3]
        assert sorted(flat(step for step, _ in epoch)) == list(rows)
        assert [sync for _, sync in epoch] == [False] * (len(epoch) - 1) + [True]
        assert run(make(), tmp_path, resume=True) == whole[6:]


def test_streams_of_each_ranks_own_are_refused_on_other_ranks(tmp_path):
    launch(2, lambda: run(own_stream(), tmp_path, save_at=2))

    def alone():
        with pytest.raises(StateError, match="2"):
            run(own_stream(), tmp_path, resume=True)

    launch(1, alone)


@on_two
def test_a_stream_that_is_split_already_is_not_split_again():
    with pytest.raises(RuntimeError, match="shard=False"):
        list(Accelerator().prepare(DataLoader(Stream(range(dist.get_rank(), 64, 2)), 2)))


@on_two
def test_a_loss_on_padding_is_in_no_metric():
    accelerator, rank = Accelerator(), dist.get_rank()
    loader = accelerator.prepare(own_stream())
    losses = [accelerator.gather_for_metrics(torch.tensor(rank)).tolist() for _ in loader]
    assert losses == [[0, 1]] * 3 + [[0]]
    assert [accelerator.gather_for_metrics([rank]) for _ in loader] == losses


@on_two
def test_a_restored_stream_keeps_its_skip_first_batches(tmp_path):
    whole = run(DataLoader(Stream(range(21)), 2), tmp_path, save_at=2)
    accelerator = Accelerator()
    loader = accelerator.prepare(DataLoader(Stream(range(21)), 2))
    accelerator.load_state(tmp_path)
    with pytest.raises(RuntimeError, match="skip samples twice"):
        skip_first_batches(loader, 1)
    rest = [
        accelerator.gather_for_metrics(b["row"]).tolist() for b in skip_first_batches(loader, 2)
    ]
    assert rest == [rows for rows, _ in whole[2:6]]
