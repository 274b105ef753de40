"""What a checkpoint's trainer_state.json holds of the data."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from seekloader.core.errors import StateError

KEY = "seekloader"
"""The record's name in `stateful_callbacks`, the one part of the file that takes new keys."""

RESTART_EPOCH = (
    "With Trainer, pass ignore_data_skip=True in the TrainingArguments to keep the weights and "
    "start that epoch over."
)


class Record(NamedTuple):
    """Later versions must go on reading these fields."""

    loader: dict[str, Any] | None
    """The loader's state as of the last optimizer step, if it has one."""
    global_step: int
    epoch: int
    """The epoch of Trainer's loop."""
    updates: int
    """The optimizer steps taken in it."""
    stage: str
    """Whether that epoch has "batches" left, only its "end" (the evaluation, say), or "nothing"."""
    plan: list[int]
    """What `max_steps` was worked out from. While that is unchanged, it stands."""
    grouping: list[int] | None = None
    """The window and group of length grouping."""


NO_PLACE = Record(None, -1, 0, 0, "batches", [])
"""Stands until the first checkpoint, so that no state of ours can be taken for stock Trainer's."""

_TYPES: tuple[Any, ...] = ((dict, type(None)), int, int, int, str, list, (list, type(None)))


class Saved(NamedTuple):
    """A checkpoint, ours or stock Trainer's."""

    path: Path
    max_steps: int
    record: Record
    stock: bool
    """Whether only stock Trainer has had a hand in it."""


def read_checkpoint(folder: str) -> Saved:
    path = Path(folder, "trainer_state.json")
    state = json.loads(path.read_text(encoding="utf-8"))
    found = (state.get("stateful_callbacks") or {}).get(KEY)
    record = None if found is None else _checked(found, path)
    step = state["global_step"]
    # Stock Trainer, resumed from one of our checkpoints, copies the old record into its own.
    if record is None or record.global_step != step:
        epoch, part = divmod(state.get("epoch") or 0, 1)
        if epoch and not part:
            record = Record(None, step, int(epoch) - 1, 0, "nothing", [])
        else:
            record = Record(None, step, int(epoch), step, "batches", [])
    return Saved(path, state["max_steps"], record, found is None)


def _checked(found: Any, path: Path) -> Record:
    try:
        record = Record(**found)
    except TypeError:
        record = None
    if (
        record is None
        or not all(isinstance(value, kind) for value, kind in zip(record, _TYPES, strict=True))
        or record.stage not in ("batches", "end", "nothing")
    ):
        raise StateError(
            f"The {KEY!r} entry of {path} is damaged, or comes from a newer seekloader. Load an "
            "earlier checkpoint, or upgrade seekloader."
        )
    return record
