"""The loader that verl's trainers get, and loading its data files: ours, and torchdata's."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset, DistributedSampler

import seekloader
from seekloader import Driver, RandomSampler, StateError, Topology
from seekloader.integrations.common import way_out
from seekloader.loader.driver import TorchdataInfo
from seekloader.objects.recognise import calls_from, owners

_RESTART = "restart_epoch"
_START_OVER = (
    f"To keep the model and start the epoch over, create an empty file named {_RESTART} in that "
    "folder."
)
_SFT_MODULES = ("verl.trainer.sft_trainer", "verl.trainer.sft_trainer_ray")
_BY_HAND = (
    "Or convert the file: load it into a seekloader.DataLoader built as verl builds it, with "
    "load_state_dict(state, epoch=..., world_size=...), and save state_dict() in its place."
)


T_co = TypeVar("T_co", covariant=True)


class DataLoader(seekloader.DataLoader[T_co]):
    """`seekloader.DataLoader`, for the arguments that verl gives to `StatefulDataLoader`.

    Torchdata's RandomSampler is replaced by ours, with its generator's seed. Only a
    `DistributedSampler` splits the data: without one, verl has a single controller that reads it
    all, whatever process group that controller is in. Any thread may save it.

    Example::

        >>> from seekloader.integrations.verl import DataLoader
        >>> len(DataLoader(range(8), batch_size=2, drop_last=True))
        4
    """

    _held: list[Any] | None = None

    def __init__(self, dataset: Dataset[T_co], *args: Any, **kwargs: Any) -> None:
        sampler: Any = kwargs.get("sampler")
        if not isinstance(sampler, DistributedSampler):
            kwargs.setdefault("topology", Topology(0, 1))
        kind = type(sampler)  # A subclass from elsewhere has an order of its own.
        if kind.__name__ == "RandomSampler" and kind.__module__.startswith("torchdata."):
            kwargs["sampler"] = RandomSampler(
                sampler.data_source,
                sampler.replacement,
                None if sampler.num_samples == len(sampler.data_source) else sampler.num_samples,
                seed=sampler.generator.initial_seed(),
            )
        super().__init__(dataset, *args, **kwargs)
        Driver(self).bind(
            seed=sampler.seed if isinstance(sampler, DistributedSampler) else None,
            any_thread=True,  # Prompts that are in flight are verl's to save.
            resizes="never",
        )

    def load_state_dict(self, state: Any, **lacking: Any) -> None:
        if self._held is None:
            super().load_state_dict(state, **lacking)
        else:
            self._held.append(state)

    @contextmanager
    def _holding_states(self) -> Iterator[list[Any]]:
        """Collect the states that verl loads, until its step number is known."""
        self._held = []
        try:
            yield self._held
        finally:
            self._held = None


def load_ppo_checkpoint(original: Callable[..., Any], trainer: Any, *args: Any, **kw: Any) -> Any:
    loader = _our_loader(trainer)
    for each in (loader, getattr(trainer, "val_dataloader", None)):
        if isinstance(each, DataLoader):
            Driver(each).bind(seed=trainer.config.data.get("seed"))
    with loader._holding_states() as states:
        result = original(trainer, *args, **kw)
    step, settings = getattr(trainer, "global_steps", 0), trainer.config.trainer
    if not (step or states):
        return result
    folder = Path(settings.default_local_dir, f"global_step_{step}")
    if settings.resume_mode == "resume_path":
        folder = Path(settings.resume_from_path)
    file, per_epoch = folder / "data.pt", getattr(trainer, "steps_per_epoch", None)
    if (folder / _RESTART).exists():
        loader.seek(step // (per_epoch or len(loader)))
        return result
    with way_out(_START_OVER, f"Cannot resume from {file}"):
        # RayPPOTrainer skips the file at an epoch's end, and so goes back to the first shuffle.
        state, lacking = states[-1] if states else _read(file), {}
        if isinstance(found := Driver.read(state), TorchdataInfo):
            # PPO's shuffle is in the state, so the epoch only numbers the later ones.
            size = found.batch_size or _batch_size(loader)
            steps = per_epoch or len(loader.dataset) // size  # type: ignore[arg-type]
            lacking = {"epoch": max(step - 1, 0) // max(steps, 1), "world_size": 1}
        loader.load_state_dict(state, step=step, **lacking)
    if _has_other_batches(loader, state, lacking):
        _check_step_count(trainer, loader, step, counts_passes=per_epoch is None)
    return result


def load_sft_checkpoint(original: Callable[..., Any], handler: Any, *args: Any, **kw: Any) -> Any:
    loader = _our_loader(handler)
    step = original(handler, *args, **kw)
    if handler.mode.name == "SPMD":  # All ranks are here, resuming or not.
        Driver(loader).agree()
    return step


def load_sft_state(original: Callable[..., Any], handler: Any, checkpoint_path: str) -> None:
    loader, step, folder = _our_loader(handler), handler.resume_global_step, Path(checkpoint_path)
    if (folder / _RESTART).exists():
        return  # verl names the epoch.
    names = (re.fullmatch(r"data_(\d+)\.pt", name) for name in os.listdir(folder))
    ranks = sorted(int(name[1]) for name in names if name)
    # All ranks save the same place. A higher rank's file may be left from an earlier, wider run.
    file = folder / f"data_{min(ranks, default=0)}.pt"
    with way_out(_START_OVER, f"Cannot resume from {file}"):
        found = Driver.read(state := _read(file))
        lacking = _sft_facts(loader, found, step, ranks) if isinstance(found, TorchdataInfo) else {}
        loader.load_state_dict(state, step=step, **lacking)
    if _has_other_batches(loader, state, lacking) and (trainer := _sft_trainer()) is not None:
        _check_step_count(trainer, loader, step, counts_passes=True)
    if shift := loader.epoch - step // len(loader):
        _shift_epochs(loader, shift)


def sft_modules() -> tuple[str, ...]:
    """The names of verl's SFT trainers' modules, one of which may be running as the program."""
    program = Path(getattr(sys.modules["__main__"], "__file__", None) or "").stem
    return (
        (*_SFT_MODULES, "__main__") if f"verl.trainer.{program}" in _SFT_MODULES else _SFT_MODULES
    )


def _sft_trainer() -> Any:
    """The one that is loading a checkpoint. It does not give its handler the settings."""
    return next(iter(owners(calls_from(*sft_modules()))), None)


def _sft_facts(
    loader: DataLoader[Any], found: TorchdataInfo, step: int, ranks: list[int]
) -> dict[str, int]:
    """What torchdata's state lacks, read from the checkpoint and checked against this run."""
    world_size, size, total = len(ranks), found.batch_size or 0, _global_batch(loader)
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
    done = found.batches
    if not per_epoch or done > step or (step - done) % per_epoch:
        raise StateError(
            f"torchdata did not save the epoch, and step {step} does not tell it: this state is "
            f"{done} steps into an epoch of {per_epoch}. Resume on the data of the saved run. "
            + _BY_HAND
        )
    return {"epoch": (step - done) // per_epoch, "world_size": world_size}


def _has_other_batches(loader: DataLoader[Any], state: Any, lacking: dict[str, int]) -> bool:
    """Whether any of the saved run's steps had another global batch than today's."""
    if isinstance(found := Driver.read(state), TorchdataInfo):
        sizes = {(found.batch_size or 0) * lacking["world_size"]}
    else:
        layouts = (record.layout for record in found.place.history) if found else ()
        sizes = {layout.batch_size * layout.world_size for layout in layouts}
    return bool(sizes - {0, _global_batch(loader)})


def _shift_epochs(loader: Any, shift: int) -> None:
    """verl works its epoch out from the step, which is wrong once the batch size has changed."""
    set_epoch, info = loader.sampler.set_epoch, Driver(loader).info

    def shifted(epoch: int) -> None:
        set_epoch(epoch if info.is_running_sampler else epoch + shift)

    loader.sampler.set_epoch = shifted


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
    if not file.exists():
        raise StateError("It is missing, so the checkpoint does not say which rows it has had.")
    # As verl reads it: a custom sampler's state may hold any object.
    return torch.load(file, map_location="cpu", weights_only=False)


def _check_step_count(
    trainer: Any, loader: DataLoader[Any], step: int, counts_passes: bool
) -> None:
    """The batch size has changed. Raise unless the run still ends where its settings say.

    verl counts its steps and epochs as if all of a run's batches had had today's size. The learning
    rate's schedule has been built from those by now, so they cannot be put right.

    Args:
        counts_passes: Whether the trainer ends an epoch with the loader, and not by its steps.
    """
    settings, each, left = trainer.config.trainer, len(loader), loader.remaining
    if not counts_passes:  # A step may take several batches.
        each, left = trainer.steps_per_epoch, left * trainer.steps_per_epoch // each
    epochs, steps = settings.total_epochs, settings.total_training_steps

    def verls_end(epochs: int) -> int:
        first = step // each
        return step + left + (epochs - first - 1) * each if counts_passes else epochs * each

    end = max(step + left + (epochs - loader.epoch - 1) * each, step)
    if steps is None and end == epochs * each:
        return
    if steps is not None and min(steps, max(verls_end(epochs), step)) == (end := min(steps, end)):
        return
    needed = epochs + max(-((verls_end(epochs) - end) // each), 0)
    raise StateError(
        f"The global batch has changed, and verl would end the run as if all {step} steps so far "
        f"had had today's size, so rows would be lost or trained on once more. Epoch "
        f"{loader.epoch} has {left} steps left, and each later one has {each}. Resume with "
        f"trainer.total_training_steps={end} trainer.total_epochs={needed}."
    )
