"""Validation and test: where their passes start, and whether their metrics count a row twice."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from seekloader.integrations._base import StepLog, exchange
from seekloader.integrations._patching import Patches
from seekloader.integrations.lightning._adoption import ranks_can_talk
from seekloader.integrations.lightning._loaders import Passes
from seekloader.loading import control
from seekloader.loading.loader import DataLoader


class Evaluation:
    """One run of an evaluation loop."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._patches = trainer, Patches()
        self._logs: dict[DataLoader[Any], StepLog] = {}

    def begin(self, loader: DataLoader[Any]) -> None:
        """An evaluation depends on the trainer's epoch, never on how many came before it."""
        epoch = self._trainer.fit_loop.epoch_progress.current.processed
        log, watcher = self._logs.setdefault(loader, StepLog()), control.watcher_of(loader)
        if isinstance(watcher, Passes):  # The fit trains on it too, and its place must stay.
            self._patches.watch(loader, partial(_side_pass, watcher, epoch, log))
            return
        loader.set_epoch(epoch)
        if watcher is None:
            self._patches.watch(loader, log)

    def end(self) -> None:
        """Collective. Only some ranks get padding, yet all must be told, or a filter parts them."""
        trainer, logs = self._trainer, self._logs
        self.close()
        if not logs or trainer.sanity_checking or not ranks_can_talk(trainer.strategy):
            return
        own = [(each.topology.rank, _unheeded(each, log)) for each, log in logs.items()]
        for loader, reports in zip(logs, zip(*exchange(own), strict=False), strict=False):
            if padding := sum(dict(reports).values()):
                control.tell(
                    loader,
                    "padded evaluation",
                    f"This evaluation has repeated {padding} row(s) to give all ranks equal "
                    "batches, so self.log() and torchmetrics count them twice. Pass the loader "
                    'tail="exact" if the step calls no collective, or else drop the repeats with '
                    "loader.gather(values) or loader.last_batch.padding.",
                )

    def close(self) -> None:
        self._patches.undo()
        self._logs = {}


def _unheeded(loader: DataLoader[Any], log: StepLog) -> int:
    return 0 if control.knows_of_padding(loader) else log.padding


def _side_pass(
    passes: Passes, epoch: int, log: StepLog, loader: DataLoader[Any]
) -> control.PassHook | Iterator[Any]:
    side = passes.open(loader, epoch, log(loader))
    return log if side is None else side
