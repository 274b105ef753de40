"""Loading verl's data files: ours on any layout, and those that torchdata wrote."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from seekloader.core.errors import DataWarning, StateError
from seekloader.core.state import decode
from seekloader.integrations.verl._loader import DataLoader
from seekloader.loading import control
from seekloader.loading.control import torchdata

_BY_HAND = (
    "Or convert the file: load it into a seekloader.DataLoader built as verl builds it, with "
    "load_state_dict(state, epoch=..., world_size=...), and save state_dict() in its place."
)


def load_ppo_checkpoint(original: Callable[..., Any], trainer: Any, *args: Any, **kw: Any) -> Any:
    loader = _our_loader(trainer)
    with loader._holding_states() as states:
        result = original(trainer, *args, **kw)
    step, settings = getattr(trainer, "global_steps", 0), trainer.config.trainer
    if not (step or states):
        return result
    folder = Path(settings.default_local_dir, f"global_step_{step}")
    if settings.resume_mode == "resume_path":
        folder = Path(settings.resume_from_path)
    file = folder / "data.pt"
    if not states and file.exists():
        # RayPPOTrainer skips the file at an epoch's end, and so goes back to the first shuffle.
        states.append(_read(file))
    per_epoch = getattr(trainer, "steps_per_epoch", None)
    if not states:
        loader.seek(step // (per_epoch or len(loader)))
        return result
    state, lacking = states[-1], {}
    with _naming(file):
        if torchdata.is_torchdata_state(state):
            # PPO's shuffle is in the state, so the epoch only numbers the later ones.
            size = torchdata.read(state).batch_size or _batch_size(loader)
            per_epoch = per_epoch or len(loader.dataset) // size  # type: ignore[arg-type]
            lacking = {"epoch": max(step - 1, 0) // max(per_epoch, 1), "world_size": 1}
        _load(loader, state, step, lacking)
    return result


def load_sft_checkpoint(original: Callable[..., Any], handler: Any, *args: Any, **kw: Any) -> Any:
    loader = _our_loader(handler)
    step = original(handler, *args, **kw)
    if handler.mode.name == "SPMD":  # All ranks are here, resuming or not.
        control.verify(loader)
    return step


def load_sft_state(original: Callable[..., Any], handler: Any, checkpoint_path: str) -> None:
    loader, step, folder = _our_loader(handler), handler.resume_global_step, Path(checkpoint_path)
    names = (re.fullmatch(r"data_(\d+)\.pt", name) for name in os.listdir(folder))
    ranks = sorted(int(name[1]) for name in names if name)
    if not ranks:
        original(handler, checkpoint_path)  # It warns that the epoch starts over.
        return
    # All ranks save the same place. A higher rank's file may be left from an earlier, wider run.
    file = folder / f"data_{ranks[0]}.pt"
    state = _read(file)
    with _naming(file):
        foreign = torchdata.is_torchdata_state(state)
        lacking = _sft_facts(loader, state, step, ranks) if foreign else {}
        _load(loader, state, step, lacking)
    if shift := loader.epoch - step // len(loader):
        _shift_epochs(loader.sampler, shift)


def _sft_facts(loader: DataLoader[Any], state: Any, step: int, ranks: list[int]) -> dict[str, int]:
    """What torchdata's state lacks, read from the checkpoint and checked against this run."""
    found, world_size = torchdata.read(state), len(ranks)
    size, total = found.batch_size or 0, _global_batch(loader)
    # verl rounds data.train_batch_size down to a multiple of the ranks, then as now.
    configured = range(total, total + loader.topology.world_size)
    if ranks[-1] != world_size - 1 or all(n // world_size != size for n in configured):
        raise StateError(
            f"torchdata did not save the world_size. The folder has the data files of ranks "
            f"{ranks}, with batches of {size}, which do not add up to data.train_batch_size "
            f"({total}). Put the files of all ranks, and no others, in the folder, and keep the "
            f"saved run's train_batch_size until the next checkpoint. {_BY_HAND}"
        )
    per_epoch = len(loader.dataset) // world_size // size  # type: ignore[arg-type]
    done = found.batches + found.later_batches
    if not per_epoch or done > step or (step - done) % per_epoch:
        raise StateError(
            f"torchdata did not save the epoch, and step {step} does not tell it: this state is "
            f"{done} steps into an epoch of {per_epoch}. Resume on the data of the saved run. "
            + _BY_HAND
        )
    return {"epoch": (step - done) // per_epoch, "world_size": world_size}


def _load(loader: DataLoader[Any], state: Any, step: int, lacking: dict[str, int]) -> None:
    loader.load_state_dict(state, step=step, **lacking)
    now = _global_batch(loader)
    if lacking:
        then = (torchdata.read(state).batch_size or 0) * lacking["world_size"]
    else:
        history = decode(state).place.history
        then = history[-1].layout.batch_size * history[-1].layout.world_size if history else 0
    if then not in (0, now):
        warnings.warn(
            f"The loader's global batch was {then} and is now {now}. The data goes on exactly, but "
            f"verl ends a run by its step count, as if all {step} steps so far had had the new "
            f"size. Epoch {loader.epoch} has {loader.remaining} batches left, and each later one "
            f"has {len(loader)}. Set trainer.total_training_steps to the step that the run should "
            "end on, and trainer.total_epochs high enough not to end it sooner.",
            DataWarning,
            stacklevel=2,
        )


def _shift_epochs(sampler: Any, shift: int) -> None:
    """verl works its epoch out from the step, which is wrong once the batch size has changed."""
    set_epoch = sampler.set_epoch

    def shifted(epoch: int) -> None:
        set_epoch(epoch if control.loader_is_calling() else epoch + shift)

    sampler.set_epoch = shifted


def _our_loader(owner: Any) -> DataLoader[Any]:
    loader = owner.train_dataloader
    if not isinstance(loader, DataLoader):
        kind = type(loader)
        raise RuntimeError(
            f"seekloader.integrations.verl is on, but this trainer built a {kind.__module__}."
            f"{kind.__name__}. In a trainer that builds its own loader, use "
            "seekloader.integrations.verl.DataLoader. Otherwise this version of verl is not "
            "supported, or the trainer was started before that module was imported: name it in "
            "VERL_USE_EXTERNAL_MODULES."
        )
    return loader


def _batch_size(loader: DataLoader[Any]) -> int:
    return loader.batch_size or 1


def _global_batch(loader: DataLoader[Any]) -> int:
    return _batch_size(loader) * loader.topology.world_size


def _read(file: Path) -> Any:
    # As verl reads it: a custom sampler's state may hold any object.
    return torch.load(file, map_location="cpu", weights_only=False)


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except StateError as error:
        raise StateError(
            f"Cannot resume from {file}: {error} In verl, move the data file(s) out of that folder "
            "to keep the model and start the epoch over."
        ) from error
