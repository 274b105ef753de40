"""TRL's trainers: the online ones, which repeat each batch of prompts, and SFTTrainer."""

from collections.abc import Callable, Container, Mapping
from typing import Any

from seekloader import DataLoader, Driver, ShardedStream
from seekloader.errors import StateError, warn
from seekloader.integrations.accelerate.prepare import adopt
from seekloader.integrations.common import Loader, read_ours, way_out
from seekloader.integrations.patching import Patches
from seekloader.integrations.transformers.checkpoints import RESTART_EPOCH, TrainerCheckpoint
from seekloader.objects.recognise import is_a


def repeats_of(trainer: Any) -> int | None:
    """The batches that one generation lasts. None for any other trainer."""
    if not is_a(trainer, "GRPOTrainer", "RLOOTrainer", of=("trl",)):
        return None
    return int(trainer.num_iterations * trainer.args.steps_per_generation)


def with_todays_repeats(
    saved: TrainerCheckpoint, trainer: Any, loader: Loader
) -> TrainerCheckpoint:
    """The checkpoint as today's trainer would have saved it, at the same generation."""
    record, now = saved.record, repeats_of(trainer)
    then = record.repeats
    if now is None or then == now or record.loader is None or trainer.args.ignore_data_skip:
        return saved
    if then is None:
        _check_groups_were_whole(saved, loader)
        return saved
    earlier = _loader_with(then, trainer, loader)
    with way_out(RESTART_EPOCH, saved.path):
        earlier.load_state_dict(record.loader)
        epoch, position = earlier.epoch, earlier.position
        if position % (then * trainer.args.generation_batch_size):
            raise StateError(
                f"It was saved inside a generation that lasts {then} batches, and here one lasts "
                f"{now}. Resume with the saved generation_batch_size, steps_per_generation and "
                "num_iterations, or from the end of a generation."
            )
        next(iter(earlier), None)  # The order is compared with the saved one as it is read.
        Driver(earlier).mark_trained()
    # A state from inside the epoch holds the sampler's generator as that epoch found it.
    loader.load_state_dict(record.loader if position else earlier.state_dict())
    loader.seek(epoch, position // then * now)
    return saved._replace(record=record._replace(loader=loader.state_dict(), repeats=now))


def align(trainer: Any, loader: Loader, saved: TrainerCheckpoint | None, patches: Patches) -> None:
    """As a run starts or resumes: have the trainer generate where the loader's prompts change."""
    if (repeats := repeats_of(trainer)) is None:
        sampler: Any = loader.sampler
        each_step = trainer.args.gradient_accumulation_steps
        if is_a(sampler, "RepeatSampler", of=("trl",)) and sampler.repeat_count == each_step:
            # As in distillation. With more repeats than saved, the order begins as it did then.
            _check_whole(loader, sampler.batch_size * sampler.mini_repeat_count * each_step)
        return
    if (info := Driver(loader).info).is_stream and info.source.per_rank:
        raise ValueError(
            "The trainer repeats each prompt for all ranks together, so they need the same stream "
            "of prompts. Here each rank has its own, so prompts would be lost and groups mixed. "
            "Leave split_dataset_by_node() and shard=False out."
        )
    size = trainer.args.generation_batch_size
    _check_whole(loader, size)
    # TRL generates when its count of batches is a multiple of `repeats`. With nothing buffered it
    # guesses that count from the steps, which fails after a short step or another accumulation.
    resumed = saved and not trainer.args.ignore_data_skip and saved.record.loader
    batches = resumed["step"] if resumed else 0
    trainer._step, trainer._buffered_inputs = batches - batches % repeats, []
    if not (behind := loader.position // size % repeats):
        return
    warn(
        f"This checkpoint was saved inside a generation, which lasts {repeats} batches. Its "
        "completions were not saved, so its prompts are generated from again, and the run "
        "differs from an unbroken one. Make save_steps x gradient_accumulation_steps a "
        f"multiple of {repeats}."
    )

    def catch_up(training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal behind
        loss = training_step(*args, **kwargs)
        trainer._step, behind = trainer._step + behind, 0
        return loss

    patches.around(trainer, "training_step", catch_up)


def _check_whole(loader: Loader, rows: int) -> None:
    if loader.position % rows and not Driver(loader).info.source.counts_batches:
        raise StateError(
            f"The saved run had taken {loader.position} rows of its epoch, and here they come "
            f"{rows} at a time. Resume with the saved generation_batch_size and accumulation. "
            + RESTART_EPOCH
        )


def _check_groups_were_whole(saved: TrainerCheckpoint, loader: Loader) -> None:
    """The first release, which saved no `repeats`, split a stream as for any other trainer."""
    if not (info := Driver(loader).info).is_stream or info.source.per_rank:
        return
    if (state := read_ours(saved.record.loader)) and state.per_rank and state.place.position:
        raise StateError(
            f"{saved.path} was saved in mid-epoch by an earlier seekloader, which gave each rank "
            "its own part of the stream and so mixed the groups of completions. That epoch cannot "
            f"be finished with whole groups. {RESTART_EPOCH}"
        )


def _loader_with(repeats: int, trainer: Any, today: Loader) -> Loader:
    """The loader of the saved run, on today's ranks."""
    with Patches() as patches:
        patches.set(trainer, "num_iterations", 1)
        patches.set(trainer.args, "steps_per_generation", repeats)
        arguments = Driver(trainer.get_train_dataloader()).info.arguments
    arguments["batch_size"] = today.batch_size  # TRL has multiplied it by the changed setting.
    loader: Loader = DataLoader(**arguments)
    adopt(loader, trainer.accelerator)
    Driver(loader).on_pass(None)
    return loader


# TRL's SFTTrainer, which takes only Hugging Face datasets, and knows packs only of its own.


_RECIPE = (
    "Do that in the stream's read(), or give SFTTrainer a Hugging Face stream and then set "
    "trainer.train_dataset = ShardedStream(trainer.train_dataset)."
)


def stand_in(stream: ShardedStream) -> Any:
    """A Hugging Face stream of the first sample, for the constructor to look at and prepare."""
    from datasets import Dataset

    sample = next(iter(stream), None)
    if not isinstance(sample, Mapping) or "input_ids" not in sample:
        raise ValueError(f"SFTTrainer cannot tokenise a ShardedStream's samples. {_RECIPE}")
    if "labels" not in sample and {"completion_mask", "assistant_masks"} & set(sample):
        raise ValueError(f"SFTTrainer cannot make labels of a ShardedStream's masks. {_RECIPE}")
    row = {
        name: part.tolist() if hasattr(part, "tolist") else part for name, part in sample.items()
    }
    return Dataset.from_list([row]).to_iterable_dataset()


def swap_in(trainer: Any, stream: ShardedStream, columns: list[str]) -> None:
    """The constructor has run on the stand-in, which had these columns."""
    if trainer.args.packing:
        raise ValueError(
            "SFTTrainer cannot pack a ShardedStream. Leave packing=True out, and call "
            "seekloader.pack in the stream's read()."
        )
    check_packs(trainer, columns)
    trainer.train_dataset = stream


def drops_positions(trainer: Any) -> bool:
    """Whether this is an SFTTrainer whose batches would lack the samples' `position_ids`."""
    if not is_a(trainer, "SFTTrainer", of=("trl",)):
        return False
    trainer._set_signature_columns_if_needed()
    removes = (
        trainer.args.remove_unused_columns and "position_ids" not in trainer._signature_columns
    )
    return bool(removes or type(trainer.data_collator).__module__.startswith("trl."))


def check_packs(trainer: Any, columns: Container[str]) -> None:
    if drops_positions(trainer):
        _refuse_packs(columns)


def collate_unless_packs(collate: Callable[[Any], Any], samples: list[Any]) -> Any:
    """For data whose columns show only as it is read."""
    for sample in samples:
        if isinstance(sample, Mapping):
            _refuse_packs(sample)
    return collate(samples)


def _refuse_packs(columns: Container[str]) -> None:
    if "position_ids" in columns and "seq_lengths" not in columns:  # TRL makes them from that.
        raise ValueError(
            "SFTTrainer would drop the samples' position_ids, so attention would cross from one "
            "packed document to the next. Pass data_collator=transformers.default_data_collator, "
            "and remove_unused_columns=False in the SFTConfig."
        )
