"""What a checkpoint says of the fit's place, beside the loaders' own states.

Lightning's counters cannot tell it: they count an epoch that `max_steps` cut short as finished,
and batches whose gradients no optimizer step has used as trained.
"""

from typing import Any, Literal, NamedTuple, get_args

from seekloader import StateError
from seekloader.validate import read_as, read_choice, read_ints, reading

KEY, VERSION = "seekloader", 1
WAY_OUT = (
    f'To go on without the saved place, set checkpoint["{KEY}"] = None in the module\'s '
    "on_load_checkpoint: an unfinished epoch then starts over."
)

FitStage = Literal["before", "inside", "over", "after"]
"""Before `on_train_epoch_start`; among the batches; past the last; past `on_train_epoch_end`."""


class FitRecord(NamedTuple):
    stage: FitStage
    epoch: int
    batch: int
    """Batches of this epoch that count as trained."""
    total: int
    """The same for the whole run."""
    logged: int
    """The step that loggers give to the next batch."""
    validated: bool = True
    """Whether any validation that was due after the last of those batches has finished."""
    built: int | None = None
    """The epoch in which Lightning last asked for the loaders."""
    first_epochs: tuple[int, ...] = ()
    """The epoch that each of our loaders was in when this one began."""

    @property
    def next_epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self.epoch + (self.stage in ("over", "after"))


class SavedFit(NamedTuple):
    record: FitRecord
    states: list[Any]
    """Of the stateful train loaders, ours or not."""
    origin: Literal["ours", "stock", "waived"] = "ours"
    """Whether the record was saved, made up from Lightning's counters, or set to None."""

    @property
    def stock_mid_epoch(self) -> bool:
        return self.origin == "stock" and self.record.stage == "inside" and self.record.batch > 0


def write(checkpoint: dict[str, Any], saved: SavedFit) -> None:
    record = saved.record
    fields = {**record._asdict(), "first_epochs": list(record.first_epochs)}
    if saved.origin != "stock":
        checkpoint[KEY] = {"version": VERSION, **fields} if saved.origin == "ours" else None
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = saved.states


def take(checkpoint: dict[str, Any]) -> SavedFit | None:
    """Read a checkpoint, and keep Lightning from loading the states that are ours to load."""
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    own = loop.get("state_dict", {})
    states = own.get("combined_loader", [])
    if KEY in checkpoint:
        own.pop("combined_loader", None)
    if checkpoint.get(KEY) is not None:
        return SavedFit(_read(checkpoint[KEY]), states)
    try:
        record = _from_counters(loop)
    except KeyError:  # It holds no progress, so Lightning starts from the beginning too.
        return None
    if KEY in checkpoint:
        return SavedFit(record, [], "waived")
    return SavedFit(record, states, "stock")


def _read(fields: Any) -> FitRecord:
    version = fields.get("version") if isinstance(fields, dict) else None
    if type(version) is int and version > VERSION:
        raise StateError(
            f"This checkpoint's {KEY!r} entry has version {version}, but this seekloader reads "
            f"versions up to {VERSION}. Upgrade seekloader."
        )
    try:
        with reading("the record"):
            record = FitRecord(**{name: fields.get(name) for name in FitRecord._fields})
        counts = [version, record.epoch, record.batch, record.total, record.logged]
        read_ints("its counts", [*counts, 0 if record.built is None else record.built])
        read_choice("stage", record.stage, get_args(FitStage))
        read_as("validated", record.validated, bool)
        return record._replace(first_epochs=tuple(read_ints("first_epochs", record.first_epochs)))
    except StateError as error:
        raise StateError(
            f"This checkpoint's {KEY!r} entry is damaged. Load another one. {WAY_OUT}"
        ) from error


def _from_counters(loop: dict[str, Any]) -> FitRecord:
    epochs, batches = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
    batch, total = batches["current"]["processed"], batches["total"]["processed"]
    logged = loop.get("epoch_loop.state_dict", {}).get("_batches_that_stepped", 0)
    ended = epochs["processed"] >= epochs["started"]
    stage: FitStage = "inside"
    if epochs["ready"] > epochs["started"] or not epochs["started"]:
        return FitRecord("before", epochs["started"], 0, total, logged)
    if batches["is_last_batch"] and batch == batches["current"]["ready"]:
        stage = "after" if ended else "over"
    return FitRecord(stage, epochs["started"] - 1, batch, total, logged)
