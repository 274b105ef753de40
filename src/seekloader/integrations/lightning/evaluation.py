"""Validation, test and prediction: each row counts once, on any number of ranks."""

import inspect
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.data import BatchSampler

from seekloader import DataLoader, Driver
from seekloader.integrations.common import Loader, exchange
from seekloader.integrations.lightning.adoption import (
    adopt,
    framework_seed,
    nth_seed,
    ranks_can_talk,
    samplers_of,
    verify,
)
from seekloader.integrations.lightning.loaders import FitPasses
from seekloader.integrations.lightning.padding import (
    EvaluationPass,
    PausableMetrics,
    ReadBatch,
    is_padding,
)
from seekloader.integrations.patching import Patches
from seekloader.objects.recognise import is_a

_VERIFIED: "weakref.WeakSet[Loader]" = weakref.WeakSet()
_SHARD_THE_MODEL = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy")
"""Under these, a forward pass is a collective."""
_STAGES = {
    "fit": ("validation_step", "limit_val_batches"),
    "validate": ("validation_step", "limit_val_batches"),
    "test": ("test_step", "limit_test_batches"),
    "predict": ("predict_step", "limit_predict_batches"),
}


class Evaluation:
    """The loop of a run that does not train.

    A step of padding runs, so that collectives find all ranks, and the metrics are put back after
    it. Where no row may be repeated, it runs only if another rank's step turns out to need it.
    """

    _STEP, _LIMITS = "_evaluation_step", "_max_batches"

    def __init__(self, trainer: Any, patches: Patches) -> None:
        self._trainer, self._patches, stage = trainer, patches, trainer.state.fn.value
        self._hook, self._limit = _STAGES[stage]
        in_fit = trainer.fit_loop.epoch_loop.val_loop
        self._loop = in_fit if stage == "fit" else getattr(trainer, f"{stage}_loop")
        self._metrics = PausableMetrics(trainer, getattr(self._loop, "_results", None), patches)
        self._count = 0  # of the loaders met in this build
        self._parts: list[Any] = []
        self._batches: list[ReadBatch] = []  # of the running step
        self._is_asked = False  # whether the ranks with padding wait to hear if they are needed
        self._in_step = Patches()
        patches.around(self._loop, "setup_data", self._setup_data)

    def meet(self, loader: Any, split: bool) -> None:
        """Lightning is setting up a loader that is ours, or has a native sampler."""
        number, self._count = self._count, self._count + 1
        ours, strategy = isinstance(loader, DataLoader), self._trainer.strategy
        is_trained_on = ours and isinstance(Driver(loader).info.on_pass, FitPasses)
        if not is_trained_on:
            # No checkpoint holds this seed, so a resumed run must come by it without a draw.
            seed = torch.initial_seed() % 2**63 if (given := framework_seed()) is None else given
            adopt(loader, strategy, split, nth_seed(seed, number))
        if not ours:
            _refuse_padding(loader)
            return
        if not is_trained_on:
            self._patches.fix_batch_size(loader, "between epochs")
        if self._STEP not in vars(self._loop):
            self._attach()
        # After one run, with tail="exact", ranks may have taken different numbers of steps.
        if loader not in _VERIFIED and ranks_can_talk(strategy):
            _VERIFIED.add(loader)
            verify(loader, strategy)

    def _attach(self) -> None:
        self._patches.around(self._loop, "reset", self._reset)
        self._patches.around(self._loop, self._STEP, self._step)

    def _setup_data(self, lightnings: Callable[[], None]) -> None:
        self._count = 0
        lightnings()

    @property
    def _takes_iterator(self) -> bool:
        step = getattr(self._trainer.lightning_module, self._hook)
        return "dataloader_iter" in inspect.signature(step).parameters

    @property
    def _is_sequential(self) -> bool:
        return bool(self._loop._combined_loader._mode == "sequential")

    def _reset(self, lightnings: Callable[[], None]) -> None:
        """Before each evaluation. Lightning would keep the first one's lengths."""
        trainer, combined = self._trainer, self._loop._combined_loader
        epoch = trainer.fit_loop.epoch_progress.current.processed
        can_talk, takes_iterator = ranks_can_talk(trainer.strategy), self._takes_iterator
        can_leave_out = self._is_sequential and not takes_iterator
        self._parts = list(loaders := combined.flattened)
        for index, loader in enumerate(loaders):
            if not isinstance(loader, DataLoader):
                continue
            self._parts[index] = part = EvaluationPass(loader, epoch, can_talk, can_leave_out)
            if takes_iterator:
                part.on_batch = self._take
            if any(loader is each for each in loaders[:index]):
                part.repeats = "after" if self._is_sequential else "beside"
            getattr(self._loop, self._LIMITS)[index] = part.limited(getattr(trainer, self._limit))
            if loader.topology.world_size > 1 and not trainer.predicting:
                self._metrics.attach()
        # Lightning's iterator keeps the list that it finds, and the program its own loaders.
        with Patches() as meanwhile:
            meanwhile.set(combined, "_flattened", self._parts)
            lightnings()

    def _step(
        self, lightnings: Callable[..., None], batch: Any, number: int, index: int, iterator: Any
    ) -> None:
        with ExitStack() as stack:
            stack.callback(self._end_step)
            for part in [self._parts[index]] if self._is_sequential else self._parts:
                if isinstance(part, EvaluationPass) and part.waiting:
                    self._take(taken := part.waiting.popleft())
                    stack.enter_context(Driver(taken.loader).override(batch=taken.step))
            if self._batches and self._may_leave_out(first := self._batches[0]):
                self._is_asked, self._metrics.before_sync = True, self._need_all_ranks
                if is_padding(first.step) and not self._answer(False):
                    return
                self._in_step.around(self._trainer.strategy, "all_gather", self._all_gather)
            self._run(lightnings, batch, number, index, iterator)
            self._answer(self._metrics.need_equal_steps)

    def _run(self, lightnings: Callable[..., None], *arguments: Any) -> None:
        lightnings(*arguments)

    def _may_leave_out(self, batch: ReadBatch) -> bool:
        """Whether the ranks with padding are to take this step only if the others need them."""
        # Without any step, a rank would lack the keys that the others log and reduce.
        if not batch.is_uneven or batch.is_first or not self._repeats_nothing(batch):
            return False
        return not is_a(self._trainer.strategy, *_SHARD_THE_MODEL)

    def _repeats_nothing(self, batch: ReadBatch) -> bool:
        return batch.loader.tail == "exact" and batch.step.layout.tail == "alone"

    def _take(self, batch: ReadBatch) -> None:
        """The running step has got this batch."""
        self._batches.append(batch)
        kinds = {(each.is_uneven, is_padding(each.step)) for each in self._batches}
        if not self._is_sequential and not all(isinstance(p, EvaluationPass) for p in self._parts):
            kinds.add((False, False))
        if len(kinds) > 1:
            raise RuntimeError(
                "This step takes several batches. On some rank one is padding and another is not, "
                "so a metric would count rows twice or lose some. Evaluate the loaders one after "
                'the other and one batch a step, or pass them tail="exact".'
            )
        if batch.is_uneven:
            self._in_step.around(batch.loader, "gather", self._gather)
        if is_padding(batch.step) and not self._trainer.predicting:
            self._metrics.pause()

    def _end_step(self) -> None:
        self._batches, self._is_asked, self._metrics.before_sync = [], False, None
        self._in_step.undo()
        self._metrics.resume()

    def _answer(self, needs_all: bool) -> bool:
        """Collective, once in a step that is asked about: whether any rank needs all to take it."""
        is_asked, self._is_asked = self._is_asked, False
        if not (is_asked and ranks_can_talk(self._trainer.strategy)):
            return False
        return any(exchange(needs_all, self._batches[0].loader.topology.group))

    def _need_all_ranks(self) -> None:
        self._answer(True)

    def _all_gather(self, strategys: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._need_all_ranks()
        return strategys(*args, **kwargs)

    def _gather(self, loaders: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """From here on, the step has the real rows of all ranks, and must count on this one too."""
        self._need_all_ranks()
        self._metrics.resume(undo=False)
        return loaders(*args, **kwargs)


class Prediction(Evaluation):
    """Until the run ends, a loader drops no rows. Nothing is kept of a step of padding."""

    _STEP, _LIMITS = "_predict_step", "max_batches"
    _number = 0

    def meet(self, loader: Any, split: bool) -> None:
        super().meet(loader, split)
        if not isinstance(loader, DataLoader):
            return
        changes: dict[str, Any] = {"drop_last": False} if loader.drop_last else {}
        driver = Driver(loader)
        batches = driver.info.arguments.get("batch_sampler")
        if type(batches) is BatchSampler and batches.drop_last:
            changes["batch_sampler"] = BatchSampler(batches.sampler, batches.batch_size, False)
        if loader.topology.world_size > 1 and (driver.info.is_stream or self._takes_iterator):
            changes["tail"] = "exact"
        if changes:
            seed = loader.seed
            self._patches.enter(driver.override(**changes))
            adopt(loader, self._trainer.strategy, split, seed)
            driver.bind(resizes="between epochs")

    def _attach(self) -> None:
        super()._attach()
        self._patches.around(self._loop, "_get_batch_indices", self._indices)

    def _repeats_nothing(self, batch: ReadBatch) -> bool:
        return batch.step.layout.tail == "alone"

    def _run(self, lightnings: Callable[..., None], *arguments: Any) -> None:
        _, self._number, index, _ = arguments
        if not any(is_padding(batch.step) for batch in self._batches):
            return lightnings(*arguments)
        self._in_step.set(self._trainer, "callbacks", [])  # such as a BasePredictionWriter
        count = len(predictions := self._loop._predictions[index])
        lightnings(*arguments)
        del predictions[count:]
        return None

    def _indices(self, lightnings: Callable[[Any], Any], dataloader: Any) -> Any:
        """What a BasePredictionWriter gets as `batch_indices`, by the batch's number."""
        if not isinstance(dataloader, DataLoader):
            return lightnings(dataloader)
        return {self._number: list(self._batches[0].step.indices)}


def _refuse_padding(loader: Any) -> None:
    for sampler in samplers_of(loader):
        ranks, in_batches = sampler.num_replicas, Driver(sampler).info.makes_batches
        if ranks > 1 and (in_batches or sampler.num_samples % ranks):
            raise RuntimeError(
                f"Inside a {type(loader).__name__}, a seekloader sampler repeats rows to give all "
                "ranks equal parts, so metrics would count them twice, and predict would return "
                "them twice. Use seekloader.DataLoader, or one device."
            )
