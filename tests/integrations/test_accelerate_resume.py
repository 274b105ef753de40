"""`save_state` and `load_state`, compared with an unbroken run."""

from itertools import islice

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, skip_first_batches
from accelerate.utils import set_seed
from torch.utils import data

from seekloader import DataLoader, DataWarning, StateError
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
    for _ in loader.epochs(epochs):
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
        yield lambda: DataLoader(Noisy(24), 4, shuffle=True, shard=False)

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
    train(DataLoader(Noisy(96), 4), tmp_path, 1, save_at=(1, 2))
    for step in (1 + dist.get_rank(), None if dist.get_rank() else 2):
        accelerator = Accelerator(cpu=True)
        loader = accelerator.prepare(DataLoader(Noisy(96), 4))
        if step is not None:
            accelerator.load_state(tmp_path / str(step))
        with pytest.raises(RuntimeError, match="disagree on the loader's cursor"):
            take(loader)


@on_two
def test_a_file_from_before_the_main_process_saved_alone_is_not_loaded(tmp_path):
    def build(folder=None, **arguments):
        accelerator = Accelerator(cpu=True)
        loader = accelerator.prepare(
            DataLoader(Rows(48), 4, shuffle=True, shard=False, **arguments)
        )
        if folder is not None:
            accelerator.load_state(folder)
        return accelerator, loader

    def save_twice(folder, **arguments):
        accelerator, loader = build(**arguments)
        take(batches := iter(loader), 2 + dist.get_rank())
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        assert build(folder, **arguments)[1].position == loader.position
        accelerator.wait_for_everyone()
        take(batches, 3 - dist.get_rank())
        if accelerator.is_main_process:
            accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        return take(batches)

    assert save_twice(tmp_path / "given", seed=1) == take(build(tmp_path / "given", seed=1)[1])
    rest = save_twice(tmp_path / "drawn")
    if dist.get_rank():
        with pytest.raises(StateError, match=r"call save_state\(\) on all processes"):
            build(tmp_path / "drawn")
    else:
        assert take(build(tmp_path / "drawn")[1]) == rest


@alone
def test_a_checkpoint_without_our_state_is_refused_and_the_way_out_works(tmp_path):
    stock = Accelerator(cpu=True)
    stock.prepare(data.DataLoader(Rows(8)))
    stock.save_state(tmp_path)
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(DataLoader(Rows(8)))
    with pytest.raises(StateError, match=r"does not exist.*prepare the loader after load_state"):
        accelerator.load_state(tmp_path)
    torch.save({"_num_yielded": 3}, tmp_path / "dl_state_dict.bin")
    with pytest.raises(StateError, match="saved by another loader"):
        accelerator.load_state(tmp_path)
    accelerator = Accelerator(cpu=True)
    accelerator.load_state(tmp_path)
    assert take(skip_first_batches(accelerator.prepare(DataLoader(Rows(8))), 6)) == [[6], [7]]


@alone
def test_unordered_batches_resume_only_between_epochs(tmp_path):
    def build():
        accelerator = Accelerator(cpu=True)
        return accelerator, accelerator.prepare(DataLoader(Rows(8), 2, in_order=False))

    accelerator, loader = build()
    take(loader)
    accelerator.save_state(tmp_path)
    other, resumed = build()
    other.load_state(tmp_path)
    assert (resumed.epoch, resumed.seed) == (1, loader.seed)
    take(loader, 2)
    with pytest.warns(DataWarning, match="will refuse it"):
        accelerator.save_state(tmp_path)
    with pytest.raises(StateError, match="in_order=False"):
        other.load_state(tmp_path)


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
        for skip in (skip_first_batches, accelerator.skip_first_batches):
            with pytest.raises(RuntimeError, match="Remove the call"):
                skip(loader, skipped + 1)
            rest = skip(loader, skipped)
        assert take(rest) == whole[step : 6 * epoch + 6]
    assert take(accelerator.skip_first_batches(data.DataLoader(Rows(3)), 2)) == [[2]]


@on_two
def test_a_loop_that_leaves_its_epochs_and_evaluations_early_resumes(tmp_path):
    def run(resume=None):
        accelerator, seen = Accelerator(cpu=True), []
        loaders = DataLoader(Rows(48), 2, shuffle=True), DataLoader(Rows(24), 2)
        loader, validation = accelerator.prepare(*loaders)

        def note(rows):
            seen.append(rows)
            if resume is None:
                accelerator.save_state(tmp_path / str(len(seen)))

        if resume is not None:
            accelerator.load_state(tmp_path / str(resume))
        for _ in loader.epochs(3):
            for batch in loader:
                accelerator.backward(torch.ones((), requires_grad=True))
                if loader.position == 12:
                    break
                note(batch.tolist())
            note(take(validation, 2))
        accelerator.wait_for_everyone()
        return seen

    whole = run()
    assert (len(whole), whole[2]) == (9, whole[8])
    for step in (1, 3, 4, 6):
        assert run(step) == whole[step:]


@alone
def test_a_run_that_stops_with_a_break_keeps_its_place(tmp_path):
    def build():
        accelerator = Accelerator(cpu=True)
        return accelerator, *accelerator.prepare(DataLoader(Rows(24), 4), DataLoader(Rows(12), 4))

    accelerator, loader, validation = build()
    for _ in islice(loader, 2):
        accelerator.backward(torch.ones((), requires_grad=True))
    take(validation, 2)
    accelerator.save_state(tmp_path)
    accelerator, loader, validation = build()
    accelerator.load_state(tmp_path)
    assert (loader.position, len(take(validation))) == (8, 3)

    accelerator = Accelerator(cpu=True)
    accelerator.prepare(DataLoader(Rows(12), 4))
    with pytest.raises(StateError, match=r"length 24.*prepare the loader after load_state"):
        accelerator.load_state(tmp_path)


@alone
def test_an_evaluation_that_would_start_midway_asks(tmp_path):
    def build():
        accelerator = Accelerator(cpu=True)
        loaders = DataLoader(Rows(24), 4), DataLoader(Rows(12), 4)
        return accelerator, *accelerator.prepare(torch.nn.Linear(1, 1), *loaders)

    accelerator, _, _, second = build()
    take(second, 2)  # Nothing shows that this was no training.
    accelerator.save_state(tmp_path)
    accelerator, model, _, second = build()
    accelerator.load_state(tmp_path)
    assert len(take(second)) == 1
    model.eval()
    for goes_on, batches in ((False, 3), (True, 1)):
        accelerator.load_state(tmp_path)
        for _ in range(2):
            with pytest.raises(StateError, match=r"start at sample 8.*seek"):
                take(second)
            second.set_epoch(0)
        if goes_on:
            second.load_state_dict(second.state_dict())
        else:
            second.seek(0)
        assert len(take(second)) == batches
