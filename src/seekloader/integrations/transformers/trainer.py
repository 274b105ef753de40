"""The methods of transformers.Trainer that decide which samples a step gets."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import transformers
from transformers import trainer as trainer_module
from transformers.trainer_utils import has_length

from seekloader import DataLoader, Driver
from seekloader.integrations.accelerate.prepare import adopt
from seekloader.integrations.common import read_ours, refuse_manual_commits, way_out
from seekloader.integrations.patching import Patches, wrap
from seekloader.integrations.transformers.checkpoints import (
    KEY,
    NO_PLACE,
    RESTART_EPOCH,
    TrainerCheckpoint,
    data_seed,
    read_checkpoint,
)
from seekloader.integrations.transformers.leaks import LeakTrial
from seekloader.integrations.transformers.loader import (
    OPTIONS,
    build_loader,
    native_sampler,
    take_over,
)
from seekloader.integrations.transformers.packs import is_packed, model_inputs, with_collator
from seekloader.integrations.transformers.run import TrainingRun
from seekloader.integrations.transformers.streams import (
    allow_uneven_gathers,
    beyond_length,
    train_on_too,
)
from seekloader.integrations.transformers.trl import (
    align,
    is_hugging_face,
    is_prepared,
    is_sft,
    repeats_of,
    stand_in,
    swap_in,
    with_todays_repeats,
)

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class TrainerMixin(_Base):  # type: ignore[misc]
    """Gives a subclass of `transformers.Trainer` a `seekloader.DataLoader`, and an exact resume.

    Name it before the Trainer. Evaluation and prediction keep Trainer's own loaders. All
    other arguments go to the Trainer.

    Args:
        loader_options: Any of the DataLoader's `shard`, `rng`, `max_errors`, `timeout`,
            `topology`, `split`, `seed_fn`, `appended`, `checks`, `tail`, `concurrency` and
            `transform`.
        check_packs: Whether to try the model on two tiny packed documents before its first batch
            of packs, and to raise a `ValueError` if one leaks into the other.

    Raises:
        ValueError: `loader_options` has another key, or `tail="exact"`.
        RuntimeError: This version of transformers lacks a method that the mixin overrides.

    Example::

        >>> from transformers import Seq2SeqTrainer
        >>> from seekloader.integrations.transformers import TrainerMixin
        >>> class MyTrainer(TrainerMixin, Seq2SeqTrainer):
        ...     pass
    """

    loader_options: Mapping[str, Any] = MappingProxyType({})
    check_packs = True
    __saved: TrainerCheckpoint | None = None
    __run: TrainingRun | None = None
    control: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if transformers.Trainer in order[: order.index(TrainerMixin)]:
            raise TypeError(
                f"TrainerMixin has no effect after the Trainer. Name it first: class "
                f"{cls.__name__}(TrainerMixin, ...)."
            )
        if cls.get_train_dataloader is not TrainerMixin.get_train_dataloader:  # It comes first.
            wrap(cls, "get_train_dataloader", take_over)

    def __init__(
        self,
        *args: Any,
        loader_options: Mapping[str, Any] | None = None,
        check_packs: bool = True,
        **kwargs: Any,
    ) -> None:
        check_seams()
        self.check_packs, self.__trial = self.check_packs and check_packs, LeakTrial()
        if loader_options is not None:
            self.loader_options = dict(loader_options)
        if unknown := [name for name in self.loader_options if name not in OPTIONS]:
            raise ValueError(
                f"loader_options takes {', '.join(OPTIONS)}, but got {unknown[0]!r}. Set the rest "
                "in the TrainingArguments, or override _get_train_sampler()."
            )
        if self.loader_options.get("tail") == "exact":
            raise ValueError(
                'With tail="exact" the ranks may take unequal steps, and Trainer would hang. Leave '
                "it out, or pass dataloader_drop_last=True."
            )
        dataset = kwargs.get("train_dataset")
        if is_sft(self) and (sample := stand_in(dataset)) is not None:
            super().__init__(*args, **{**kwargs, "train_dataset": sample})
            swap_in(self, dataset)
        else:
            super().__init__(*args, **kwargs)

    # Building the loader. Evaluation and prediction keep Trainer's own.

    def get_train_dataloader(self) -> Any:
        inherited = super().get_train_dataloader
        return take_over(lambda _: inherited(), self)

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None = None,
        is_training: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if is_training:
            return build_loader(self, dataset, description, batch_size, sampler_fn)
        dataset, collator = with_collator(self, dataset, description, whole=False)
        with Patches() as patches:
            patches.set(self, "data_collator", collator)
            for done in ("_remove_unused_columns", "_get_collator_with_removed_columns"):
                patches.set(self, done, lambda given, **_: given)
            return super()._get_dataloader(
                dataset, description, batch_size, sampler_fn, is_training, *args, **kwargs
            )

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        inherited = super()._get_train_sampler
        sampler = inherited(*args, **kwargs)
        if getattr(inherited, "__func__", None) is not transformers.Trainer._get_train_sampler:
            return sampler  # A subclass chose it, so its order is kept.
        return native_sampler(sampler, self, self.__saved.record.grouping if self.__saved else None)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataloader, DataLoader):  # A subclass has built it.
            self.accelerator.prepare(dataloader)
            self.gather_function = partial(
                self.accelerator.gather_for_metrics,
                use_gather_object=self.args.eval_use_gather_object,
            )
        with Patches() as patches:  # A subclass's `prediction_step` need not call ours.
            patches.around(self, "prediction_step", self.__tried_first)
            return super().evaluation_loop(dataloader, *args, **kwargs)

    # Packs, in training and evaluation alike.

    def _prepare_inputs(self, inputs: Any) -> Any:
        return super()._prepare_inputs(model_inputs(self, inputs) if is_packed(inputs) else inputs)

    def __tried_first(self, step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self.check_packs:
            self.__trial.before(self, [inputs], is_training=False)
        return step(model, inputs, *args, **kwargs)

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if is_sft(self) and is_prepared(dataset):
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def _reject_skip_prepare_without_labels(self, datasets: Any, *args: Any) -> Any:
        """SFTTrainer's reads the columns of Hugging Face datasets."""
        theirs = {name: each for name, each in datasets.items() if is_hugging_face(each)}
        return super()._reject_skip_prepare_without_labels(theirs, *args)

    # The training loop, in the order of the calls.

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        kwargs = by_name("_inner_training_loop", (batch_size, *args), kwargs)
        checkpoint = kwargs.get("resume_from_checkpoint")
        self.__saved = None if checkpoint is None else read_checkpoint(checkpoint)
        self.__run = None
        try:
            return super()._inner_training_loop(**kwargs)
        finally:
            self.__saved = None
            self.remove_callback(TrainingRun)
            if self.__run is not None:
                self.__run.close()

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        if not isinstance(dataloader, DataLoader):
            raise TypeError(
                f"{type(self).__name__}.get_train_dataloader() returned a "
                f"{type(dataloader).__name__}, whose place cannot be saved. Build it with "
                "seekloader.DataLoader, or override _get_train_sampler() instead."
            )
        if self.get_sp_size() > 1:
            raise ValueError(
                "DeepSpeed's sequence parallelism reads batches ahead of training, so the "
                "loader's place would be wrong. Use transformers.Trainer for it."
            )
        refuse_manual_commits(dataloader, "Trainer")
        adopt(dataloader, self.accelerator)
        Driver(dataloader).bind(seed=data_seed(args))
        saved = self.__saved and with_todays_repeats(self.__saved, self, dataloader)
        global_batch = self.get_total_train_batch_size(args)
        # Rows that the saved run excluded make the loader shorter, but never changed its plan.
        edited = saved and (state := read_ours(saved.record.loader)) and state.has_exclusions
        unedited = super().set_initial_training_values(args, dataloader)[-1] if edited else None
        run = self.__run = TrainingRun(dataloader, args, saved, global_batch, repeats_of(self))
        run.verify()
        epochs, *rest, max_steps = super().set_initial_training_values(args, dataloader)
        epochs, max_steps = run.plan(epochs, unedited or max_steps)
        return (epochs, *rest, max_steps)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        run = self.__started("set_initial_training_values")
        super()._init_training_state(*args, **kwargs)
        if self.state.global_step and self.__saved is None:
            raise self.__bypassed("_inner_training_loop")
        self.state.stateful_callbacks[KEY] = NO_PLACE.as_saved()
        self.callback_handler.callbacks.insert(0, run)  # before any callback that saves
        align(self, run.loader, self.__saved, run.patches)
        allow_uneven_gathers(self, run.loader, run.patches)
        return run.first_epoch, 0

    def _load_callback_state(self) -> None:
        self.state.stateful_callbacks.pop(KEY, None)  # Trainer would miss a callback of that name.
        super()._load_callback_state()

    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        kwargs = by_name("_run_epoch", args, kwargs)
        while True:
            state, step = self.state, self.state.global_step
            result = self.__run_epoch(**kwargs)
            # Trainer has worked its epochs out from max_steps, and they may have got shorter.
            last = self.args.max_steps > 0 and kwargs["epoch"] + 1 >= state.num_train_epochs
            short = step < state.global_step < state.max_steps
            if not (last and short) or self.control.should_training_stop:
                return result
            kwargs["epoch"] += 1
            state.num_train_epochs = kwargs["epoch"] + 1
            self.control = self.callback_handler.on_epoch_begin(self.args, state, self.control)

    def __run_epoch(self, **kwargs: Any) -> Any:
        run = self.__started("set_initial_training_values")
        if run not in self.callback_handler.callbacks:
            raise self.__bypassed("_init_training_state")
        batches, updates, past = run.begin_epoch(
            kwargs["epoch"], kwargs["steps_in_epoch"], kwargs["num_update_steps_per_epoch"]
        )
        if past and past >= batches:
            # Only the epoch's end is left. Trainer does the next two things at a step.
            kwargs["train_dataloader"] = ()
            self._load_rng_state(kwargs["resume_from_checkpoint"])
            flow = self.control
            flow.should_log = flow.should_evaluate = flow.should_save = False
        else:
            run.expect_pass()
        run.last_update = updates if has_length(run.loader) else None
        self.__length = EpochLength(batches)
        self.__length.taken = past
        kwargs.update(
            steps_in_epoch=self.__length,
            num_update_steps_per_epoch=updates,
            steps_trained_in_current_epoch=past,
        )
        with never_skipping(kwargs["train_dataloader"]):
            return super()._run_epoch(**kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader is at its place already."""
        return dataloader

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, *args: Any, **kwargs: Any
    ) -> Any:
        if (run := self.__run) is None or run.epoch is None:
            if self.is_in_train:
                raise self.__bypassed("_run_epoch")
            return super().get_batch_samples(epoch_iterator, num_batches, *args, **kwargs)
        with way_out(RESTART_EPOCH):  # A replay is checked when it is run.
            run.begin_step()
            epoch_iterator = run.on_all_ranks(epoch_iterator)
            batches = run.rebatcher.step(epoch_iterator) if run.rebatcher is not None else None
            extra = []
            if run.is_last_step:
                if batches is None:
                    batches = list(islice(epoch_iterator, num_batches))
                extra = beyond_length(run.loader, run.rest_of(epoch_iterator))
            if batches is not None:
                epoch_iterator, num_batches = chain(batches, extra), len(batches) + len(extra)
            samples = super().get_batch_samples(epoch_iterator, num_batches, *args, **kwargs)
        if self.check_packs and samples[0]:
            self.__trial.before(self, samples[0], is_training=True)
        if extra:
            taken, *rest = samples
            samples = taken[: -len(extra)], *rest
            train_on_too(self, len(samples[0]), taken[-len(extra) :], run.step_patches)
        run.expected = False
        self.__length.note(len(samples[0]), self.args.gradient_accumulation_steps)
        if not samples[0]:
            run.ran_out()
        return samples

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        self.__note_place()
        return super()._save_checkpoint(*args, **kwargs)

    def _tune_save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        self.__note_place()  # Ray Tune's checkpoints do not go through the method above.
        return super()._tune_save_checkpoint(*args, **kwargs)

    def save_state(self) -> None:
        # The main process may be alone here, so states that differ by rank cannot be gathered.
        if self.__run is not None and not self.__run.driver.info.source.per_rank:
            self.__note_place()
        super().save_state()

    def __note_place(self) -> None:
        if self.__run is not None:
            record = self.__run.record(self.state.global_step, self.control)
            self.state.stateful_callbacks[KEY] = record

    def __started(self, method: str) -> TrainingRun:
        if self.__run is None:
            raise self.__bypassed(method)
        return self.__run

    def __bypassed(self, method: str) -> RuntimeError:
        return unsupported(f"{type(self).__name__} does not call {method} of TrainerMixin")


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer` with a `seekloader.DataLoader`. It takes `TrainerMixin`'s arguments.

    Example::

        >>> trainer = Trainer(model, arguments, train_dataset=rows)  # doctest: +SKIP
        >>> trainer.train(resume_from_checkpoint=True)  # doctest: +SKIP
    """


# The parts of transformers.Trainer that the mixin uses, and how its versions differ in them.


NEEDED = {
    "_get_dataloader": ("dataset", "description", "batch_size", "sampler_fn", "is_training"),
    "_get_train_sampler": (),
    "_remove_unused_columns": ("dataset", "description"),
    "_get_collator_with_removed_columns": ("data_collator", "description"),
    "_prepare_inputs": ("inputs",),
    "_inner_training_loop": ("batch_size", "resume_from_checkpoint"),
    "set_initial_training_values": ("args", "dataloader"),
    "_init_training_state": ("max_steps", "num_update_steps_per_epoch"),
    "_run_epoch": (
        *("epoch", "steps_in_epoch", "num_update_steps_per_epoch", "resume_from_checkpoint"),
        *("epochs_trained", "steps_trained_in_current_epoch", "train_dataloader"),
    ),
    "get_batch_samples": (),
    "_track_num_input_tokens": (),
    "_load_rng_state": ("checkpoint",),
    "_load_callback_state": (),
    "_save_checkpoint": (),
}


def check_seams() -> None:
    for name, needed in NEEDED.items():
        method = getattr(transformers.Trainer, name, None)
        if method is None:
            raise unsupported(f"Trainer has no method {name}")
        parameters = inspect.signature(method).parameters
        if missing := [parameter for parameter in needed if parameter not in parameters]:
            raise unsupported(f"Trainer.{name} has no parameter {missing[0]}")
    if not (_has_resume_method() or hasattr(trainer_module, "skip_first_batches")):
        raise unsupported("Trainer has no method get_resumed_dataloader")


def by_name(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of one of Trainer's methods, all as keywords."""
    _, *names = inspect.signature(getattr(transformers.Trainer, method)).parameters
    return {**dict(zip(names[: len(args)], args, strict=True)), **kwargs}


@contextmanager
def never_skipping(loader: Any) -> Iterator[None]:
    """Up to 5.17, Trainer resumes through a function of its module, which no subclass replaces."""

    def skip(stock: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
        return loader if dataloader is loader else stock(dataloader, num_batches)

    with Patches() as patches:
        if not _has_resume_method():
            patches.around(trainer_module, "skip_first_batches", skip)
        yield


class EpochLength(int):
    """`steps_in_epoch`, which also equals the number of the batch at which the data has run out.

    Older versions take a short optimizer step only at `steps_in_epoch`. At the end of a stream they
    would carry its gradients into the next epoch, and a checkpoint in between would lose them.
    """

    taken, ran_out = 0, False
    __hash__ = int.__hash__

    def __eq__(self, number: object) -> bool:
        return int(self) == number or (self.ran_out and self.taken == number)

    def note(self, taken: int, wanted: int) -> None:
        self.taken, self.ran_out = self.taken + taken, taken < wanted


def _has_resume_method() -> bool:
    return hasattr(transformers.Trainer, "get_resumed_dataloader")


def unsupported(reason: str) -> RuntimeError:
    return RuntimeError(
        f"seekloader cannot keep its place with transformers {transformers.__version__}: {reason}. "
        "Install transformers 5.3 to 5.27, upgrade seekloader, or use transformers.Trainer."
    )
