"""Loader states in the folders of `save_state` and `load_state`.

Accelerate's own way has all ranks write one file, which is sound only for equal states, and says
nothing when the file is missing. Saving talks to no other rank, since many scripts call
`save_state` on the main process alone.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from seekloader import DataLoader, Driver
from seekloader.errors import StateError, warn
from seekloader.integrations.accelerate.prepare import prepared_of
from seekloader.integrations.common import Loader, read_ours, way_out

_MATCHING = (
    "Accelerate matches loaders to files in the order of prepare(). Where states differ by rank, "
    "call save_state() on all processes. "
)
_NO_PLACE = (
    "To load no place, prepare the loader after load_state(), and move it with loader.seek(epoch) "
    "or skip_first_batches()."
)


def save(accelerator: Any, folder: str, has_trained: bool) -> None:
    """`has_trained` says that the run has backpropagated a loss."""
    process, processes = accelerator.process_index, accelerator.num_processes
    has_own_files = False
    for loader, common, own in _files(accelerator, folder):
        if has_trained:
            _end_evaluation(loader)
        state, info = _state_of(loader), Driver(loader).info
        differs = info.source.per_rank or not (info.is_split and loader.auto_commit)
        differs = differs and processes > 1 and state is not None
        if accelerator.is_main_process:  # An earlier run may have saved to this folder.
            for path in _of_ranks(common):
                if not (differs and path.stem.endswith(f"of{processes}")):
                    path.unlink(missing_ok=True)
        if differs:
            _write(state, own, process)
            has_own_files = True
        if state is None:
            common.unlink(missing_ok=True)
        elif accelerator.is_main_process or not differs:
            _write(state, common, process)
    if has_own_files:
        count = Path(folder, f"dl_saves.rank{process}of{processes}.bin")
        _write(_saves(count) + 1, count, process)


def load(accelerator: Any, folder: str) -> None:
    for loader, common, own in _files(accelerator, folder):
        if not (common.exists() or own.exists()):
            raise StateError(
                f"{common} does not exist, so the checkpoint does not say which samples this "
                "loader has given. It was saved with torch's loader, with fewer loaders, or in "
                f"mid-epoch with in_order=False. {_NO_PLACE}"
            )
        with way_out(_MATCHING + _NO_PLACE, common):
            _restore(loader, _read(common if common.exists() else own), common, own)


def _end_evaluation(loader: Loader) -> None:
    """A run that trains on other loaders has left this one's pass for good, and not to stop."""
    prepared = prepared_of(loader)
    is_left = Driver(loader).info.place.position and not loader.position
    if prepared is not None and not prepared.is_trained and is_left and loader.auto_commit:
        loader.set_epoch(loader.epoch)


def _state_of(loader: Loader) -> dict[str, Any] | None:
    if loader.in_order:
        return loader.state_dict()
    if Driver(loader).info.place.position:
        warn(
            "With in_order=False, a checkpoint from the middle of an epoch holds no place, and "
            "load_state() will refuse it. Leave that argument out, or save between epochs."
        )
        return None
    loader.in_order = True  # Between epochs, it is all the same in what order the batches came.
    try:
        return loader.state_dict()
    finally:
        loader.in_order = False


def _restore(loader: Loader, first: Any, common: Path, own: Path) -> None:
    """`first` is the main process's state."""
    if (saved := read_ours(first)) is None:
        raise StateError("It was saved by another loader, and does not say how the data was split.")
    if not loader.auto_commit:  # No rank knew what the others had open.
        return loader.load_state_dict([*map(_read, _of_ranks(common))] or first)
    if own.exists() and _is_of_same_save(state := _read(own), own, first):
        return loader.load_state_dict(state)
    others = []
    for path in _of_ranks(common) if saved.per_rank else ():
        state = _read(path)
        in_step = state["step"] == first["step"] or loader.tail == "exact"
        if in_step and _is_of_same_save(state, path, first):
            others.append(state)
    try:
        loader.load_state_dict((read_ours(first, others) or saved).state)
    except StateError:
        place, own_seed = saved.place, Driver(loader).info.has_own_seed
        if not own_seed or saved.order != "sequential" or place.position or place.edits:
            raise
        loader.seek(place.epoch)  # Between epochs in plain order, it needs no state of its own.


def _is_of_same_save(state: Any, path: Path, first: Any) -> bool:
    """A process's file is older than the main one's if that has since saved there alone.

    Ranks that read by themselves may be at other steps, so each counts its saves to a folder.
    """
    if state["step"] == first["step"]:
        return True
    rank, processes = path.suffixes[0].split("of")
    own, main = (path.with_name(f"dl_saves{name}of{processes}.bin") for name in (rank, ".rank0"))
    return _saves(own) == _saves(main)


def _saves(path: Path) -> int:
    return int(_read(path)) if path.exists() else 0


def _files(accelerator: Any, folder: str) -> Iterator[tuple[Loader, Path, Path]]:
    """Our loaders, each with the file that Accelerate would use and one for this process."""
    rank = f"rank{accelerator.process_index}of{accelerator.num_processes}"
    for number, loader in enumerate(accelerator._dataloaders):
        if isinstance(loader, DataLoader):
            stem = f"dl_state_dict_{number}" if number else "dl_state_dict"
            yield loader, Path(folder, f"{stem}.bin"), Path(folder, f"{stem}.{rank}.bin")


def _of_ranks(common: Path) -> list[Path]:
    """The files that the saved run's processes wrote for themselves, in their order."""
    paths = common.parent.glob(f"{common.stem}.rank*of*.bin")
    return sorted(paths, key=lambda path: (len(path.name), path.name))


def _read(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True)


def _write(value: Any, path: Path, process: int) -> None:
    unfinished = path.with_name(f".{path.name}.{process}")
    torch.save(value, unfinished)
    os.replace(unfinished, path)
