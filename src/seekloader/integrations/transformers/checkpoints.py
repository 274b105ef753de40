"""What a checkpoint says of the data, whether ours or stock Trainer's."""

import json
import pickle
from math import ceil, isclose
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import torch

from seekloader import Driver, RandomSampler, SequentialSampler, StateError
from seekloader.integrations.common import Loader
from seekloader.validate import expect, read_choice, read_int, read_ints, reading

KEY = "seekloader"
"""The record's name in `stateful_callbacks`, the one part of the file that takes new keys."""

RESTART_EPOCH = (
    "With Trainer, pass ignore_data_skip=True in the TrainingArguments to keep the weights and "
    "start that epoch over."
)

EpochStage = Literal["batches", "end", "nothing"]


class RunRecord(NamedTuple):
    """Later versions must go on reading these fields."""

    loader: dict[str, Any] | None
    """The loader's state as of the last optimizer step, if it has one."""
    global_step: int
    epoch: int
    """The epoch of Trainer's loop."""
    updates: int
    """The optimizer steps taken in it."""
    stage: EpochStage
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


NO_PLACE = RunRecord(None, -1, 0, 0, "batches", [])
"""Stands until the first checkpoint, so that no state of ours can be taken for stock Trainer's."""


class TrainerCheckpoint(NamedTuple):
    """A checkpoint, ours or stock Trainer's."""

    path: Path
    max_steps: int
    record: RunRecord
    stock: bool
    """Whether only stock Trainer has had a hand in it."""


def read_checkpoint(folder: str) -> TrainerCheckpoint:
    path = Path(folder, "trainer_state.json")
    state = json.loads(path.read_text(encoding="utf-8"))
    found = (state.get("stateful_callbacks") or {}).get(KEY)
    try:
        record = None if found is None else _read_record(found)
    except StateError as error:
        raise StateError(
            f"The {KEY!r} entry of {path} is damaged, or comes from a newer seekloader. Load an "
            "earlier checkpoint, or upgrade seekloader."
        ) from error
    step = state["global_step"]
    # Stock Trainer, resumed from one of our checkpoints, copies the old record into its own.
    if record is None or record.global_step != step:
        epoch, part = divmod(state.get("epoch") or 0, 1)
        if epoch and not part:
            record = RunRecord(None, step, int(epoch) - 1, 0, "nothing", [])
        else:
            record = RunRecord(None, step, int(epoch), step, "batches", [])
    return TrainerCheckpoint(path, state["max_steps"], record, found is None)


@reading("the record")
def _read_record(fields: Any) -> RunRecord:
    record = RunRecord(**fields)
    read_int("global_step", record.global_step, -1)
    read_ints("its counts", [record.epoch, record.updates, record.repeats or 0, *record.plan])
    read_ints("grouping", record.grouping or [])
    read_choice("stage", record.stage, get_args(EpochStage))
    expect(isinstance(record.loader, dict | None), "the loader's state is no dict")
    return record


# The rest of an epoch that stock Trainer began, in stock's order.
#
# That order is `randperm` from the seed plus the epoch, dealt in contiguous global batches. The
# facts that decide it are spread over three files of the checkpoint. None is guessed: they must all
# be there, and agree with each other.


_SAMPLERS = {"random": RandomSampler, "sequential": SequentialSampler}


def finish_stock_epoch(loader: Loader, path: Path) -> None:
    """Move the loader to the place of a trainer_state.json, or raise with the reason why not."""
    try:
        state = json.loads(path.read_text(encoding="utf-8"))
        args = _read_inertly(path.with_name("training_args.bin"))
        strategy = _strategy(args, loader)
        rows = len(loader.dataset)  # type: ignore[arg-type]
        epoch, position = int(state["epoch"]), _position(state, args, rows)
        seed = _seed(args, path.parent) if strategy == "random" else None
    except (OSError, LookupError, AttributeError, TypeError, pickle.UnpicklingError) as error:
        raise StateError(f"the settings of that run cannot be read ({error!r})") from error
    generator = None if seed is None else torch.Generator().manual_seed(seed + epoch)
    Driver(loader).take_over(epoch, position, generator)


def _strategy(args: Any, loader: Loader) -> str:
    older = "group_by_length" if getattr(args, "group_by_length", False) else "random"
    strategy: str = getattr(args, "train_sampling_strategy", older)
    sampler = loader.sampler
    if (
        type(sampler) is not _SAMPLERS.get(strategy)
        or getattr(sampler, "replacement", False)
        or (isinstance(sampler, RandomSampler) and sampler.num_samples != len(sampler.data_source))
        or loader.shard is False
    ):
        raise StateError(
            'its order is known only if both runs use Trainer\'s own "random" or "sequential" '
            "sampling, over a map-style dataset"
        )
    if strategy == "random" and not args.accelerator_config.use_seedable_sampler:
        raise StateError("it shuffled with use_seedable_sampler=False")
    if args.dataloader_num_workers and not getattr(args, "dataloader_in_order", True):
        raise StateError("it ran with dataloader_in_order=False")
    if args.ignore_data_skip:
        raise StateError("it ran with ignore_data_skip=True, so its steps do not tell its place")
    return strategy


def _position(state: dict[str, Any], args: Any, rows: int) -> int:
    """Trainer saves its place twice, as a step and as a fraction of an epoch."""
    size: int = state["train_batch_size"]
    if not args.accelerator_config.split_batches:
        size *= args.distributed_state.num_processes
    accumulation = args.gradient_accumulation_steps
    batches = rows // size if args.dataloader_drop_last else ceil(rows / size)
    epoch, updates = divmod(state["global_step"], max(ceil(batches / accumulation), 1))
    taken: int = updates * accumulation
    if not batches or not isclose(state["epoch"], epoch + taken / batches, rel_tol=1e-12):
        raise StateError(
            f"its step {state['global_step']} and epoch {state['epoch']:.4f} do not fit {rows} "
            f"rows in global batches of {size}, so the dataset has changed, or not all processes "
            "were data ranks"
        )
    return taken * size


def data_seed(args: Any) -> int:
    seed: int = args.seed if args.data_seed is None else args.data_seed
    return seed


def _seed(args: Any, folder: Path) -> int:
    """Without `data_seed`, Accelerate takes the seed of torch's global generator."""
    seed = data_seed(args)
    if args.data_seed is None:
        paths = sorted(folder.glob("rng_state*.pth"))
        found = {
            torch.Generator().set_state(_read_inertly(path)["cpu"]).initial_seed() for path in paths
        }
        if found != {seed}:
            raise StateError(
                f"it had no data_seed, and its saved generators do not show that seed={seed} was "
                "in force"
            )
    return seed


class _Inert:
    """Takes the attributes of any pickled object, so that no code of the file's choice runs."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def _read_inertly(path: Path) -> Any:
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_Inert, name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, ValueError) as error:
        raise pickle.UnpicklingError(f"{path.name} is damaged") from error
