"""Iterable datasets under Trainer, which reads them one batch ahead, and under Fabric."""

import json

import datasets
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch.utils.data import IterableDataset, get_worker_info

from seekloader import DataLoader, StateError
from tests.integrations.lightning import test_fabric
from tests.integrations.lightning.harness import (
    Boom,
    Stream,
    assert_resumes_everywhere,
    fit,
    module_class,
    rows_of,
    seeded,
    trainer_of,
)
from tests.integrations.lightning.test_ranks import DDP, gathered
from tests.integrations.lightning.test_resume import BATCH_AND_EPOCH_ENDS, BY_STEPS
from tests.support.data import Noisy, flat, take
from tests.support.ranks import run_ranks


class Sized(Stream):
    def __len__(self):
        return self.size


class Stateful(IterableDataset):
    """Each worker's part of `rows`, with a place of its own."""

    def __init__(self, rows):
        self.rows, self.next = rows, 0

    def __iter__(self):
        worker = get_worker_info()
        rows = self.rows[worker.id :: worker.num_workers] if worker else self.rows
        while self.next < len(rows):
            self.next += 1
            yield Noisy(0)[rows[self.next - 1]]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Once(IterableDataset):
    """Like a queue: what has been read is gone."""

    def __init__(self, size):
        self.rows = iter(range(size))

    def __iter__(self):
        yield from (row for row in self.rows)


def replayed():
    return DataLoader(Stream(10), 4)


@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (replayed, {}),
        (replayed, {"accumulate_grad_batches": 2, "package": "pytorch_lightning", **BY_STEPS}),
        (replayed, {"limit_train_batches": 2}),
        (replayed, {"limit_train_batches": 5}),
        (lambda: DataLoader(Sized(10), 4), {}),
        (lambda: DataLoader(Stateful(range(10)), 4), {"val_check_interval": 2}),
    ],
)
def test_every_checkpoint_resumes_exactly(tmp_path, make, flags):
    unbroken = assert_resumes_everywhere(tmp_path, make, lambda: DataLoader(Stream(4), 2), **flags)
    loader, limit = seeded(make), flags.get("limit_train_batches")
    plain_loop = flat(take(loader, limit) for _ in range(4))
    assert unbroken.trained() == plain_loop[: len(unbroken.trained())]


def test_with_workers(tmp_path):
    def make():
        return DataLoader(Stateful(range(8)), 2, num_workers=2)

    assert_resumes_everywhere(tmp_path, make, names=["on_train_batch_end"], max_epochs=1)


def test_hooks_may_look_at_a_stream_between_epochs(tmp_path):
    def look(module, name):
        if name in ("on_train_epoch_start", "on_train_epoch_end"):
            next(iter(module.trainer.train_dataloader))

    for make in (replayed, lambda: DataLoader(Stateful(range(10)), 4)):
        looking = assert_resumes_everywhere(tmp_path, make, hook=look)
        assert looking.events == fit(seeded(make)).events


def test_nothing_is_read_before_the_fit_has_placed_the_loader():
    assert fit(DataLoader(Once(8), 4), max_epochs=1).rows(0) == list(range(8))


def uneven(**arguments):
    rank = dist.get_rank()
    rows = Stateful(range(10 * rank, 10 * rank + 6 - 2 * rank))
    return DataLoader(rows, 2, shard=False, seed=0, **arguments)


def dealt():
    return DataLoader(Stream(9), 2, shard=True, seed=0)


def test_on_two_ranks(tmp_path):
    files = [str(tmp_path / f"{part}.jsonl") for part in range(2)]
    for part, name in enumerate(files):
        with open(name, "w") as file:
            file.writelines(json.dumps({"row": 6 * part + row}) + "\n" for row in range(6))
    rows = datasets.load_dataset(
        "json", data_files=files, split="train", streaming=True, cache_dir=tmp_path / "cache"
    )

    def hugging_face():
        return DataLoader(rows.shuffle(seed=1, buffer_size=4), 2, collate_fn=column, seed=0)

    def column(batch):
        return torch.tensor([each["row"] for each in batch])

    def check(rank):
        fabric = test_fabric.launched(2)
        for make, expected in [
            (dealt, range(9)),
            (uneven, [*range(6), *range(10, 14)]),
            (lambda: uneven(drop_last=True), [*range(4), *range(10, 14)]),
            (hugging_face, range(12)),
        ]:
            module = assert_resumes_everywhere(tmp_path, make, names=BATCH_AND_EPOCH_ENDS, **DDP)
            assert set(flat(gathered(module.rows(0)))) == set(expected)
            assert test_fabric.assert_resumes_everywhere(fabric, make, tmp_path) == module.trained()

        for loader, expected in [(dealt(), range(9)), (hugging_face(), range(12))]:
            found = trainer_of(**DDP).predict(module_class()(), loader)
            mine = rows_of(torch.cat(found).tolist())
            assert sorted(flat(gathered(mine))) == list(expected)

    run_ranks(2, check)


def test_an_exception_and_another_world_size(tmp_path):
    path = tmp_path / "on_exception.ckpt"

    def fail(module, name):
        if name == "training_step" and module.global_step == 4:
            raise Boom

    def check(rank):
        saves = {"callbacks": [OnExceptionCheckpoint(tmp_path)], "enable_checkpointing": True}
        with pytest.raises(Boom):
            fit(uneven(), hook=fail, **saves, **DDP)
        assert fit(uneven(), path=path, **DDP).trained() == fit(uneven(), **DDP).trained()[4:]

    run_ranks(2, check)
    with pytest.raises(StateError, match="Finish the epoch with the world size"):
        fit(DataLoader(Stateful(range(6)), 2), path=path)
