"""Sharded streams on other ranks, appended rows and excluded rows, under Trainer and Fabric."""

import pytest
import torch.distributed as dist
from lightning.pytorch import Callback

from seekloader import DataLoader, ShardedStream, StateError
from tests.integrations.hf_support import Reshuffling
from tests.integrations.lightning.harness import (
    Saver,
    assert_resumes_everywhere,
    fit,
    on_ranks,
    plain,
    rows_of,
    validation,
)
from tests.integrations.lightning.test_fabric import launched, train
from tests.orders.test_extension import Shuffle
from tests.support.data import Countdown, Rows, flat, take
from tests.support.ranks import run_ranks
from tests.support.shards import samples_of, stream_of

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")

SIZES = [6] * 12
STEP_ENDS = ["on_train_batch_end"]


def sharded(**options):
    """Global batches of 6, on any ranks."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    return DataLoader(stream_of(SIZES, lanes=6, window=4, **options), 6 // ranks)


def steps_of(ranks):
    return [sorted(flat(step)) for step in zip(*ranks, strict=True)]


@pytest.mark.parametrize("endless", [False, True])
def test_a_sharded_stream_resumes_on_other_ranks(tmp_path, endless):
    def run(rank, world_size, hook=None, path=None):
        flags = {"max_steps": 20, **on_ranks(world_size)}
        return fit(sharded(endless=endless), hook=hook, path=path, **flags).trained()

    whole = steps_of(run_ranks(2, run, 2, Saver(tmp_path, STEP_ENDS)))
    assert sorted(flat(whole[:12])) == samples_of(SIZES)
    assert steps_of(run_ranks(3, run, 3, None, tmp_path / "4.ckpt")) == whole[5:]
    for step in (11, 12, 15):
        alone = fit(sharded(endless=endless), path=tmp_path / f"{step - 1}.ckpt", max_steps=20)
        assert steps_of([alone.trained()]) == whole[step:]


def test_an_order_is_split_and_resumed_on_other_ranks(tmp_path):
    def make(world_size):
        return DataLoader(Rows(24), 6 // world_size, sampler=Shuffle(24), seed=0)

    def run(rank, world_size, hook=None, path=None):
        return fit(make(world_size), hook=hook, path=path, **on_ranks(world_size)).trained()

    alone = make(1)
    whole = [*map(sorted, take(alone) + take(alone))]
    assert steps_of(run_ranks(2, run, 2, Saver(tmp_path, STEP_ENDS))) == whole
    assert steps_of(run_ranks(3, run, 3, None, tmp_path / "1.ckpt")) == whole[2:]


def test_fabric_resumes_a_sharded_stream_on_other_ranks(tmp_path):
    def run(rank, world_size, folder, path):
        return train(launched(world_size), sharded(), folder, path)[0]

    whole = steps_of(run_ranks(2, run, 2, tmp_path, None))
    assert sorted(flat(whole[12:])) == samples_of(SIZES)
    assert steps_of(run_ranks(3, run, 3, None, tmp_path / "5.ckpt")) == whole[5:]


def test_new_weights_are_saved_although_lightning_reads_a_stream_ahead(tmp_path):
    def make():
        sources = [stream_of([8] * 2, first=first) for first in (0, 2)]
        return DataLoader(ShardedStream.mix(sources, [1, 0]), 2)

    def steer(module, name):
        if name == "on_train_batch_end" and module.global_step == 2:
            module.trainer.train_dataloader.dataset.set_weights([0, 1])

    whole = assert_resumes_everywhere(tmp_path, make, names=STEP_ENDS, hook=steer, max_steps=6)
    assert [min(rows) >= 2000 for rows in whole.trained()] == [False] * 3 + [True] * 3


@pytest.mark.parametrize("steps", [2, 4], ids=["in mid-epoch", "at the epoch's end"])
def test_a_fit_goes_on_over_appended_rows(steps):
    first = fit(plain(16, shuffle=True), validation(), max_steps=steps)
    first.trainer.save_checkpoint("a.ckpt")
    with pytest.raises(StateError, match="appended=True"):
        fit(plain(26, shuffle=True), path="a.ckpt")
    rest = fit(plain(26, shuffle=True, appended=True), validation(), path="a.ckpt")
    assert sorted(first.rows(0) + rest.rows(0)) == list(range(26 if steps == 2 else 16))
    assert sorted(rest.rows(1)) == list(range(26))
    kinds = [event[0] for event in rest.events if event[1] == 1]
    assert kinds == ["start", *["train"] * 7, "validate", "end"]
    if steps == 2:
        assert [event[2] for event in rest.events[:5]] == [2, 3, 4, 5, 6]
        assert rest.events[5][:2] == ("validate", 0)


def test_fabric_goes_on_over_appended_rows(tmp_path):
    fabric = launched()
    first = train(fabric, plain(16, shuffle=True), tmp_path, epochs=1)[0][:2]
    longer = plain(26, shuffle=True, appended=True)
    rest = train(fabric, longer, path=tmp_path / "2.ckpt", epochs=1)[0]
    assert sorted(flat(first + rest)) == list(range(26))


def excluding(rows):
    def hook(module, name):
        if name == "on_train_batch_end" and module.trainer.fit_loop.total_batch_idx == 1:
            module.trainer.train_dataloader.exclude(rows)

    return hook


@pytest.mark.parametrize(
    ("rows", "accumulation"),
    [(range(4), 1), (range(10, 19), 1), (range(4, 14), 2), (range(8, 24), 1)],
    ids=["past", "coming", "both", "all that are left"],
)
def test_a_hook_may_exclude_rows(tmp_path, rows, accumulation):
    flags = {"hook": excluding(rows), "accumulate_grad_batches": accumulation}
    names = [*STEP_ENDS, "on_train_epoch_end"]
    module = assert_resumes_everywhere(tmp_path, lambda: plain(24), validation, names, **flags)
    kept = [row for row in range(24) if row not in rows]
    assert module.rows(0) == [*range(8), *(row for row in kept if row >= 8)]
    assert module.rows(1) == kept
    for epoch in range(2):
        events = [event for event in module.events if event[1] == epoch]
        batches = -(-len(module.rows(epoch)) // 4)
        assert [event[0] for event in events] == ["start", *["train"] * batches, "validate", "end"]
        assert [event[2] for event in events[1:-2]] == list(range(batches))


def test_rows_are_excluded_on_two_ranks_and_from_one_of_two_loaders():
    def run(rank):
        return fit(plain(24, 2), hook=excluding(range(10, 18)), **on_ranks(2)).trained()

    kept = [*range(10), *range(18, 24)]
    assert flat(steps_of(run_ranks(2, run))) == kept * 2

    def hook(module, name):
        if name == "on_train_batch_end" and module.global_step == 1:
            module.trainer.train_dataloader["long"].exclude(range(10, 18))

    module = fit({"long": plain(24), "short": plain(8)}, validation(), hook=hook, max_epochs=1)
    assert rows_of(flat(step["long"] for step in module.trained())) == kept
    assert module.events[-2][0] == "validate"


def test_a_train_loader_that_nobody_would_commit_for_is_refused():
    with pytest.raises(ValueError, match="Leave auto_commit=False out"):
        fit(plain(auto_commit=False))


def test_a_sampler_that_draws_its_order_in_set_epoch_resumes(tmp_path):
    def make():
        return plain(6, 1, batch_sampler=Reshuffling(6))

    names = [*STEP_ENDS, "on_train_epoch_start", "on_train_epoch_end"]
    assert_resumes_everywhere(tmp_path, make, names=names)


class Unsized:
    def __iter__(self):
        return iter(range(16))


def resizing_in(hook):
    def resize(module, name):
        if name == hook and module.current_epoch == 1:
            module.trainer.train_dataloader.batch_size = 2

    return resize


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: plain(16), 1.0),
        (lambda: plain(16), 3),
        (lambda: plain(16, sampler=Countdown(16)), 1.0),
        (lambda: plain(16, sampler=Unsized()), 1.0),
    ],
    ids=["table", "limited", "custom sampler", "read ahead"],
)
def test_the_batch_size_may_change_between_epochs(tmp_path, make, limit):
    flags = {"hook": resizing_in("on_train_epoch_start"), "limit_train_batches": limit}
    whole = assert_resumes_everywhere(tmp_path, make, names=STEP_ENDS, **flags)
    sizes = [len(batch) for batch in whole.trained()]
    assert sizes == ([4] * 3 + [2] * 3 if limit == 3 else [4] * 4 + [2] * 8)


def test_the_batch_size_may_change_as_a_resumed_fit_starts():
    class Resizing(Callback):
        def on_train_start(self, trainer, module):
            trainer.train_dataloader.batch_size = 2

    fit(plain(16, sampler=Countdown(16)), max_steps=2).trainer.save_checkpoint("a.ckpt")
    flags = {"path": "a.ckpt", "max_epochs": 1, "callbacks": [Resizing()]}
    rest = fit(plain(16, sampler=Countdown(16)), **flags)
    assert rest.trained() == [[7, 6], [5, 4], [3, 2], [1, 0]]


def test_the_batch_size_cannot_change_in_mid_epoch():
    loader = plain(16)
    with pytest.raises(RuntimeError, match="counted this epoch's steps"):
        fit(loader, hook=resizing_in("on_train_batch_end"))
    loader.batch_size = 2  # The fit is over.


def test_under_fabric_the_batch_size_may_change_in_mid_epoch():
    loader, seen = launched(1).setup_dataloaders(plain(8)), []
    for batch in loader:
        seen.append(batch.tolist())
        loader.batch_size = 2
    assert seen == [[0, 1, 2, 3], [4, 5], [6, 7]]
