"""Packs under Trainer: batches that keep their labels and boundaries, whatever the collator."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils.data import IterableDataset

from seekloader import ShardedStream, collate_packs
from seekloader.integrations.transformers.trl import (
    check_prepared,
    drops_positions,
    holds_packs,
    is_hugging_face,
    is_sft,
    refuse_positions,
)
from seekloader.objects.recognise import is_a
from seekloader.packing.batches import (
    NO_LOSS,
    PACK_KEYS,
    Pack,
    boundaries,
    is_from_pack,
    is_pack,
    refuse_lost_positions,
)

Collator = Callable[[Any], Any]

_OF_WHOLE_BATCH = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_JOINERS = (
    *("DefaultDataCollator", "DataCollatorWithPadding", "DataCollatorForSeq2Seq"),
    *("DataCollatorForLanguageModeling", "DataCollatorWithFlattening"),
)
_MIXED = (
    "This batch has packs beside samples of another form or length, so the packs would lose their "
    "boundaries. Pack every source of the dataset, to one length."
)


def with_collator(trainer: Any, dataset: Any, description: str, whole: bool) -> tuple[Any, Any]:
    """The dataset and the `collate_fn` of a loader, which remove unused columns between them.

    Unless batches stay `whole`, as in our loader, Accelerate may join and slice them by rows.
    """
    collator = trainer.data_collator
    if is_a(dataset, "Dataset", of=("datasets",)) and not holds_packs(dataset):
        if drops_positions(trainer):
            refuse_positions(dataset.column_names)
        if "position_ids" in dataset.column_names:  # Later rows may be packs.
            collator = PackCollator(collator, collator, whole=whole)
        return trainer._remove_unused_columns(dataset, description=description), collator
    # SFTTrainer's constructor has looked at a sample of any other dataset.
    is_known = isinstance(dataset, ShardedStream) or is_hugging_face(dataset)
    unseen = isinstance(dataset, IterableDataset) and not is_known
    checks: list[Callable[[Any], None]] = [refuse_positions] if drops_positions(trainer) else []
    if unseen and is_sft(trainer) and only_joins(collator):
        checks.append(check_prepared)
    trimming = trainer._get_collator_with_removed_columns(collator, description=description)
    columns = trainer._signature_columns if trainer.args.remove_unused_columns else None
    return dataset, PackCollator(collator, trimming, columns, checks, whole)


@dataclass(eq=False)
class PackCollator:
    """A trainer's collator, except that a batch of packs keeps its labels and boundaries.

    A stream's samples show only as it is read, so it looks at each batch.
    """

    data_collator: Collator
    for_others: Collator
    """The same, for samples that are not packs."""
    columns: list[str] | None = None
    """Those that a pack keeps besides its own. None for all."""
    checks: Sequence[Callable[[Any], None]] = ()
    """For each sample that is not a pack."""
    whole: bool = True

    def __call__(self, samples: Any) -> Any:
        if not isinstance(samples, list):  # A dataset's `__getitems__` may give anything.
            return self.for_others(samples)
        if _are_packs(samples, self.data_collator):
            batch = self._of_packs(samples)
        else:
            batch = self._of_others(samples)
        if not self.whole and is_packed(batch):  # `model_inputs` works the rest out again.
            batch = {key: value for key, value in batch.items() if key not in _OF_WHOLE_BATCH}
            batch["use_cache"] = batch["use_cache"].repeat(len(batch["input_ids"]))
        return batch

    def _of_others(self, samples: list[Any]) -> Any:
        """They may be packs whose labels were removed or replaced."""
        is_stock, were_packs = only_joins(self.data_collator), any(map(is_from_pack, samples))
        plain = _relabelled(samples) if is_stock or were_packs else None
        if plain is None and were_packs and is_stock:
            refuse_lost_positions(samples)
            raise ValueError(_MIXED)
        for check in () if plain is not None and were_packs else self.checks:
            for sample in samples:
                check(sample)
        batch = self.for_others(samples)
        return batch if plain is None else _restored(batch, plain)

    def _of_packs(self, samples: list[Any]) -> Any:
        kept = {*PACK_KEYS, *(samples[0] if self.columns is None else self.columns)}
        packs = [{key: part for key, part in pack.items() if key in kept} for pack in samples]
        if only_joins(self.data_collator):
            return collate_packs(packs)
        plain = collate_packs([{key: pack[key] for key in PACK_KEYS} for pack in packs])
        return _restored(self.data_collator(packs), plain)


def _relabelled(samples: list[Any]) -> dict[str, Tensor] | None:
    """If they are packs whose labels were removed or replaced, their batch with the plain ones."""
    packs = []
    for sample in samples:
        if not isinstance(sample, Mapping) or sample.get("position_ids") is None:
            return None
        packs.append({**sample, "labels": [NO_LOSS] * len(sample["position_ids"])})
    is_regular = all(map(is_pack, packs)) and len({len(each["labels"]) for each in packs}) == 1
    if not (is_regular and any(is_from_pack(each) or _is_stored_pack(each) for each in packs)):
        return None
    plain = collate_packs([{key: pack[key] for key in PACK_KEYS} for pack in packs])
    return plain | {"labels": plain["input_ids"].masked_fill(plain["position_ids"] == 0, NO_LOSS)}


def _are_packs(samples: list[Any], collator: Any) -> bool:
    """A single example may have the form of a pack too, but its neighbours have other lengths."""
    if all(map(is_pack, samples)) and len({len(each["input_ids"]) for each in samples}) == 1:
        return True
    # A collator of the user's own may be made for rows that someone else has packed.
    is_ignored = only_joins(collator) and any(map(_is_stored_pack, samples))
    if is_ignored or any(isinstance(sample, Pack) and is_pack(sample) for sample in samples):
        raise ValueError(_MIXED)
    return False


def _is_stored_pack(sample: Any) -> bool:
    """With several pieces, and without the `seq_lengths` that TRL's collator would go by."""
    return is_pack(sample) and "seq_lengths" not in sample and 0 in sample["position_ids"][1:]


