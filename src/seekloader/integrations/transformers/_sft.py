"""TRL's SFTTrainer, which takes only Hugging Face datasets, and knows packs only of its own."""

from collections.abc import Callable, Container, Mapping
from typing import Any

from seekloader.objects.recognise import is_a
from seekloader.sharded.stream import ShardedStream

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
