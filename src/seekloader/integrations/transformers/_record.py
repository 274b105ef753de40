"""What a checkpoint's trainer_state.json holds of the data."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from seekloader.errors import StateError
from seekloader.integrations._base import read_record

KEY = "seekloader"
"""The record's name in `stateful_callbacks`, the one part of the file that takes new keys."""

RESTART_EPOCH = (
    "With Trainer, pass ignore_data_skip=True in the TrainingArguments to keep the weights and "
    "start that epoch over."
)

Stage = Literal["batches", "end", "nothing"]


class Record(NamedTuple):
    """Later versions must go on reading these fields."""

    loader: dict[str, Any] | None
    """The loader's state as of the last optimizer step, if it has one."""
    global_step: int
    epoch: int
    """The epoch of Trainer's loop."""
    updates: int
    """The optimizer steps taken in it."""
    stage: Stage
    """Whether that epoch has "batches" left, only its "end" (the evaluation, say), or "nothing"."""
    plan: list[int]
    """What `max_steps` was worked out from. While that is unchanged, it stands."""
    grouping: list[int] | None = None
    """The window and group of length grouping."""
    repeats: int | None = None
    """Under TRL's online trainers, the batches that one generation lasts."""

    def as_saved(self) -> dict[str, Any]:
        """Without the field that earlier releases do not know, where it says nothing."""
        fields = self._asdict()
        if self.repeats is None:
            del fields["repeats"]
        return fields


NO_PLACE = Record(None, -1, 0, 0, "batches", [])
"""Stands until the first checkpoint, so that no state of ours can be taken for stock Trainer's."""


class Saved(NamedTuple):
    """A checkpoint, ours or stock Trainer's."""

    path: Path
    max_steps: int
    record: Record
    stock: bool
    """Whether only stock Trainer has had a hand in it."""


@contextmanager
def naming_the_way_out(saved: Saved | None = None) -> Iterator[None]:
    """Add what a user of Trainer can do to a `StateError`, and the checkpoint that it is about."""
    try:
        yield
    except StateError as error:
        where = f"{saved.path}: " if saved else ""
        raise StateError(f"{where}{error} {RESTART_EPOCH}") from error


def read_checkpoint(folder: str) -> Saved:
    path = Path(folder, "trainer_state.json")
    state = json.loads(path.read_text(encoding="utf-8"))
    found = (state.get("stateful_callbacks") or {}).get(KEY)
    record = None if found is None else read_record(Record, found)
    if found is not None and record is None:
        raise StateError(
            f"The {KEY!r} entry of {path} is damaged, or comes from a newer seekloader. Load an "
            "earlier checkpoint, or upgrade seekloader."
        )
    step = state["global_step"]
    # Stock Trainer, resumed from one of our checkpoints, copies the old record into its own.
    if record is None or record.global_step != step:
        epoch, part = divmod(state.get("epoch") or 0, 1)
        if epoch and not part:
            record = Record(None, step, int(epoch) - 1, 0, "nothing", [])
        else:
            record = Record(None, step, int(epoch), step, "batches", [])
    return Saved(path, state["max_steps"], record, found is None)
