"""Loader states in the folders of `save_state` and `load_state`.

Accelerate's own way has all ranks write one file, which is sound only for equal states, and says
nothing when the file is missing. Saving talks to no other rank, since many scripts call
`save_state` on the main process alone.
"""

import os
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from seekloader.core.errors import DataWarning, StateError
from seekloader.core.state import decode, is_state, merge
from seekloader.integrations._base import cause_of
from seekloader.loading import control
from seekloader.loading.loader import DataLoader
from seekloader.topology import has_process_group


def verify_if_split(loader: DataLoader[Any], accelerator: Any) -> None:
    """A loader that the ranks share must be prepared and restored on all of them."""
    shared = loader.shard is not False and loader.topology.world_size > 1
    if shared and accelerator.num_processes > 1 and has_process_group():
        control.verify(loader)


def _warn_if_evaluating(loader: DataLoader[Any], accelerator: Any) -> None:
    """A state does not say whether its pass was interrupted, or left for good with `break`."""
    models = accelerator._models
    if loader.position and models and not any(model.training for model in models):
        control.tell(
            loader,
            "evaluation resumed",
            f"This pass starts at sample {loader.position}, where load_state() found the loader "
            "to have been left, and the model is in eval mode. If this is an evaluation that "
            "should start at the beginning, call loader.seek(0) before each one.",
        )


def _read(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True)


def _of_ranks(common: Path) -> list[Any]:
    """The states that the saved run's processes wrote for themselves, in their order."""
    paths = common.parent.glob(f"{common.stem}.rank*of*.bin")
    return [_read(path) for path in sorted(paths, key=lambda path: (len(path.name), path.name))]


def _with_other_ranks(state: Any, others: list[Any], loader: DataLoader[Any]) -> Any:
    """For other processes than saved. If the main one saved alone, the rest are from earlier."""
    uneven = loader.tail == "exact"
    return merge([state, *(each for each in others if uneven or each["step"] == state["step"])])


class Checkpoints:
    """The two hooks of one Accelerator."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def save(self, models: Any, weights: Any, folder: str) -> None:
        accelerator = self._accelerator
        for loader, common, own in self._files(folder):
            if not loader.in_order:
                continue  # It has no place to save, and `load` says so.
            state = loader.state_dict()
            differs = control.per_rank(loader) or loader.shard is False or not loader.auto_commit
            differs = differs and accelerator.num_processes > 1
            if accelerator.is_main_process:  # An earlier run may have saved to this folder.
                for path in common.parent.glob(f"{common.stem}.rank*of*.bin"):
                    if not (differs and path.stem.endswith(f"of{accelerator.num_processes}")):
                        path.unlink(missing_ok=True)
            if differs:
                self._write(state, own)
            if accelerator.is_main_process or not differs:
                self._write(state, common)

    def load(self, models: Any, folder: str) -> None:
        for loader, common, own in self._files(folder):
            path = own if own.exists() else common
            if not path.exists():
                warnings.warn(
                    f"{path} does not exist, so this loader's place is not restored: it stays at "
                    f"epoch {loader.epoch}, position {loader.position}. The checkpoint was saved "
                    "with another loader, or with in_order=False. Call loader.seek(epoch) to go "
                    "on from the start of an epoch.",
                    DataWarning,
                    stacklevel=3,
                )
                continue
            state = _read(path)
            if not is_state(state):
                raise StateError(
                    f"{path} was saved by another loader, and does not say how the data was split. "
                    "Delete the file, and call loader.seek(epoch) after load_state() to go on from "
                    "the start of an epoch."
                )
            try:
                if not loader.auto_commit:  # No rank knew what the others had open.
                    state = _of_ranks(common) or state
                elif path is common and decode(state).ranks:
                    state = _with_other_ranks(state, _of_ranks(common), loader)
                loader.load_state_dict(state)
            except StateError as error:
                raise StateError(
                    f"{path}: {cause_of(error)} Accelerate matches "
                    "loaders to files in the order of prepare(). To load no place, as for "
                    "evaluation alone, prepare the loader after load_state()."
                ) from error
            verify_if_split(loader, self._accelerator)
            passes: Any = control.watcher_of(loader)
            if loader is not self._accelerator._dataloaders[0] and loader.position:
                passes.before_first = partial(_warn_if_evaluating, loader, self._accelerator)

    def _files(self, folder: str) -> Iterator[tuple[DataLoader[Any], Path, Path]]:
        """Our loaders, each with the file that Accelerate would use and one for this process."""
        accelerator = self._accelerator
        rank = f"rank{accelerator.process_index}of{accelerator.num_processes}"
        for number, loader in enumerate(accelerator._dataloaders):
            if isinstance(loader, DataLoader):
                stem = f"dl_state_dict_{number}" if number else "dl_state_dict"
                yield loader, Path(folder, f"{stem}.bin"), Path(folder, f"{stem}.{rank}.bin")

    def _write(self, state: dict[str, Any], path: Path) -> None:
        unfinished = path.with_name(f".{path.name}.{self._accelerator.process_index}")
        torch.save(state, unfinished)
        os.replace(unfinished, path)
