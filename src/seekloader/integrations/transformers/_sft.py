"""A `ShardedStream` for TRL's SFTTrainer, whose constructor takes only Hugging Face datasets."""

import warnings
from collections.abc import Mapping
from typing import Any

from seekloader.core.errors import DataWarning
from seekloader.data.sharded import ShardedStream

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
    trls_collator = type(trainer.data_collator).__module__.startswith("trl.")
    if "position_ids" in columns and (trls_collator or trainer.args.remove_unused_columns):
        warnings.warn(
            "SFTTrainer would drop the stream's position_ids, so attention would cross from one "
            "packed document to the next. Pass data_collator=transformers.default_data_collator, "
            "and remove_unused_columns=False in the SFTConfig.",
            DataWarning,
            stacklevel=3,
        )
    trainer.train_dataset = stream