def only_joins(collator: Any) -> bool:
    """Whether it is a library's own, which pads, joins or labels samples, as packs already are."""
    kind = type(collator)
    stock = kind.__name__ in _JOINERS and kind.__module__.startswith(("transformers.", "trl."))
    masks_tokens = getattr(collator, "mlm", False)
    return collator is transformers.default_data_collator or (stock and not masks_tokens)


def _restored(batch: Any, plain: dict[str, Tensor]) -> Any:
    """What the user's collator made of packs, with what it has lost of them put back."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if not isinstance(ids, Tensor) or (mask is not None and getattr(mask, "ndim", 0) != 2):
        return batch  # It has a form of its own, or a mask for each pair of tokens.
    batch = {key: value for key, value in batch.items() if key != "attention_mask"}
    tokens, own = plain["input_ids"], batch.get("position_ids")
    is_joined = own is not None and ids.dim() == 2 and torch.equal(ids.flatten(), tokens.flatten())
    # Many count through each sample, which they take for one document. Some cut samples short.
    is_whole = own is not None and own.dim() == 2 and ids.numel() >= tokens.numel()
    is_lost = own is None or (is_whole and _pieces(own) < _pieces(plain["position_ids"]))
    if ids.shape == tokens.shape or is_joined:
        if is_lost:
            first = 0 if own is None else own.min()
            batch["position_ids"] = plain["position_ids"].view_as(ids) + first
        labels = batch.get("labels")
        like_ids = isinstance(labels, Tensor) and labels.shape == ids.shape
        if like_ids and ((labels == tokens.view_as(ids)) | (labels == NO_LOSS)).all():
            batch["labels"] = labels.masked_fill(plain["labels"].view_as(ids) == NO_LOSS, NO_LOSS)
    elif is_lost:
        raise ValueError(
            "The data_collator reshapes packs and drops their position_ids, so attention would "
            "cross from one document to the next. Have it keep them, or leave data_collator out."
        )
    # Its `position_ids` may have a dimension more.
    positions = batch["position_ids"]
    return batch | boundaries(positions) if positions.dim() == 2 else batch


def _pieces(positions: Tensor) -> int:
    return int((positions == positions.min()).sum())


def is_packed(batch: Any) -> bool:
    """Only batches of packs have a tensor for `use_cache`."""
    is_mapping = isinstance(batch, Mapping) and "position_ids" in batch
    return is_mapping and isinstance(batch.get("use_cache"), Tensor)


def model_inputs(trainer: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    """A batch of packs, as this trainer's model takes it."""
    inputs = dict(batch)
    if "cu_seq_lens_q" not in inputs:
        inputs |= boundaries(inputs["position_ids"])
    # As tensors on a GPU, these three would make every layer wait for it.
    longest = int(inputs["max_length_q"])
    inputs.update(use_cache=False, max_length_q=longest, max_length_k=longest)
    unwanted = set(_OF_WHOLE_BATCH if trainer.args.n_gpu > 1 else ())  # DataParallel slices by rows
    parameters = signature_of(trainer.model).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        unwanted |= {*_OF_WHOLE_BATCH, "use_cache", "seq_idx"} - set(parameters)
        # One that lacks `input_ids` too is not called with the batch's keys.
        unwanted |= {"position_ids"} - set(parameters) if "input_ids" in parameters else set()
    return {key: value for key, value in inputs.items() if key not in unwanted}


def signature_of(model: Any) -> inspect.Signature:
    """Of the model inside torch.compile's, FSDP's and PEFT's wrappers, which take any keyword."""
    model = getattr(model, "_orig_mod", model)
    model = model.module if is_a(model, "FullyShardedDataParallel") else model
    model = model.get_base_model() if is_a(model, "PeftModel") else model
    return inspect.signature(model.forward)
