"""`save_state` and `load_state`, compared with an unbroken run."""

import warnings

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils import data

from seekloader import DataLoader, StateError
from tests.integrations.hf_support import OwnShare, Scenarios, launch, native_samplers
from tests.support.data import Noisy, Rows, flat, take

on_two, alone = Scenarios(2), Scenarios(1)


def train(loader, folder, epochs, save_at=(), resume=None):
    """Returns the gathered batches by step, and the final weights."""
    accelerator = Accelerator(cpu=True)
    set_seed(dist.get_rank() if dist.is_initialized() else 0)
    model = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.LazyLinear(1, dtype=torch.float64))
    model(torch.zeros(4, dtype=torch.float64))
    optimizer = torch.optim.Adam(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if resume is not None:
        accelerator.load_state(folder / str(resume))
    steps = {}
    for _ in range(loader.epoch, epochs):
        for batch in loader:
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            step = loader.last_batch.step + 1
            steps[step] = accelerator.gather_for_metrics(batch).tolist()
            if step in save_at:
                accelerator.save_state(folder / str(step))
                accelerator.wait_for_everyone()
    return steps, [parameter.tolist() for parameter in model.parameters()]


def after(steps, start):
    return {step: batch for step, batch in steps.items() if step > start}


@on_two
def test_a_resume_gives_the_same_batches_and_weights(tmp_path):
    def loader(workers):
        return DataLoader(Noisy(96), 4, shuffle=True, num_workers=workers)

    steps, weights = train(loader(2), tmp_path, 3, save_at=(1, 12, 29))
    assert len(after(steps, 29)) == 7  # step 5 of the third epoch
    for start, workers in ((1, 0), (12, 0), (29, 1)):
        assert train(loader(workers), tmp_path, 3, resume=start) == (after(steps, start), weights)


def test_a_resume_on_another_layout_goes_on_with_the_same_samples(tmp_path):
    def run(batch_size, **arguments):
        loader = DataLoader(Noisy(50), batch_size, shuffle=True, rng="sample")
        return train(loader, tmp_path, 3, **arguments)[0]

    steps = launch(2, lambda: run(4, save_at=(9,)))[0]
    for world_size, batch_size in ((1, 5), (3, 4)):
        resumed = launch(world_size, lambda size=batch_size: run(size, resume=9))[0]
        assert flat(resumed.values()) == flat(after(steps, 9).values())


@on_two
def test_every_native_sampler_resumes(tmp_path):
    for make in native_samplers():
        steps, _ = train(DataLoader(**{**make(4), "dataset": Noisy(48)}), tmp_path, 2, save_at=(2,))
        resumed, _ = train(DataLoader(**{**make(4), "dataset": Noisy(48)}), tmp_path, 2, resume=2)
        assert resumed == after(steps, 2)


def test_each_rank_gets_its_own_state_back(tmp_path):
    def loaders():
        rank = dist.get_rank() if dist.is_initialized() else 0
        yield lambda: DataLoader(Noisy(48), 4, sampler=OwnShare(48, rank, 2), shard=False)
        yield lambda: DataLoader(Noisy(24), 4, shuffle=True, seed=rank, shard=False)

    def same_ranks():
        for number, loader in enumerate(loaders()):
            folder = tmp_path / str(number)
            expected, weights = train(loader(), folder, 3, save_at=(8,))
            assert train(loader(), folder, 3, resume=8) == (after(expected, 8), weights)

    def other_ranks():
        with pytest.raises(StateError, match="only resume on the ranks"):
            train(next(loaders())(), tmp_path / "0", 3, resume=8)

    launch(2, same_ranks)
    launch(1, other_ranks)


@on_two
def test_the_main_process_may_save_alone(tmp_path):
    def build():
        accelerator = Accelerator(cpu=True)
        loaders = DataLoader(Rows(24), 4), DataLoader(Rows(8), 4, shard=False)
        return accelerator, *accelerator.prepare(*loaders)

    accelerator, loader, _ = build()
    take(loader, 2)
    if accelerator.is_main_process:
        accelerator.save_state(tmp_path)
    accelerator.wait_for_everyone()
    accelerator, loader, whole = build()
    accelerator.load_state(tmp_path)
    assert (loader.position, take(whole)) == (16, [[0, 1, 2, 3], [4, 5, 6, 7]])


def test_a_folder_that_is_used_again_keeps_no_old_state(tmp_path):
    def save(steps):
        accelerator = Accelerator(cpu=True)
        take(accelerator.prepare(DataLoader(Rows(24), 4, shard=False)), steps)
        accelerator.save_state(tmp_path)

    def load():
        accelerator = Accelerator(cpu=True)
        loader = accelerator.prepare(DataLoader(Rows(24), 4, shard=False))
        accelerator.load_state(tmp_path)
        return loader.position

    launch(2, save, 2)
    launch(1, save, 3)
    assert launch(2, load) == [12, 12]


@on_two
def test_ranks_that_load_different_places_are_stopped(tmp_path):
    train(DataLoader(Noisy(24), 4), tmp_path, 1, save_at=(1, 2))
    with pytest.raises(RuntimeError, match="disagree on the loader's cursor"):
        train(DataLoader(Noisy(24), 4), tmp_path, 1, resume=1 + dist.get_rank())


@alone
def test_a_checkpoint_without_our_state_is_not_passed_over_in_silence(tmp_path):
    stock = Accelerator(cpu=True)
    stock.prepare(data.DataLoader(Rows(8)))
    stock.save_state(tmp_path)
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(DataLoader(Rows(8)))
    with pytest.warns(UserWarning, match=r"not restored.*loader.seek"):
        accelerator.load_state(tmp_path)
    torch.save({"_num_yielded": 3}, tmp_path / "dl_state_dict.bin")
    with pytest.raises(StateError, match="saved by another loader"):
        accelerator.load_state(tmp_path)


@on_two
def test_the_usual_loop_may_keep_its_skip_first_batches(tmp_path):
    def build():
        accelerator = Accelerator(cpu=True)
        return accelerator, accelerator.prepare(DataLoader(Rows(21), 2, shuffle=True))

    accelerator, loader = build()
    whole = []
    for _ in range(2):
        for batch in loader:
            whole.append(batch.tolist())
            accelerator.save_state(tmp_path / str(len(whole)))
    accelerator.wait_for_everyone()
    for step in (1, 5, 6, 8):
        accelerator, loader = build()
        accelerator.load_state(tmp_path / str(step))
        epoch, skipped = divmod(step, len(loader))
        with pytest.raises(RuntimeError, match="Remove the call"):
            accelerator.skip_first_batches(loader, skipped + 1)
        rest = accelerator.skip_first_batches(loader, skipped)
        assert take(rest) == whole[step : 6 * epoch + 6]
    take(loader, 2)  # After a pass that was left, the next one would skip nothing.
    with pytest.raises(RuntimeError, match="Remove the call"):
        accelerator.skip_first_batches(loader, 2)
    assert take(accelerator.skip_first_batches(data.DataLoader(Rows(3)), 2)) == [[2]]


@alone
def test_an_evaluation_that_would_start_midway_is_warned_of(tmp_path):
    def build():
        accelerator = Accelerator(cpu=True)
        loaders = DataLoader(Rows(24), 4), DataLoader(Rows(12), 4)
        return accelerator, *accelerator.prepare(torch.nn.Linear(1, 1), *loaders)

    def restored(training):
        accelerator, model, _, second = build()
        accelerator.load_state(tmp_path)
        model.train(training)
        return second

    accelerator, _, _, second = build()
    take(second, 2)
    accelerator.save_state(tmp_path)
    with pytest.warns(UserWarning, match=r"starts at sample 8.*seek\(0\)"):
        take(restored(training=False))
    with warnings.catch_warnings(action="error"):
        assert len(take(restored(training=True))) == 1
        (second := restored(training=False)).seek(0)
        assert len(take(second)) == 3

    accelerator = Accelerator(cpu=True)
    accelerator.prepare(DataLoader(Rows(12), 4))
    with pytest.raises(StateError, match=r"length 24.*prepare the loader after load_state"):
        accelerator.load_state(tmp_path)
