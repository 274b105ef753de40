"""TRL's trainers: the online ones, which repeat each batch of prompts, and SFTTrainer."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from seekloader import DataLoader, Driver, ShardedStream, pack
from seekloader.errors import StateError, warn
from seekloader.integrations.accelerate.prepare import adopt
from seekloader.integrations.common import Loader, read_ours, way_out
from seekloader.integrations.patching import Patches
from seekloader.integrations.transformers.checkpoints import RESTART_EPOCH, TrainerCheckpoint
from seekloader.objects.recognise import is_a, length_of
from seekloader.packing.batches import is_pack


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
    "Do that as the data is read, or give SFTTrainer a Hugging Face stream and then set "
    "trainer.train_dataset = ShardedStream(trainer.train_dataset)."
)


def is_sft(trainer: Any) -> bool:
    return is_a(trainer, "SFTTrainer", of=("trl",))


def is_hugging_face(dataset: Any) -> bool:
    return is_a(dataset, "Dataset", "IterableDataset", of=("datasets",))


def holds_packs(dataset: Any) -> bool:
    """By the first sample of a map-style dataset, or of a Hugging Face stream."""
    if (columns := getattr(dataset, "column_names", None)) and "position_ids" not in columns:
        return False
    if isinstance(dataset, IterableDataset):
        return is_pack(next(iter(dataset), None))
    return not isinstance(dataset, Mapping) and bool(length_of(dataset)) and is_pack(dataset[0])


def stand_in(dataset: Any) -> Any:
    """For the constructor to look at, in place of a dataset that it would refuse. Or None."""
    from datasets import Dataset

    if is_hugging_face(dataset):
        return None
    sample: Any = next(pack([[0]], 1))
    if isinstance(dataset, ShardedStream):
        check_prepared(sample := next(iter(dataset), None))
    # Any other stream may be good for one pass only, so it is checked as it is read.
    elif not (isinstance(dataset, IterableDataset) or holds_packs(dataset)):
        return None
    row = {
        name: part.tolist() if hasattr(part, "tolist") else part for name, part in sample.items()
    }
    table = Dataset.from_list([row])
    return table.to_iterable_dataset() if length_of(dataset) is None else table


def is_prepared(dataset: Any) -> bool:
    """Whether SFTTrainer must leave it as it is: it would refuse it, or truncate its packs."""
    return holds_packs(dataset) if is_hugging_face(dataset) else stand_in(dataset) is not None


def swap_in(trainer: Any, dataset: Any) -> None:
    """The constructor has run on the stand-in."""
    if trainer.args.packing:
        raise ValueError(
            f"SFTTrainer cannot pack a {type(dataset).__name__}. Leave packing=True out, and pack "
            "with seekloader.pack or PackedDataset."
        )
    trainer.train_dataset = dataset


def check_prepared(sample: Any) -> None:
    """For a sample of a stream that SFTTrainer has not prepared."""
    if not isinstance(sample, Mapping) or "input_ids" not in sample:
        raise ValueError(f"SFTTrainer cannot tokenise this stream's samples. {_RECIPE}")
    if "labels" not in sample and {"completion_mask", "assistant_masks"} & set(sample):
        raise ValueError(f"SFTTrainer cannot make labels of this stream's masks. {_RECIPE}")


def drops_positions(trainer: Any) -> bool:
    """Whether this is an SFTTrainer whose batches would lack the samples' `position_ids`."""
    if not is_sft(trainer):
        return False
    trainer._set_signature_columns_if_needed()
    removes = (
        trainer.args.remove_unused_columns and "position_ids" not in trainer._signature_columns
    )
    return bool(removes or type(trainer.data_collator).__module__.startswith("trl."))


def refuse_positions(columns: Any) -> None:
    """For the columns of a table, or a sample, which are not in the form of our packs."""
    has_positions = isinstance(columns, Mapping | list) and "position_ids" in columns
    if has_positions and "seq_lengths" not in columns:  # TRL makes them from that.
        raise ValueError(
            "SFTTrainer would drop the samples' position_ids, so attention would cross from one "
            "packed document to the next. Pack with seekloader.pack or PackedDataset, or pass "
            "data_collator=transformers.default_data_collator, and remove_unused_columns=False "
            "in the SFTConfig."
        )
