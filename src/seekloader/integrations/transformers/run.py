"""One call of `train`: where it starts, how long it is, and what its checkpoints hold."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain, islice
from math import ceil
from typing import Any, NamedTuple

from transformers import TrainerCallback
from transformers.trainer_utils import has_length

from seekloader import Driver
from seekloader.errors import StateError, warn
from seekloader.integrations.common import (
    Loader,
    SidePasses,
    exchange,
    has_process_group,
    of_all_ranks,
    way_out,
)
from seekloader.integrations.patching import Patches
from seekloader.integrations.transformers.checkpoints import (
    RESTART_EPOCH,
    EpochStage,
    RunRecord,
    TrainerCheckpoint,
    finish_stock_epoch,
)
from seekloader.integrations.transformers.loader import grouping_of
from seekloader.integrations.transformers.streams import Rebatcher
from seekloader.loader.driver import PassHook


class StepsLeft(NamedTuple):
    """A run from inside `epoch`, which has `left` of its `batches` to go.

    Trainer divides `global_step` by the steps of an epoch, which holds only if the batch size has
    never changed.
    """

    epoch: int
    batches: int
    left: int
    accumulation: int

    @property
    def done(self) -> int:
        """The steps of this epoch that are behind, had they all been of today's size."""
        return max(self._updates(self.batches) - self._updates(self.left), 0)

    def steps_until(self, epochs: float) -> int:
        each = self._updates(self.batches)
        return max(ceil(epochs * each) - self.epoch * each - self.done, 0)

    def epochs_after(self, steps: int) -> int:
        """How many epochs the run has begun after `steps` more steps."""
        return self.epoch - (-(steps + self.done) // max(self._updates(self.batches), 1))

    def _updates(self, batches: int) -> int:
        return -(-batches // self.accumulation)


class TrainingRun(TrainerCallback):  # type: ignore[misc]
    """As a callback, it only notes how far the epoch has come."""

    def __init__(
        self,
        loader: Loader,
        args: Any,
        saved: TrainerCheckpoint | None,
        global_batch: int,
        repeats: int | None,
    ) -> None:
        self.loader, self._args, self._saved = loader, args, saved
        self.driver = Driver(loader)
        self._global_batch, self._repeats = global_batch, repeats
        self.rebatcher: Rebatcher | None = None
        """Set while a stream's epoch is finished in batches of another size than today's."""
        self.first_epoch = 0
        self.epoch: int | None = None
        """The running epoch."""
        self.last_update: int | None = None
        """The number of its last optimizer step, if the loader has a length."""
        self._owes_a_step = False
        self._updates, self._fresh = 0, saved is None
        self._stage: EpochStage = "batches"
        self._plan: list[int] = []
        self._before_step: RunRecord | None = None
        """The record to save while batches have been taken for a step that is not yet done."""
        if saved is not None:
            self._restore(saved)
        if not loader.in_order and args.save_strategy == "steps":
            warn(
                "With dataloader_in_order=False, a checkpoint from the middle of an epoch cannot "
                'be resumed exactly. Leave that argument out, or pass save_strategy="epoch".'
            )
        self.expected = False
        """Whether Trainer is opening an epoch's pass. No callback runs meanwhile."""
        self._side_passes = SidePasses()
        self._accelerates: Any = Driver(loader).info.on_pass
        self.patches = Patches()
        """Undone when the run ends."""
        self.step_patches = Patches()
        """Undone when the epoch ends, at the latest."""
        self.driver.on_pass(self._open_pass)
        self.patches.fix_batch_size(loader, "never")

    def _open_pass(self, loader: Loader) -> PassHook | Iterator[Any]:
        """Tell Trainer's own passes over the loader from those that a callback makes."""
        side = None if self.expected else self._side_passes.open(loader, loader.epoch)
        return self._accelerates(loader) if side is None else map(self._accelerates.to_device, side)

    def close(self) -> None:
        self._side_passes.put_back()
        self._end_rebatching()
        self.step_patches.undo()
        self.patches.undo()
        if self.driver.info.on_pass == self._open_pass:
            self.driver.on_pass(self._accelerates)

    def _end_rebatching(self) -> None:
        if self.rebatcher is not None:
            self.rebatcher.end()
        self.rebatcher = None

    def verify(self) -> None:
        """Collective: raise unless the ranks agree on the data and will take equal steps."""
        if self._args.world_size == 1 or not has_process_group():
            return
        with (
            way_out(RESTART_EPOCH),
            self.rebatcher or nullcontext(),
        ):  # It runs a replay, and checks it.
            self.driver.agree()
        lengths = exchange(len(self.loader) if has_length(self.loader) else None)
        if len(set(lengths)) > 1:
            raise ValueError(
                f"The ranks have {lengths} batches an epoch, so Trainer would hang. Let the loader "
                'split the data, with tail="pad" or dataloader_drop_last=True.'
            )

    def plan(self, epochs: int, max_steps: int) -> tuple[int, int]:
        """Correct Trainer's `num_train_epochs` and `max_steps`, which assume a fresh run."""
        args, saved, global_batch = self._args, self._saved, self._global_batch
        self._plan = [max_steps, global_batch]
        if saved is None:
            return epochs, max_steps
        step = saved.record.global_step
        if epochs != sys.maxsize:  # That stands for a loader with no length.
            schedule = self._schedule(self.first_epoch)
            # Release 0.1 saved an epoch's last step without the batches beyond len(loader).
            self._owes_a_step = (
                self.driver.info.is_stream
                and self._stage == "batches"
                and self._plan == saved.record.plan
                and self._updates * args.gradient_accumulation_steps >= len(self.loader)
            )
            if args.max_steps > 0:
                epochs = schedule.epochs_after(max_steps - step)
            elif self._plan == (saved.record.plan or [saved.max_steps, global_batch]):
                max_steps = saved.max_steps + self._owes_a_step
            else:
                max_steps = step + schedule.steps_until(args.num_train_epochs)
        if step >= max_steps:
            epochs = min(epochs, self.first_epoch)  # Trainer would take one more step.
        return epochs, max_steps

    def begin_epoch(self, epoch: int, batches: int, updates: int) -> tuple[int, int, int]:
        """Returns the epoch's batches, its optimizer steps, and the batches already trained on.

        Trainer counts accumulation windows from an epoch's start. The past is therefore told in
        whole windows of today's size, and what is left of the epoch follows it.
        """
        resumed = self.epoch is None and self._saved is not None
        if not resumed:
            self._updates, self._stage = 0, "batches"
            self._end_rebatching()
        self.epoch, self._before_step = epoch, None
        self._side_passes.put_back()
        accumulation = self._args.gradient_accumulation_steps
        if self._stage == "end":
            return accumulation, 1, accumulation
        self.loader.set_epoch(epoch)
        if not has_length(self.loader):
            return batches, updates, self._updates * accumulation
        as_saved = resumed and self._saved is not None and self._plan == self._saved.record.plan
        if as_saved and self.driver.info.is_stream:
            past = self._updates * accumulation  # Its batches may be short.
            return (
                (past + 1, self._updates + 1, past)
                if self._owes_a_step
                else (batches, updates, past)
            )
        schedule = self._schedule(epoch)
        self._updates = schedule.done if resumed else 0
        past = self._updates * accumulation
        if not schedule.left:
            self._stage = "end"
        return past + schedule.left, -(-(past + schedule.left) // accumulation), past

    def expect_pass(self) -> None:
        """Trainer is about to open the epoch's pass."""
        self.expected = True
        if self.rebatcher is not None:
            self.rebatcher.begin()

    def begin_step(self) -> None:
        """Trainer is about to take the batches of a step, all at once."""
        if self._stage == "batches":
            self._before_step = self._record()

    @property
    def is_last_step(self) -> bool:
        """Whether Trainer will end the epoch after the step that begins."""
        return self._updates + 1 == self.last_update

    def rest_of(self, batches: Iterator[Any]) -> Iterator[Any]:
        """What is left of the epoch, in today's batches. Collective if they are cut anew."""
        assert self.epoch is not None
        if self.loader.epoch > self.epoch:
            return iter(())
        if (rebatcher := self.rebatcher) is None:
            return batches
        if self.loader.drop_last:  # Today's size may drop rows that made a whole batch then.
            return iter(())
        return chain.from_iterable(iter(lambda: rebatcher.step(batches), []))

    def on_all_ranks(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Collective at a stream's first step. Ranks with a batch would wait for one without."""
        fresh, self._fresh = self._fresh, False
        if not (fresh and self.driver.info.is_stream and has_process_group()):
            return batches
        first: list[Any] = []
        failure = None
        try:
            first += islice(batches, 1)
            self.driver.agree("pass")  # A rank without a batch waits for this in its `next`.
        except RuntimeError as error:
            failure = error
        if any(found := exchange(bool(first))) and not all(found):
            raise RuntimeError(
                f"Rank {found.index(False)} has got no batch, while rank {found.index(True)} has. "
                "Each rank reads its own data, whatever dispatch_batches is. Give the stream to "
                "every rank, not to the first alone."
            ) from failure
        if failure is not None:
            raise failure
        return chain(first, batches)

    def ran_out(self) -> None:
        """Trainer asked for a step's batches, and there were none."""
        self._stage, self._before_step = "end", None

    def record(self, global_step: int, flow: Any) -> dict[str, Any]:
        """Collective, if the ranks' states differ."""
        record = self._before_step or self._record()
        if flow.should_epoch_stop and record.stage == "batches":
            record = record._replace(stage="end")
        if record.loader is not None and self.driver.info.source.per_rank:
            (merged,) = of_all_ranks([record.loader], group=self.loader.topology.group)
            record = record._replace(loader=merged)
        return record._replace(global_step=global_step).as_saved()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._updates, self._before_step = self._updates + 1, None
        self.driver.mark_trained()

    def on_epoch_end(self, args: Any, state: Any, flow: Any, **kwargs: Any) -> None:
        self.expected = False
        self.step_patches.undo()
        # Trainer also ends an epoch when training stops in the middle of it.
        cut_short = flow.should_training_stop and not flow.should_epoch_stop
        stage = (self._before_step or self._record()).stage
        if not cut_short or stage == "end":
            self._stage, self._before_step = "nothing", None
        if self.rebatcher is not None and not self.loader.position:
            self._end_rebatching()  # before any callback reads the next epoch

    def _record(self) -> RunRecord:
        loader = self.loader
        epoch = self.first_epoch if self.epoch is None else self.epoch
        ended = self._side_passes.epoch_of(loader) > epoch
        stage = "end" if self._stage == "batches" and ended else self._stage
        state = self._side_passes.state_of(loader) if loader.in_order else None
        order = grouping_of(loader), self._repeats
        return RunRecord(state, 0, epoch, self._updates, stage, self._plan, *order)

    def _schedule(self, epoch: int) -> StepsLeft:
        left = 0 if self._stage == "end" else self.loader.remaining
        return StepsLeft(epoch, len(self.loader), left, self._args.gradient_accumulation_steps)

    def _restore(self, saved: TrainerCheckpoint) -> None:
        record, loader = saved.record, self.loader
        self.first_epoch = record.epoch + (record.stage != "batches")
        if self._args.ignore_data_skip:
            loader.seek(self.first_epoch)
            return
        if record.loader is not None:
            with way_out(RESTART_EPOCH, saved.path):
                if record.plan[1:] == [self._global_batch] and self._repeats is None:
                    accumulation = self._args.gradient_accumulation_steps
                    self.rebatcher = Rebatcher.of(loader, record.loader, accumulation)
                with self.rebatcher or nullcontext():
                    loader.load_state_dict(record.loader)
                _check_batches_left(loader)
        elif record.stage == "batches" and record.updates:
            if not saved.stock:
                raise _no_place(
                    saved, "It was saved with dataloader_in_order=False, or not by this Trainer"
                )
            try:
                finish_stock_epoch(loader, saved.path)
            except StateError as error:
                raise _no_place(saved, f"It is stock Trainer's, and {error}") from error
        else:
            loader.seek(self.first_epoch)
            return
        if record.stage != "nothing":
            self.first_epoch, self._updates = record.epoch, record.updates
            # With drop_last, the rest of the epoch may make no step of today's size.
            self._stage = "end" if loader.epoch > record.epoch else record.stage
        if self._stage != "end":
            loader.set_epoch(self.first_epoch)


def _no_place(saved: TrainerCheckpoint, cause: str) -> StateError:
    return StateError(
        f"{saved.path} is from the middle of epoch {saved.record.epoch} and holds no loader state. "
        f"{cause}. Going on in another order would repeat some samples and lose others. Resume "
        "from the end of an epoch, if need be after finishing this one with the Trainer that "
        f"began it. {RESTART_EPOCH}"
    )


def _check_batches_left(loader: Loader) -> None:
    """A replay is checked at its first batch, which Trainer would never ask for in this case."""
    counts_batches = Driver(loader).info.source.counts_batches
    if counts_batches and loader.position and has_length(loader) and not loader.remaining:
        raise StateError(
            f"The saved run had taken {loader.position} batches of its epoch, and here an epoch "
            f"has {len(loader)}. A batch sampler that splits the data itself resumes in mid-epoch "
            "only with the saved batch size and accumulation."
        )
